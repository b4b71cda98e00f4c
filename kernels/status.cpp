#include "status.h"

#include <cstdio>

namespace {
thread_local char last_error[256];
}

int edgespec::fail(int status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

const char* es_last_error(void) { return last_error; }
