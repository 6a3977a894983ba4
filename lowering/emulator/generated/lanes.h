// What the `arith` and `math` operations compute, as the vendor's compiler lowers them.
//
// An element of any type lies in the low bits of a 32-bit lane. Integers extend their sign.
#pragma once

#include "emulator/generated/statement.h"

namespace emulator::generated {

using Lane = uint32_t;
// Both compute a result from up to three operands.
using TileFunction = void (*)(Lane* result, const Lane* a, const Lane* b, const Lane* c, size_t n);
using ScalarFunction = int64_t (*)(int64_t a, int64_t b, int64_t c);

// The first word of the statement is a comparison's predicate. These refuse what the vendor's
// compiler refuses or would run as a scalar loop.
TileFunction tile_function(const Statement& statement, Element operand, Element result);
ScalarFunction scalar_function(const Statement& statement, Element operand, Element result);

int64_t wrap(int64_t value, Element element);
// What lies where nothing was written: a NaN in each float, and integers of both signs.
inline Lane poison(size_t lane) { return lane % 2 ? 0xFFC5FFC5 : 0x7FC57FC5; }

}  // namespace emulator::generated
