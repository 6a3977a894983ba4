#include <cstring>

#include "emulator/kernels/foreach.h"

using namespace emulator;

namespace {

void check_same_shapes(const std::vector<TensorList>& lists) {
  require(!lists[0].empty(), "a tensor list has no members", kParamNull);
  for (const TensorList& list : lists) {
    require(list.size() == lists[0].size(), "the lists differ in length", kTilingError);
    for (size_t i = 0; i < list.size(); ++i) {
      if (list[i].shape == lists[0][i].shape) continue;
      refuse(list[i].name + " and " + lists[0][i].name + " differ in shape", kTilingError);
    }
  }
}

// On the 950, a few kernels also take a float32 scalar with float16 lists.
enum HalfScalar { kFloat16, kEitherOn950 };

// The formula takes one element from each list, and then the scalar, which lives on the device.
template <HalfScalar half = kFloat16, class F, class... Lists>
void with_scalar(const OutputList& out, const Tensor& scalar, F f, const TensorList& x,
                 const Lists&... others) {
  check_same_shapes({x, others...});
  const bool is_half = x[0].dtype == ACL_FLOAT16, either = half == kEitherOn950 && on(k950);
  check_dtypes({scalar}, Dtypes{is_half ? ACL_FLOAT16 : ACL_FLOAT, either ? ACL_FLOAT : Dtypes()});
  require(scalar.size() == 1, "the scalar must have one element", kTilingError);
  run_members(check_members({x, others...}, out),
              detail::loop_for<sizeof...(others) + 2>(x[0].dtype, f), scalar);
}

// What reading a float32 through a bfloat16 pointer gives.
float low_half_as_bfloat16(float number) {
  uint32_t bits;
  std::memcpy(&bits, &number, sizeof bits);
  bits <<= 16;
  std::memcpy(&number, &bits, sizeof bits);
  return number;
}

double lerp(double start, double end, double weight, bool other_end = false) {
  const double span = f32(end - start);
  return (std::abs(weight) < 0.5) != other_end ? start + f32(weight * span)
                                               : end - f32(f32(1 - weight) * span);
}

bool is_a2_before_9_1() { return !on(k950) && cann_release() < Release::k9_1; }

// The pages list these kernels for the 950 from CANN 9.1, or for the powers only after it.
void missing_on_950_before_9_1() {
  if (cann_release() < Release::k9_1) missing_on(k950);
}

// The formula takes three elements and their member's scalar, which has the dtype of the lists.
template <class F>
void add_scaled_terms(const OutputList& out, const std::vector<TensorList>& lists,
                      const Tensor& scalars, Dtypes also, F add) {
  missing_on_950_before_9_1();
  check_same_shapes(lists);
  check_same_dtype({lists[0][0], scalars});
  const std::vector<Member> members = check_members(lists, out, also);
  require(scalars.size() == static_cast<int64_t>(members.size()) && scalars.rank() <= 8,
          "there must be one scalar for each member, and the A2 counts at most 50", kTilingError);
  run([=] {
    const Values factors = scalars.read();
    for (int64_t i = 0; i < factors.count(); ++i) {
      const auto f = [=, s = factors[i]](double a, double b, double c) { return add(a, b, c, s); };
      const auto& [inputs, y, size] = members[i];
      detail::apply(detail::loop_for<3>(y.dtype, f), inputs, y, size);
    }
  });
}

// Whole kernels of two operands that also take int32: two lists, or a list and a scalar.
template <class F>
void of_lists(const OutputList& out, F f, const TensorList& x1, const TensorList& x2) {
  missing_on_950_before_9_1();
  check_same_shapes({x1, x2});
  run_members(check_members({x1, x2}, out, ACL_INT32), detail::loop_for<2>(x1[0].dtype, f));
}
template <class F>
void of_list_and_scalar(const OutputList& out, F f, const TensorList& x, const Tensor& scalar) {
  missing_on(k950);
  const std::vector<Member> members = check_members({x}, out, ACL_INT32);
  check_dtypes({scalar}, x[0].dtype == ACL_BF16 ? ACL_FLOAT : x[0].dtype);
  require(scalar.size() == 1, "the scalar must have one element", kTilingError);
  run_members(members, detail::loop_for<2>(x[0].dtype, f), scalar);
}

// The 950's code passes NaN on and gives the second of two zeros. The A2 uses one instruction,
// which is taken to do the same.
constexpr auto kMaximum = [](double a, double b) { return std::isnan(a) || a > b ? a : b; };
constexpr auto kMinimum = [](double a, double b) { return std::isnan(a) || a < b ? a : b; };

struct Power {
  bool through_logarithm = !on(k950);

  // The A2's is exp(y * log|x|) in float32, with C's special cases selected afterwards.
  double operator()(double x, double y) const {
    // The page rules these exponents out without saying what they give.
    if (std::isfinite(y) && std::abs(y) > INT32_MAX) return NAN;
    if (!through_logarithm) return std::pow(x, y);
    if (y == 0 || x == 1 || (x == -1 && std::isinf(y))) return 1;
    const bool whole = std::abs(y - std::rint(y)) < 1e-8f;
    if (x < 0 && std::isfinite(x) && std::isfinite(y) && !whole) return NAN;
    const double size = f32(std::exp(f32(y * f32(std::log(std::abs(x))))));
    return whole && std::fmod(std::rint(y), 2) != 0 ? std::copysign(size, x) : size;
  }

  // PyTorch's rule, as in the 950's code. The A2 is taken to do the same.
  int64_t operator()(int64_t x, int64_t y) const {
    if (y < 0 && std::abs(x) != 1) return 0;
    uint32_t result = 1, square = x;
    for (y = std::abs(y); y > 0; y /= 2, square *= square) result *= y % 2 ? square : 1;
    return static_cast<int32_t>(result);
  }
};

auto power() {
  return [f = Power()](auto x, auto y) {
    using T = std::conditional_t<std::is_integral_v<decltype(x)>, int64_t, double>;
    return f(static_cast<T>(x), static_cast<T>(y));
  };
}

}  // namespace

ACLNN_KERNEL(aclnnForeachAddList, InList x1, InList x2, In alpha, OutList out) {
  with_scalar(out, alpha, [](double a, double b, double s) { return a + s * b; }, x1, x2);
}

ACLNN_KERNEL(aclnnForeachSubList, InList x1, InList x2, In alpha, Const<OutList> out) {
  const aclDataType dtype = x1.empty() ? ACL_DT_UNDEFINED : x1[0].dtype;
  const bool misreads = on(k950) && dtype == ACL_BF16, rounds = !on(k950) && dtype == ACL_FLOAT16;
  const auto subtract = [=](double a, double b, double s) {
    const double step = (misreads ? low_half_as_bfloat16(s) : s) * b;
    return a - (rounds ? round_to(ACL_FLOAT16, step) : step);
  };
  with_scalar(out, alpha, subtract, x1, x2);
}

ACLNN_KERNEL(aclnnForeachMulList, InList x1, InList x2, OutList out) {
  check_same_shapes({x1, x2});
  foreach_map(out, std::multiplies<double>(), x1, x2);
}

ACLNN_KERNEL(aclnnForeachDivList, InList x1, InList x2, OutList out) {
  check_same_shapes({x1, x2});
  foreach_map(out, std::divides<double>(), x1, x2);
}

ACLNN_KERNEL(aclnnForeachAddScalar, InList x, In scalar, Const<OutList> out) {
  check_short_list_on_950(x);
  with_scalar<kEitherOn950>(out, scalar, std::plus<double>(), x);
}

ACLNN_KERNEL(aclnnForeachSubScalar, InList x, In scalar, Const<OutList> out) {
  with_scalar(out, scalar, std::minus<double>(), x);
}

ACLNN_KERNEL(aclnnForeachMulScalar, InList x, In scalar, Const<OutList> out) {
  check_short_list_on_950(x);
  with_scalar<kEitherOn950>(out, scalar, std::multiplies<double>(), x);
}

ACLNN_KERNEL(aclnnForeachDivScalar, InList x, In scalar, OutList out) {
  check_short_list_on_950(x);
  const bool inverts = on(k950);
  with_scalar(out, scalar, [=](double a, double s) { return inverts ? a * f32(1 / s) : a / s; }, x);
}

ACLNN_KERNEL(aclnnForeachAddcmulScalar, InList x1, InList x2, InList x3, In scalar,
             Const<OutList> out) {
  check_short_list_on_950(x1);
  const auto add = [](double a, double b, double c, double s) { return a + s * f32(b * c); };
  with_scalar<kEitherOn950>(out, scalar, add, x1, x2, x3);
}

ACLNN_KERNEL(aclnnForeachAddcdivScalar, InList x1, InList x2, InList x3, In scalar, OutList out) {
  const auto add = [](double a, double b, double c, double s) { return a + s * f32(b / c); };
  with_scalar(out, scalar, add, x1, x2, x3);
}

ACLNN_KERNEL(aclnnForeachAddcmulScalarList, InList x1, InList x2, InList x3, In scalars,
             Const<OutList> out) {
  require(!on(k950) || x1.size() <= 128, "a tensor list has more than 128 members", kTilingError);
  const bool integers = scalars.dtype == ACL_INT32, narrows = !on(k950);
  const auto add = [=](double a, double b, double c, double s) -> double {
    if (!integers) return a + s * f32(b * c);
    // On the A2, even an int32 scalar passes through float32.
    const auto bits = [](double v) { return static_cast<uint32_t>(static_cast<int64_t>(v)); };
    return static_cast<int32_t>(bits(a) + bits(narrows ? f32(s) : s) * bits(b) * bits(c));
  };
  add_scaled_terms(out, {x1, x2, x3}, scalars, ACL_INT32, add);
}

ACLNN_KERNEL(aclnnForeachAddcdivScalarList, InList x1, InList x2, InList x3, In scalars,
             OutList out) {
  // The A2 divides float16 in float16, so the quotient may overflow before it is scaled.
  const bool half = scalars.dtype == ACL_FLOAT16 && !on(k950);
  const auto add = [=](double a, double b, double c, double s) {
    return a + s * (half ? round_to(ACL_FLOAT16, b / c) : f32(b / c));
  };
  add_scaled_terms(out, {x1, x2, x3}, scalars, {}, add);
}

ACLNN_KERNEL(aclnnForeachMaximumList, InList x1, InList x2, Const<OutList> out) {
  of_lists(out, kMaximum, x1, x2);
}

ACLNN_KERNEL(aclnnForeachMinimumList, InList x1, InList x2, Const<OutList> out) {
  of_lists(out, kMinimum, x1, x2);
}

ACLNN_KERNEL(aclnnForeachMaximumScalar, InList x, In scalar, Const<OutList> out) {
  of_list_and_scalar(out, kMaximum, x, scalar);
}

ACLNN_KERNEL(aclnnForeachMinimumScalar, InList x, In scalar, Const<OutList> out) {
  of_list_and_scalar(out, kMinimum, x, scalar);
}

ACLNN_KERNEL(aclnnForeachPowList, InList x1, InList x2, Const<OutList> out) {
  check_short_list_on_950(x1);
  of_lists(out, power(), x1, x2);
}

ACLNN_KERNEL(aclnnForeachPowScalar, InList x, In scalar, Const<OutList> out) {
  of_list_and_scalar(out, power(), x, scalar);
}

ACLNN_KERNEL(aclnnForeachPowScalarAndTensor, InScalar scalar, InList x, Const<OutList> out) {
  missing_on_950_before_9_1();
  check_short_list_on_950(x);
  const std::vector<Member> members = check_members({x}, out, ACL_INT32);
  const aclDataType dtype = x[0].dtype;
  const Dtypes allowed = dtype == ACL_INT32 ? Dtypes(ACL_INT64) : Dtypes{ACL_FLOAT, ACL_DOUBLE};
  require(allowed.contains(scalar.dtype),
          "scalar must be int64 for int32 lists, and otherwise float32 or float64");
  // The base is rounded to the dtype of the list, unless that is bfloat16.
  const double base = dtype == ACL_INT32
                          ? static_cast<double>(round_to(dtype, scalar.as<int64_t>()))
                          : round_to(dtype == ACL_BF16 ? ACL_FLOAT : dtype, scalar.as<float>());
  const auto raise = [=, f = power()](auto y) { return f(static_cast<decltype(y)>(base), y); };
  run_members(members, detail::loop_for<1>(dtype, raise));
}

ACLNN_KERNEL(aclnnForeachLerpList, InList x1, InList x2, InList weight, OutList out) {
  check_same_shapes({x1, x2, weight});
  // Before CANN 9.1, the A2 chooses the end by stale bits after the last whole 64 elements.
  run([members = check_members({x1, x2, weight}, out), stale = is_a2_before_9_1()] {
    for (const auto& [inputs, y, size] : members) {
      const int64_t first_stale = stale && size > 64 ? size / 64 * 64 : size;
      const Values ends = inputs[1].read(), weights = inputs[2].read();
      Values v = inputs[0].read();
      for (int64_t i = 0; i < size; ++i) v[i] = lerp(v[i], ends[i], weights[i], i >= first_stale);
      y.write(v);
    }
  });
}

ACLNN_KERNEL(aclnnForeachLerpScalar, InList x1, InList x2, InScalar weight, OutList out) {
  check_same_shapes({x1, x2});
  require(weight.dtype == ACL_FLOAT || weight.dtype == ACL_DOUBLE,
          "weight must be float32 or float64");
  check_short_list_on_950(x1);
  foreach_map(out, [w = weight.as<float>()](double a, double b) { return lerp(a, b, w); }, x1, x2);
}

ACLNN_KERNEL(aclnnForeachNorm, InList x, InScalar scalar, Const<OutList> out) {
  check_foreach({x}, out);  // its own tiling does not stop at 50 members
  require(Dtypes{ACL_FLOAT, ACL_DOUBLE, ACL_INT64}.contains(scalar.dtype),
          "scalar must be float32, float64 or int64");
  int64_t total = 0, longest = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    require(out[i].size() == 1, "each output must have one element", kTilingError);
    require(x[i].dtype == x[0].dtype && out[i].dtype == x[0].dtype, "the members differ in dtype",
            kTilingError);
    total += x[i].size();
    longest = std::max(longest, x[i].size());
  }
  // Before CANN 9.1, each of the A2's 40 or more cores has room for the sums of 256 tiles.
  const int64_t room = 256 * (x[0].dtype == ACL_FLOAT ? 22000 : 39600);
  if (is_a2_before_9_1() && std::min(longest, total / 40) > room) {
    run([] { device_fault("a core's partial sums overrun their buffer"); });
  }
  // Any order that the kernel does not know gives the Euclidean norm.
  const float order = scalar.as<float>();
  const bool taxicab = std::trunc(order) == 1, largest = order == INFINITY && on(k950);
  const auto term = [=](double v) { return taxicab || largest ? std::abs(v) : v * v; };
  const auto larger = [](double a, double b) { return b > a || std::isnan(b) ? b : a; };
  run([=] {
    for (size_t i = 0; i < x.size(); ++i) {
      const Values terms = map(term, x[i]);
      out[i].write(largest ? fold(terms, x[i].shape, {}, 0, larger)
                           : Values{taxicab ? sum(terms) : std::sqrt(sum(terms))});
    }
  });
}
