cmake_minimum_required(VERSION 3.18)
project(edgespec LANGUAGES CXX)

option(EDGESPEC_WERROR "Treat warnings as errors" OFF)
option(EDGESPEC_TEST_PROGRAMS "Build the programs that the tests drive" OFF)
set(EDGESPEC_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

include_directories(include)
# Contraction would fuse a multiply and an add in one copy of a loop and not in another, and rows
# would then differ by tile. The kernels spell out every fused multiply-add.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow
                    $<$<BOOL:${EDGESPEC_WERROR}>:-Werror>)
if(EDGESPEC_SANITIZE)
  add_compile_options(-fsanitize=${EDGESPEC_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${EDGESPEC_SANITIZE})
endif()

add_library(cpu OBJECT
  status.cpp
  cpu/api.cpp cpu/attention.cpp cpu/experts.cpp cpu/fields.cpp cpu/model.cpp cpu/plan.cpp
  cpu/recurrence.cpp cpu/sampler.cpp cpu/thread_pool.cpp)
add_library(edgespec SHARED
  cpu/dispatch.cpp
  drafters/adaptive.cpp drafters/chance_model.cpp drafters/merge_model.cpp
  drafters/ngram_trie.cpp drafters/prediction_table.cpp drafters/racer.cpp drafters/text_index.cpp)
target_link_libraries(edgespec PRIVATE cpu Threads::Threads)

function(add_instruction_set isa)
  string(REPLACE "_" "-" name ${isa})
  add_library(${isa} OBJECT cpu/kernels/table.cpp)
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_compile_definitions(${isa} PRIVATE
    ES_ISA=${isa} ES_ISA_NAME="${name}" ES_ISA_HEADER="${isa}.h")
  target_sources(edgespec PRIVATE $<TARGET_OBJECTS:${isa}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avx2 ${avx2_flags})
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx512 ${avx512_flags})
  add_instruction_set(avx512_vnni ${avx512_flags} -mavx512vnni)
  if(EDGESPEC_TEST_PROGRAMS)
    # serve_model with the AVX-512 kernels run through SIMDe. It shares the library's other objects.
    add_executable(serve_avx512 tests/serve_model.cpp cpu/dispatch.cpp cpu/kernels/table.cpp)
    target_compile_options(serve_avx512 PRIVATE ${avx2_flags} -Og -Wno-psabi)
    target_compile_definitions(serve_avx512 PRIVATE
      ES_ISA=avx512_vnni ES_ISA_NAME="avx512-vnni" ES_ISA_HEADER="avx512_vnni.h"
      ES_AVX512_STAND_IN="${PROJECT_SOURCE_DIR}/tests/avx512_stand_in.h")
    target_link_libraries(serve_avx512 PRIVATE cpu portable avx2 Threads::Threads)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduler hoists a whole block's loads, and then spills them.
  set(neon_flags $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod ${neon_flags})
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-march=armv8.2-a+i8mm has_i8mm)  # from GCC 10
  if(has_i8mm)
    add_instruction_set(neon_i8mm -march=armv8.2-a+i8mm ${neon_flags})
    target_compile_definitions(edgespec PRIVATE ES_HAS_I8MM)
  endif()
endif()

install(TARGETS edgespec LIBRARY DESTINATION edgespec/native)
# NVRTC compiles these on the device.
install(DIRECTORY cuda DESTINATION edgespec/native)
install(DIRECTORY ../jetson/ DESTINATION edgespec/service/templates
        PATTERN ansible EXCLUDE PATTERN prometheus EXCLUDE)

if(EDGESPEC_TEST_PROGRAMS)
  add_executable(serve_model tests/serve_model.cpp)
  target_link_libraries(serve_model PRIVATE edgespec)
  add_executable(trie_properties tests/trie_properties.cpp drafters/ngram_trie.cpp)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_library(emulator SHARED
      emulator/catalogue.cpp emulator/catalogue_products.cpp
      emulator/context_calls.cpp emulator/driver.cpp emulator/fiber.cpp
      emulator/memory.cpp emulator/memory_calls.cpp emulator/threads.cpp
      emulator/warp_instructions.cpp emulator/work_calls.cpp)
    target_compile_options(emulator PRIVATE ${avx2_flags} -mpopcnt -O2 -fcf-protection=none)
    set_target_properties(emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  endif()
endif()
