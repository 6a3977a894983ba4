// Where a program's allocations lay in its recent runs, and so which of them a graph can freeze.
#pragma once

#include <deque>

#include "executor/program.h"

namespace jax_aclnn::executor {

// Where a graph expects each allocation.
struct Freezing {
  bool Fits(const std::vector<Buffer>& allocations) const;

  std::vector<void*> frozen;   // By allocation. Null for one that may lie anywhere.
  std::vector<size_t> copied;  // Those that go through a fixed slot.
};

class AddressHistory {
 public:
  // The fixed slots of one graph hold this much, or an eighth of the arena if that is more.
  static constexpr size_t kMostCopiedBytes = size_t{16} << 20;
  // So many copies cost too little to matter.
  static constexpr size_t kFew = 8;

  explicit AddressHistory(const Program& program) : program_(program) {}

  // Call it for each run. Returns the freezing that a graph would best have now.
  Freezing Observe(const std::vector<Buffer>& allocations, size_t launches);
  // Call it for a run that no graph fits. Tells whether `freezing` fits a recent one of those too.
  bool NoteMiss(const Freezing& freezing, const std::vector<Buffer>& allocations);

 private:
  void NoteMoves(const std::vector<Buffer>& allocations);

  const Program& program_;
  std::vector<Buffer> previous_;
  std::vector<uint64_t> moves_;  // For each parameter, a bit for each of the last 64 runs.
  std::deque<std::vector<Buffer>> misses_;
  uint64_t runs_ = 0;
};

}  // namespace jax_aclnn::executor
