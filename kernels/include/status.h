// Turns C++ exceptions into the status codes of the C interface.
#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <system_error>

#include "edgespec.h"

namespace edgespec {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Preempted {};

int fail(int status, const char* message) noexcept;

template <class Body>
int guarded(Body&& body) noexcept {
  try {
    body();
    return ES_OK;
  } catch (const Preempted&) {
    return fail(ES_PREEMPTED, "the step was preempted");
  } catch (const std::bad_alloc&) {
    return fail(ES_OUT_OF_MEMORY, "an allocation failed");
  } catch (const std::system_error&) {
    return fail(ES_OUT_OF_MEMORY, "a thread could not be started");
  } catch (const std::exception& error) {
    return fail(ES_INVALID, error.what());
  }
}

}  // namespace edgespec
