// The chips, and what differs between them.
#pragma once

#include <utility>

#include "emulator/kit/dtypes.h"

#pragma GCC visibility push(default)
namespace emulator {

// One chip, or several joined by `|`.
enum Chip : unsigned { k910 = 1, kA2 = 2, kA3 = 4, k950 = 8, k310P = 16, k310B = 32 };
constexpr Chip operator|(Chip a, Chip b) { return static_cast<Chip>(unsigned{a} | unsigned{b}); }

constexpr Chip kWithBfloat16 = kA2 | kA3 | k950;
// These have no IEEE mode. They store 0 for NaN, and the largest finite value for an infinity.
constexpr Chip kSaturating = k910 | k310P | k310B;

// Whether the emulated chip is one of these. Ask in phase 1, not for each element.
bool on(Chip chips);

// The dtypes of every row that names the emulated chip.
inline Dtypes dtypes_by_chip(std::initializer_list<std::pair<Chip, Dtypes>> rows) {
  Dtypes all;
  for (const auto& [chips, dtypes] : rows) all = on(chips) ? all | dtypes : all;
  return all;
}

// float32 and float16, and bfloat16 where the chip has it.
inline Dtypes floats() {
  return dtypes_by_chip({{kWithBfloat16, ACL_BF16}}) | ACL_FLOAT | ACL_FLOAT16;
}

}  // namespace emulator
#pragma GCC visibility pop
