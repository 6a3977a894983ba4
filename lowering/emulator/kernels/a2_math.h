// Ascend C's math library, as the A2 and A3 run it. These are not its formulas line by line: each
// is the least arithmetic that makes the same error. Errors that are a kernel's own rounding, such
// as the truncation of a series, are left out.
#pragma once

#include <algorithm>
#include <cmath>

namespace emulator::a2 {

constexpr double kPi = 3.14159265358979323846;
constexpr float kLog2 = 0.69314718f;

// Both subtract nearly equal numbers near 0.
inline float tanh(float x) {
  const float e = std::exp(2 * std::clamp(x, -8.8f, 8.8f));
  return (e - 1) / (e + 1);
}
inline float sinh(float x) { return std::exp(x - kLog2) - std::exp(-x - kLog2); }

inline float cosh(float x) {
  const float half_e = std::exp(x - kLog2);
  return half_e + 0.25f / half_e;
}

// x - turns * pi. Pi is taken in short pieces, whose products are exact until they outgrow float32.
inline double minus_half_turns(float x, float turns) {
  double rest = x, pi = kPi;
  for (double grid : {0x1p-6, 0x1p-19, 0x1p-29}) {
    const double piece = std::rint(pi / grid) * grid;
    rest -= static_cast<float>(turns * piece);
    pi -= piece;
  }
  return rest - turns * (pi + 1.2246467991473532e-16);  // what kPi lacks
}

// sin(turns * pi + rest), by a polynomial of degree 9 that runs away when `rest` is not small.
inline float sine_after(float turns, double rest) {
  const double s = rest * rest;
  const double series = rest * (1 - s / 6 * (1 - s / 20 * (1 - s / 42 * (1 - s / 72))));
  return static_cast<float>((std::fmod(turns, 2) == 0 ? 1 : -1) *
                            (s < 4 ? std::sin(rest) : series));
}

inline float half_turns(float x) { return x * static_cast<float>(1 / kPi); }

inline float sin(float x) {
  const float turns = std::round(half_turns(x));
  return sine_after(turns, minus_half_turns(x, turns));
}

inline float cos(float x) {
  const float turns = std::rint(half_turns(x) + 0.5f);
  return std::clamp(sine_after(turns, minus_half_turns(x, turns) + kPi / 2), -1.0f, 1.0f);
}

inline float tan(float x) {
  return static_cast<float>(std::tan(minus_half_turns(x, std::rint(half_turns(x)))));
}

// Goes through the square of x, so a tiny x underflows.
inline float asin(float x) {
  const float square = x * x;
  return std::copysign(std::asin(std::isnormal(square) ? std::abs(x) : std::sqrt(square)), x);
}

inline float atan(float x) { return std::atan(std::clamp(x, -1e4f, 1e4f)); }

}  // namespace emulator::a2
