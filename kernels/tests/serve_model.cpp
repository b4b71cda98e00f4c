// Serves the C interface of the cpu backend over a pipe, so that the Python tests can drive a
// library that they cannot load: one built for Arm, under qemu. See tests/support/targets.py.
//
// Each message, in both directions, is an int64 length and that many bytes.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "edgespec.h"

namespace {

template <class T>
std::vector<T> receive() {
  int64_t bytes = 0;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) return {};
  std::vector<T> items(bytes / sizeof(T));
  if (bytes > 0 && std::fread(items.data(), bytes, 1, stdin) != 1) std::exit(1);
  return items;
}

template <class T>
void send(const T* items, size_t count) {
  const int64_t bytes = count * sizeof(T);
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes > 0) std::fwrite(items, bytes, 1, stdout);
  std::fflush(stdout);
}

void check(int status) {
  if (status == ES_OK) return;
  std::fprintf(stderr, "%s\n", es_last_error());
  std::exit(1);
}

enum Command {
  kStep,
  kKeep,
  kRewind,
  kLogits,
  kExpertsRead,
  kSnapshotBytes,
  kSaveSnapshot,
  kRestoreSnapshot
};

}  // namespace

int main(int count, char**) {
  if (count > 1) {
    for (int i = 0; es_cpu_isa(i); ++i) std::puts(es_cpu_isa(i));
    return 0;
  }
  const auto options = receive<EsCpuOptions>();
  const auto plan = receive<EsOperator>();
  const auto weights = receive<char>();
  EsCpuModel* model = nullptr;
  check(es_cpu_create(options.data(), plan.data(), plan.size(), weights.data(), weights.size(),
                      nullptr, &model));

  for (auto words = receive<int32_t>(); !words.empty(); words = receive<int32_t>()) {
    if (words[0] == kStep) {
      const auto tokens = receive<int32_t>(), parents = receive<int32_t>();
      std::vector<int32_t> ids((tokens.size() - words[1]) * ES_TOP_K);
      std::vector<float> probabilities(ids.size());
      check(es_cpu_step(model, tokens.data(), parents.empty() ? nullptr : parents.data(),
                        tokens.size(), words[1], nullptr, ES_ABSENT, false, ids.data(),
                        probabilities.data()));
      send(ids.data(), ids.size());
      send(probabilities.data(), probabilities.size());
    } else if (words[0] == kKeep) {
      check(es_cpu_keep(model, words.data() + 1, words.size() - 1));
    } else if (words[0] == kRewind) {
      check(es_cpu_rewind(model, words[1], words.data()));
      send(words.data(), 1);
    } else if (words[0] == kSnapshotBytes) {
      int64_t bytes = 0;
      check(es_cpu_snapshot_bytes(model, &bytes));
      send(&bytes, 1);
    } else if (words[0] == kSaveSnapshot) {
      std::vector<char> snapshot(words[1]);
      check(es_cpu_save_snapshot(model, snapshot.data()));
      send(snapshot.data(), snapshot.size());
    } else if (words[0] == kRestoreSnapshot) {
      check(es_cpu_restore_snapshot(model, words[1], receive<char>().data()));
    } else if (words[0] == kLogits) {
      const float* logits = nullptr;
      check(es_cpu_logits(model, words[1], &logits));
      send(logits, plan.back().output.width);
    } else if (words[0] == kExpertsRead) {
      check(es_cpu_experts_read(model, words.data()));
      send(words.data(), 1);
    }
  }
  es_cpu_destroy(model);
}
