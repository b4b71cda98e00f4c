#!/bin/sh
# Runs the tests that call the native library in their own process, on a build with sanitizers.
# Usage: scripts/sanitize.sh address,undefined|thread [PYTEST_ARGUMENT...]
set -eu

kinds=$1
shift
folder="build/sanitize-${kinds%%,*}"
cmake -S kernels -B "$folder" -G Ninja -DEDGESPEC_SANITIZE="$kinds" >/dev/null
cmake --build "$folder" --target edgespec

tests="tests/backends/test_operators.py tests/backends/test_guarantee.py
    tests/backends/test_experts.py tests/backends/test_kv_blocks.py tests/backends/test_hybrids.py"
left_out="arm or neon or instruction_sets or without_warnings or million"
if [ "$kinds" = thread ]; then
    runtime=libtsan.so
    tests="$tests tests/backends/test_threads.py"
    # ONNX Runtime is not instrumented, so its own threads seem to race.
    left_out="$left_out or onnxruntime"
else
    runtime=libasan.so
    tests="$tests tests/backends/test_native_arguments.py tests/test_fuzz.py
        tests/decoding/test_sampling.py tests/decoding/test_cactus.py
        tests/drafters/test_adaptive.py tests/drafters/test_prior.py tests/drafters/test_racer.py
        tests/heads/test_merging.py
        tests/heads/test_decoding.py::test_a_heads_guesses_do_not_depend_on_how_its_cache_was_filled"
fi

# Python is not linked with the sanitizer, nor with the C++ library whose exceptions it follows.
# Python and torch leak by design, and torch and tokenizers hide their locks, so they get one thread.
# shellcheck disable=SC2086
LD_PRELOAD="$(c++ -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 TSAN_OPTIONS=halt_on_error=1 \
    OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false \
    python -m pytest -q --capture=sys --native-library="$folder/libedgespec.so" \
    -k "not ($left_out)" $tests "$@"
