// Everything needed to write an emulated kernel, here or in a custom library that links this one:
//
//   ACLNN_KERNEL(aclnnSquare, In self, Out out) {
//     check_same_floats({self, out});
//     elementwise(out, [](double x) { return x * x; }, self);
//   }
//
// The body is phase 1: it sees shapes and dtypes, and a failed check ends it with a status. What it
// hands to `elementwise` or `run` runs later, on the stream, so it must capture by value. Only that
// can touch data. docs/emulator.md is the reference.
#pragma once

#include <algorithm>
#include <cmath>

#include "emulator/kit/checks.h"
#include "emulator/kit/chips.h"
#include "emulator/kit/dtypes.h"
#include "emulator/kit/entry.h"
#include "emulator/kit/loops.h"
#include "emulator/kit/plan.h"
#include "emulator/kit/tensor.h"
