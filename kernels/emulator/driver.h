// A stand-in for libcuda.so.1: its objects, and the rules that bind the calls in *_calls.cpp.
//
// Work is queued, and runs only when the host waits for it. A capture freezes arguments, and is
// invalidated by an allocation, a wait, or a copy of memory that is not pinned.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "machine.h"

namespace edgespec::emulator {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialised = 3,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

struct Object {
  virtual ~Object() = default;
};

using Work = std::function<void()>;

struct Stream : Object {
  std::vector<Work> queue;
};

struct Capture {
  Stream* stream = nullptr;
  std::vector<Work> nodes;
  bool is_valid = true;
};

inline std::mutex one_call_at_a_time;
inline std::map<const void*, std::unique_ptr<Object>> objects;
inline thread_local int pushed_contexts;
inline Capture capture;

template <class T>
T* create() {
  T* object = new T;
  objects[object].reset(object);
  return object;
}

inline void require(bool holds, Status otherwise) {
  if (!holds) throw otherwise;
}

template <class T>
T& live(T* handle) {
  const auto found = objects.find(handle);
  require(found != objects.end() && dynamic_cast<T*>(found->second.get()), kInvalidHandle);
  return *handle;
}

template <class T>
void destroy(T* handle) {
  objects.erase(&live(handle));
}

// ---- Rules ----------------------------------------------------------------------------------

inline void refuse_in_capture() {
  if (!capture.stream) return;
  capture.is_valid = false;
  throw kCaptureUnsupported;
}

// Cleaning up is allowed after a fault, so that one test's fault does not leak into the next.
inline void require_context() { require(pushed_contexts > 0, kInvalidContext); }

inline void require_health() {
  require_context();
  require(machine.fault.empty(), kIllegalAddress);
}

inline void enqueue(Stream* stream, Work work) {
  require_health();
  (&live(stream) == capture.stream ? capture.nodes : stream->queue).push_back(std::move(work));
}

inline void drain(Stream& stream) {
  for (const Work& work : std::exchange(stream.queue, {})) {
    if (machine.fault.empty()) work();
  }
  require_health();
}

// ---- The table ------------------------------------------------------------------------------

template <auto kCall, class... Arguments>
void* entry_point(void (*)(Arguments...)) {
  return reinterpret_cast<void*>(+[](Arguments... arguments) -> int {
    const std::lock_guard<std::mutex> lock(one_call_at_a_time);
    try {
      kCall(arguments...);
      return kSuccess;
    } catch (const Status status) {
      return status;
    }
  });
}

using Call = std::pair<const std::string_view, void*>;
#define ES_CALL(name) Call(#name, entry_point<name>(name))

// Making one offers its calls to cuGetProcAddress.
struct Calls {
  Calls(std::initializer_list<Call> calls);
};

}  // namespace edgespec::emulator
