// What the library exports: the driver's one entry point, and the machine for tests.
#include "driver.h"

#define ES_EXPORT extern "C" __attribute__((visibility("default")))

namespace edgespec::emulator {

Machine machine;

static std::map<std::string_view, void*>& all_calls() {
  static std::map<std::string_view, void*> calls;
  return calls;
}

Calls::Calls(std::initializer_list<Call> calls) { all_calls().insert(calls); }

}  // namespace edgespec::emulator

using edgespec::emulator::machine;

ES_EXPORT int cuGetProcAddress_v2(const char* symbol, void** function, int, uint64_t, int* found) {
  const auto& calls = edgespec::emulator::all_calls();
  const auto call = calls.find(symbol);
  *function = call == calls.end() ? nullptr : call->second;
  // cuda-bindings 12.9.0 looks this one up through itself.
  if (std::string_view(symbol) == "cuGetProcAddress") {
    *function = reinterpret_cast<void*>(&cuGetProcAddress_v2);
  }
  if (found) *found = *function ? 0 : 1;
  return 0;
}

ES_EXPORT int64_t* es_emulator_variable(const char* name) {
#define VARIABLE(field, value) \
  if (std::string_view(name) == #field) return &machine.field;
  ES_MACHINE_VARIABLES(VARIABLE)
  return nullptr;
}

// The counters go on, and the settings return to their defaults.
ES_EXPORT void es_emulator_reset() {
#define RESET(field, value) machine.field = value;
  ES_MACHINE_SETTINGS(RESET)
  machine.deleted_line = 0;
}

ES_EXPORT void es_emulator_delete_line(const char* file, int line) {
  machine.deleted_file = file;
  machine.deleted_line = line;
}

ES_EXPORT const char* es_emulator_fault() { return machine.fault.c_str(); }
ES_EXPORT void es_emulator_forget_fault() { machine.fault.clear(); }
