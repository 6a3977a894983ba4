#include <cstring>
#include <optional>

#include "emulator/kernel.h"
#include "emulator/kernels/lists.h"

using namespace emulator;

namespace {

// On the 950, a few kernels also take a float32 scalar with float16 lists.
enum class HalfScalar { kFloat16, kEitherOn950 };

struct Lists {
  Lists(Plan& plan, std::initializer_list<const aclTensorList*> operands, const aclTensorList* out)
      : plan(plan), outputs(plan.outputs(out, "out")) {
    for (const aclTensorList* list : operands) {
      const std::string name = operands.size() == 1 ? "x" : "x" + std::to_string(inputs.size() + 1);
      inputs.push_back(plan.inputs(list, name.c_str()));
    }
    require(!inputs[0].empty(), "a tensor list has no members", kParamNull);
    dtype = inputs[0][0].dtype;
    for (const TensorList& list : inputs) {
      require(list.size() == inputs[0].size(), "the lists differ in length", kTilingError);
      for (size_t i = 0; i < list.size(); ++i) {
        if (list[i].shape == inputs[0][i].shape) continue;
        refuse(list[i].name + " and " + inputs[0][i].name + " differ in shape", kTilingError);
      }
    }
  }

  void run(std::function<double(const Values&)> f) const {
    foreach_map(plan, inputs, outputs, [f](const Values& v, size_t) { return f(v); });
  }

  // The scalar lives on the device, so it can be read only once the kernel runs.
  void run(const aclTensor* scalar, std::function<double(const Values&, double)> f,
           HalfScalar half = HalfScalar::kFloat16) const {
    const Tensor s = plan.input(scalar, "scalar");
    const bool either = half == HalfScalar::kEitherOn950 && plan.chip() == Chip::k950;
    if (dtype != ACL_FLOAT16) {
      check_dtype(s, {ACL_FLOAT});
    } else {
      either ? check_dtype(s, {ACL_FLOAT16, ACL_FLOAT}) : check_dtype(s, {ACL_FLOAT16});
    }
    require(s.size() == 1, "the scalar must have one element", kTilingError);
    run([=, value = std::optional<double>()](const Values& v) mutable {
      if (!value) value = s.read()[0];
      return f(v, *value);
    });
  }

  Plan& plan;
  std::vector<TensorList> inputs;
  TensorList outputs;
  aclDataType dtype;
};

// What reading a float32 through a bfloat16 pointer gives.
double low_half_as_bfloat16(double value) {
  float number = static_cast<float>(value);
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

}  // namespace

ACLNN_KERNEL(aclnnForeachAddList, const aclTensorList* x1, const aclTensorList* x2,
             const aclTensor* alpha, aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    Lists(plan, {x1, x2}, out).run(alpha, [](auto& v, double s) { return v[0] + s * v[1]; });
  });
}

ACLNN_KERNEL(aclnnForeachSubList, const aclTensorList* x1, const aclTensorList* x2,
             const aclTensor* alpha, const aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Lists lists(plan, {x1, x2}, out);
    const bool is_950 = plan.chip() == Chip::k950;
    const bool misreads = is_950 && lists.dtype == ACL_BF16;
    const bool rounds = !is_950 && lists.dtype == ACL_FLOAT16;
    lists.run(alpha, [=](auto& v, double s) {
      const double step = (misreads ? low_half_as_bfloat16(s) : s) * v[1];
      return v[0] - (rounds ? round_to(ACL_FLOAT16, step) : step);
    });
  });
}

ACLNN_KERNEL(aclnnForeachMulList, const aclTensorList* x1, const aclTensorList* x2,
             aclTensorList* out) {
  return ACLNN_PLAN(
      [&](Plan& plan) { Lists(plan, {x1, x2}, out).run([](auto& v) { return v[0] * v[1]; }); });
}

ACLNN_KERNEL(aclnnForeachDivList, const aclTensorList* x1, const aclTensorList* x2,
             aclTensorList* out) {
  return ACLNN_PLAN(
      [&](Plan& plan) { Lists(plan, {x1, x2}, out).run([](auto& v) { return v[0] / v[1]; }); });
}

ACLNN_KERNEL(aclnnForeachAddScalar, const aclTensorList* x, const aclTensor* scalar,
             const aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Lists lists(plan, {x}, out);
    check_short_list_on_950(plan, lists.inputs[0]);
    lists.run(scalar, [](auto& v, double s) { return v[0] + s; }, HalfScalar::kEitherOn950);
  });
}

ACLNN_KERNEL(aclnnForeachSubScalar, const aclTensorList* x, const aclTensor* scalar,
             const aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    Lists(plan, {x}, out).run(scalar, [](auto& v, double s) { return v[0] - s; });
  });
}

ACLNN_KERNEL(aclnnForeachMulScalar, const aclTensorList* x, const aclTensor* scalar,
             const aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Lists lists(plan, {x}, out);
    check_short_list_on_950(plan, lists.inputs[0]);
    lists.run(scalar, [](auto& v, double s) { return v[0] * s; }, HalfScalar::kEitherOn950);
  });
}

ACLNN_KERNEL(aclnnForeachDivScalar, const aclTensorList* x, const aclTensor* scalar,
             aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Lists lists(plan, {x}, out);
    check_short_list_on_950(plan, lists.inputs[0]);
    const bool inverts = plan.chip() == Chip::k950;
    lists.run(scalar, [=](auto& v, double s) { return inverts ? v[0] * f32(1 / s) : v[0] / s; });
  });
}

ACLNN_KERNEL(aclnnForeachAddcmulScalar, const aclTensorList* x1, const aclTensorList* x2,
             const aclTensorList* x3, const aclTensor* scalar, const aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Lists lists(plan, {x1, x2, x3}, out);
    check_short_list_on_950(plan, lists.inputs[0]);
    const auto add_product = [](auto& v, double s) { return v[0] + s * f32(v[1] * v[2]); };
    lists.run(scalar, add_product, HalfScalar::kEitherOn950);
  });
}

ACLNN_KERNEL(aclnnForeachAddcdivScalar, const aclTensorList* x1, const aclTensorList* x2,
             const aclTensorList* x3, const aclTensor* scalar, aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const auto add_quotient = [](auto& v, double s) { return v[0] + s * f32(v[1] / v[2]); };
    Lists(plan, {x1, x2, x3}, out).run(scalar, add_quotient);
  });
}

ACLNN_KERNEL(aclnnForeachLerpList, const aclTensorList* x1, const aclTensorList* x2,
             const aclTensorList* weight, aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Lists lists(plan, {x1, x2, weight}, out);
    // Before CANN 9.1, the A2 chooses the end by stale bits after the last whole 64 elements.
    const bool stale = plan.chip() != Chip::k950;
    foreach_map(plan, lists.inputs, lists.outputs,
                [=, members = lists.inputs[0], index = int64_t{0}](auto& v, size_t member) mutable {
                  const int64_t size = members[member].size();
                  const bool trailing = size > 64 && index >= size / 64 * 64;
                  index = (index + 1) % size;
                  return lerp(v[0], v[1], v[2], stale && trailing);
                });
  });
}

ACLNN_KERNEL(aclnnForeachLerpScalar, const aclTensorList* x1, const aclTensorList* x2,
             const aclScalar* weight, aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Lists lists(plan, {x1, x2}, out);
    const Scalar w = plan.scalar(weight, "weight");
    require(w.dtype == ACL_FLOAT || w.dtype == ACL_DOUBLE, "weight must be float32 or float64");
    check_short_list_on_950(plan, lists.inputs[0]);
    lists.run([=](auto& v) { return lerp(v[0], v[1], f32(w.value)); });
  });
}

ACLNN_KERNEL(aclnnForeachNorm, const aclTensorList* x, const aclScalar* scalar,
             const aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const TensorList inputs = plan.inputs(x, "x"), outputs = plan.outputs(out, "out");
    const double order = f32(plan.scalar(scalar, "scalar").value);
    check_foreach(plan, {inputs, outputs});  // its own tiling does not stop at 50 members
    for (const Tensor& y : outputs) {
      require(y.size() == 1, "each output must have one element", kTilingError);
    }
    // Any order that the kernel does not know gives the Euclidean norm.
    const bool taxicab = std::trunc(order) == 1;
    const bool largest = order == INFINITY && plan.chip() == Chip::k950;
    // Before CANN 9.1, each of the A2's 40 or more cores has room for the sums of 256 tiles.
    const int64_t room = 256 * (inputs[0].dtype == ACL_FLOAT ? 22000 : 39600);
    int64_t total = 0, longest = 0;
    for (const Tensor& member : inputs) {
      total += member.size();
      longest = std::max(longest, member.size());
    }
    const bool overruns = plan.chip() != Chip::k950 && std::min(longest, total / 40) > room;
    plan.run([=] {
      if (overruns) device_fault("a core's partial sums overrun their buffer");
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Values terms =
            map(inputs[i], [=](double v) { return taxicab || largest ? std::abs(v) : v * v; });
        double norm = largest ? 0 : taxicab ? sum(terms) : std::sqrt(sum(terms));
        for (double term : terms) {
          if (largest && (term > norm || std::isnan(term))) norm = term;
        }
        outputs[i].write({norm});
      }
    });
  });
}
