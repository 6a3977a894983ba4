// A limit that only some of the foreach kernels have.
#pragma once

#include "emulator/kernel.h"

namespace emulator {

// Up to CANN 9.1, the 950's kernels that share one tiling routine refuse a longer list.
inline void check_short_list_on_950(const Plan& plan, const TensorList& list) {
  require(plan.chip() != Chip::k950 || list.size() <= 50, "a tensor list has more than 50 members",
          kTilingError);
}

}  // namespace emulator
