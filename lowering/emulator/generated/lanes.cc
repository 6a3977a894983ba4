#include "emulator/generated/lanes.h"

#include <cmath>
#include <cstring>
#include <map>
#include <stdexcept>

#include "emulator/kit/dtypes.h"

namespace emulator::generated {
namespace {

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

Lane lane_of(float value) { return bits_as<Lane>(value); }
Lane lane_of(int32_t value) { return value; }
Lane lane_of(bool value) { return value; }

// `x`, `y` and `z` are the operands' elements, of type T.
#define ON_TILES(T, expression)                                                                  \
  +[](Lane* __restrict result, const Lane* a, const Lane* b, const Lane* c, size_t n) {          \
    for (size_t i = 0; i < n; ++i) {                                                             \
      [[maybe_unused]] const T x = bits_as<T>(a[i]), y = bits_as<T>(b[i]), z = bits_as<T>(c[i]); \
      result[i] = lane_of(expression);                                                           \
    }                                                                                            \
  }
#define ON_SCALARS(expression)                                                        \
  +[](int64_t x, [[maybe_unused]] int64_t y, [[maybe_unused]] int64_t z) -> int64_t { \
    return expression;                                                                \
  }

template <aclDataType kHalf>
void widen(Lane* result, const Lane* a, const Lane*, const Lane*, size_t n) {
  detail::loader(kHalf, ACL_FLOAT)(a, result, n, /*stride=*/2);
}

template <aclDataType kHalf>
void narrow(Lane* result, const Lane* a, const Lane*, const Lane*, size_t n) {
  detail::storer(ACL_FLOAT, kHalf)(a, result, n, /*stride=*/2);
}

void integer_to_half(Lane* result, const Lane* a, const Lane*, const Lane*, size_t n) {
  std::vector<Lane> wide(n);
  for (size_t i = 0; i < n; ++i) wide[i] = lane_of(static_cast<float>(static_cast<int8_t>(a[i])));
  narrow<ACL_FLOAT16>(result, wide.data(), a, a, n);
}

void half_to_integer(Lane* result, const Lane* a, const Lane*, const Lane*, size_t n) {
  widen<ACL_FLOAT16>(result, a, a, a, n);
  for (size_t i = 0; i < n; ++i) {
    const float x = bits_as<float>(result[i]);
    result[i] = x >= -128 && x < 128 ? static_cast<int32_t>(x) : poison(i);
  }
}

std::string key_of(const Statement& statement, Element operand, Element result) {
  std::string key(statement.name.substr(statement.name.find('.') + 1));
  if (key == "cmpf" || key == "cmpi") key = statement.words.at(0);
  key = key + ' ' + kElementNames[static_cast<int>(operand)];
  return result == operand ? key : key + ' ' + kElementNames[static_cast<int>(result)];
}

const std::map<std::string, TileFunction>& tile_functions() {
  static const auto& functions = *new std::map<std::string, TileFunction>{
      {"addf f32", ON_TILES(float, x + y)},
      {"subf f32", ON_TILES(float, x - y)},
      {"mulf f32", ON_TILES(float, x* y)},
      {"divf f32", ON_TILES(float, x / y)},
      {"maximumf f32", ON_TILES(float, x != x || x > y ? x : y)},
      {"minimumf f32", ON_TILES(float, x != x || x < y ? x : y)},
      {"absf f32", ON_TILES(float, std::fabs(x))},
      {"floor f32", ON_TILES(float, std::floor(x))},
      {"ceil f32", ON_TILES(float, std::ceil(x))},
      {"sqrt f32", ON_TILES(float, std::sqrt(x))},
      {"exp f32", ON_TILES(float, std::exp(x))},
      {"log f32", ON_TILES(float, std::log(x))},
      {"oeq f32 i1", ON_TILES(float, x == y)},
      {"une f32 i1", ON_TILES(float, x != y)},
      {"olt f32 i1", ON_TILES(float, x < y)},
      {"ole f32 i1", ON_TILES(float, x <= y)},
      {"addi i32", ON_TILES(int32_t, x + y)},
      {"subi i32", ON_TILES(int32_t, x - y)},
      {"muli i32", ON_TILES(int32_t, x* y)},
      {"maxsi i32", ON_TILES(int32_t, x > y ? x : y)},
      {"minsi i32", ON_TILES(int32_t, x < y ? x : y)},
      {"andi i32", ON_TILES(int32_t, x& y)},
      {"ori i32", ON_TILES(int32_t, x | y)},
      {"ori i16", ON_TILES(int32_t, x | y)},
      {"xori i32", ON_TILES(int32_t, x ^ y)},
      {"andi i1", ON_TILES(int32_t, x& y)},
      {"ori i1", ON_TILES(int32_t, x | y)},
      {"xori i1", ON_TILES(int32_t, x ^ y)},
      {"shli i32", ON_TILES(int32_t, static_cast<int32_t>(static_cast<Lane>(x) << (y & 31)))},
      {"shrsi i32", ON_TILES(int32_t, x >> (y & 31))},
      // The vendor's compiler forgets that these two are unsigned.
      {"shrui i32", ON_TILES(int32_t, x >> (y & 31))},
      {"extui i16 i32", ON_TILES(int32_t, int32_t{static_cast<int16_t>(x)})},
      {"eq i32 i1", ON_TILES(int32_t, x == y)},
      {"ne i32 i1", ON_TILES(int32_t, x != y)},
      {"select i1 f32", ON_TILES(int32_t, x ? y : z)},
      {"select i1 i16", ON_TILES(int32_t, x ? y : z)},
      {"select i1 i32", ON_TILES(int32_t, x ? y : z)},
      {"extsi i8 i32", ON_TILES(int32_t, int32_t{static_cast<int8_t>(x)})},
      {"extsi i16 i32", ON_TILES(int32_t, int32_t{static_cast<int16_t>(x)})},
      {"extui i1 i8", ON_TILES(int32_t, x)},
      {"fptosi f16 i8", half_to_integer},
      {"trunci i32 i16", ON_TILES(int32_t, x)},
      {"sitofp i32 f32", ON_TILES(int32_t, static_cast<float>(x))},
      {"sitofp i8 f16", integer_to_half},
      {"fptosi f32 i32",
       ON_TILES(float, x >= -0x1p31f && x < 0x1p31f ? static_cast<int32_t>(x)
                                                    : static_cast<int32_t>(poison(i)))},
      {"extf f16 f32", widen<ACL_FLOAT16>},
      {"extf bf16 f32", widen<ACL_BF16>},
      {"truncf f32 f16", narrow<ACL_FLOAT16>},
      {"truncf f32 bf16", narrow<ACL_BF16>},
  };
  return functions;
}

int64_t checked_divisor(int64_t y) {
  if (y <= 0) throw std::runtime_error("the kernel divides by " + std::to_string(y));
  return y;
}

}  // namespace

TileFunction tile_function(const Statement& statement, Element operand, Element result) {
  if (statement.name == "arith.bitcast" && bit_width(operand) == bit_width(result)) {
    return ON_TILES(int32_t, x);
  }
  const auto found = tile_functions().find(key_of(statement, operand, result));
  statement.require(found != tile_functions().end(), "the vector unit is not known to do this");
  return found->second;
}

ScalarFunction scalar_function(const Statement& statement, Element operand, Element result) {
  static const auto& functions = *new std::map<std::string, ScalarFunction>{
      {"addi", ON_SCALARS(x + y)},
      {"subi", ON_SCALARS(x - y)},
      {"muli", ON_SCALARS(x * y)},
      {"divsi", ON_SCALARS(x / checked_divisor(y))},
      {"remsi", ON_SCALARS(x % checked_divisor(y))},
      {"minsi", ON_SCALARS(std::min(x, y))},
      {"maxsi", ON_SCALARS(std::max(x, y))},
      {"andi", ON_SCALARS(x & y)},
      {"ori", ON_SCALARS(x | y)},
      {"xori", ON_SCALARS(x ^ y)},
      {"shli", ON_SCALARS(static_cast<uint64_t>(x) << (y & 63))},
      {"shrsi", ON_SCALARS(x >> (y & 63))},
      {"slt", ON_SCALARS(x < y)},
      {"sle", ON_SCALARS(x <= y)},
      {"select", ON_SCALARS(x ? y : z)},
      {"index_cast", ON_SCALARS(x)},
      {"trunci", ON_SCALARS(x)},
      {"sitofp", ON_SCALARS(lane_of(static_cast<float>(x)))},
  };
  const std::string key = key_of(statement, operand, result);
  const auto found = functions.find(key.substr(0, key.find(' ')));
  statement.require(found != functions.end() && !is_float(operand), "no such scalar operation");
  return found->second;
}

int64_t wrap(int64_t value, Element element) {
  if (element == Element::kI1) return value & 1;
  const int unused = 64 - bit_width(element);
  return static_cast<int64_t>(static_cast<uint64_t>(value) << unused) >> unused;
}

}  // namespace emulator::generated
