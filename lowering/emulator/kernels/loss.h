// What the losses share.
#pragma once

#include "emulator/kernel.h"

namespace emulator {

enum Reduction : int64_t { kNone = 0, kMean = 1, kSum = 2 };

inline void check_reduction(int64_t reduction) {
  if (reduction < kNone || reduction > kSum) {
    refuse("reduction is " + std::to_string(reduction) + ", not 0, 1 or 2");
  }
}

// What the reduction divides by.
inline double divisor(int64_t reduction, int64_t count) { return reduction == kMean ? count : 1; }

// The mean of nothing is NaN.
inline Values reduce(Values losses, int64_t reduction) {
  if (reduction == kNone) return losses;
  return {sum(losses) / divisor(reduction, losses.count())};
}

// Runs a loss whose formula takes one element of `self` and one of `target`.
template <class F>
void pairwise_loss(const Output& out, int64_t reduction, F f, const Tensor& self,
                   const Tensor& target) {
  if (reduction == kNone) return elementwise(out, f, self, target);
  add_workspace(self.bytes());
  run([=] {
    out.write(round_to(promote({self, target}), reduce(map(f, self, target), reduction)));
  });
}

}  // namespace emulator
