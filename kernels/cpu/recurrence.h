#pragma once

#include <vector>

#include "pages.h"
#include "plan.h"
#include "thread_pool.h"

namespace edgespec {

// The state of a model's convolutions and DeltaNets.
//
// A tree leaves the state alone, and records what each row would do to it. The next step replays
// the rows that were kept, on the state that it must read anyway. A chain is too long for records,
// so it leaves its last state in their memory instead, and keeping it copies that.
class Recurrence {
 public:
  Recurrence(const Plan& plan, const KernelTable& kernels, ThreadPool& pool);

  // Before the operators of a step.
  void begin(const int32_t* parents, int rows, bool is_chain);
  void run(const TreeConvolution& op, const float* input, float* output);
  void run(const TreeDeltaNet& op, const float* input, const float* gate, const float* rates,
           float* output);
  // Instead of the operators from that one on, whose states still lack the rows that were kept.
  void abandon_step(size_t first_operator);

  // A path of the last step, which the caller has checked.
  void keep(const int32_t* path, int count);
  void clear();
  void save(void* to);
  void restore(const void* from);

  size_t bytes() const { return sizeof(float) * plan_.state_floats; }

 private:
  void replay();
  void walk(int row, int advancing, int from, int to, bool is_last_reader);
  RecurrentMemory memory_of(const Recurrent& op) const;

  const Plan& plan_;
  const KernelTable& kernels_;
  ThreadPool& pool_;
  Pages state_, records_, scratch_;

  RecurrentStep step_{};
  std::vector<Visit> visits_;
  // Those that the current step replays, and those that the next will.
  std::vector<int32_t> replayed_, kept_;
  std::vector<int> subtree_rows_;
};

}  // namespace edgespec
