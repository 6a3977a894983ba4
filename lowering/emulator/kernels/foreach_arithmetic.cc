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
  int64_t total = 0, longest = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    require(out[i].size() == 1, "each output must have one element", kTilingError);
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
