// The activation, loss, foreach and RmsNorm kernels go wrong where CANN's source says they do.
// Each trap stands beside a neighbouring case that gives the right answer.
#include <cmath>

#include "emulator_support.h"

namespace {

using In = const aclTensor*;
using Out = aclTensor*;
using List = const aclTensorList*;
using Number = const aclScalar*;

// Declares a kernel, and a function that runs it and returns the first failing status.
#define KERNEL(name, ...)                                                                        \
  extern "C" aclnnStatus aclnn##name##GetWorkspaceSize(__VA_ARGS__, uint64_t*, aclOpExecutor**); \
  extern "C" aclnnStatus aclnn##name(void*, uint64_t, aclOpExecutor*, aclrtStream);              \
  template <class... Arguments>                                                                  \
  int name(Arguments... arguments) {                                                             \
    return Run(aclnn##name##GetWorkspaceSize, aclnn##name, arguments...);                        \
  }

template <class Phase1, class Phase2, class... Arguments>
int Run(Phase1 phase1, Phase2 phase2, Arguments... arguments) {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  if (const int status = phase1(arguments..., &size, &executor)) return status;
  aclrtStream stream = nullptr;
  OK(aclrtCreateStream(&stream));
  OK(phase2(size ? Allocate(size) : nullptr, size, executor, stream));
  const int status = aclrtSynchronizeStream(stream);
  CHECK(status == 0 || TakeViolation("device_fault"));
  return status;
}

KERNEL(Softshrink, In, Number, Out)
KERNEL(Softplus, In, Number, Number, Out)
KERNEL(LeakyRelu, In, Number, Out)
KERNEL(GeluV2, In, int64_t, Out)
KERNEL(GeluBackwardV2, In, In, const char*, Out)
KERNEL(Hardswish, In, Out)
KERNEL(HardswishBackwardV2, In, In, Out)
KERNEL(SiluBackward, In, In, Out)
KERNEL(LogSoftmax, In, int64_t, Out)
KERNEL(L1Loss, In, In, int64_t, Out)
KERNEL(L1LossBackward, In, In, In, int64_t, Out)
KERNEL(NLLLoss, In, In, In, int64_t, int64_t, Out, Out)
KERNEL(BinaryCrossEntropyWithLogits, In, In, In, In, int64_t, Out)
KERNEL(KlDiv, In, In, int64_t, bool, Out)
KERNEL(KlDivBackward, In, In, In, int64_t, bool, Out)
KERNEL(ForeachAbs, List, List)
KERNEL(ForeachNeg, List, List)
KERNEL(ForeachExpm1, List, List)
KERNEL(ForeachLog1p, List, List)
KERNEL(ForeachAddList, List, List, In, List)
KERNEL(ForeachSubList, List, List, In, List)
KERNEL(ForeachMulScalar, List, In, List)
KERNEL(ForeachDivScalar, List, In, List)
KERNEL(ForeachNorm, List, Number, List)
KERNEL(RmsNorm, In, In, double, In, In)
KERNEL(RmsNormGrad, In, In, In, In, In, In)

constexpr int kInvalid = 161002, kFault = 507015, kTiling = 561002;
constexpr float kLog2 = 0.69314718f;

// Device memory that converts to a new tensor, or to a new list of one, each time it is passed.
struct Array {
  template <class T>
  Array(aclDataType dtype, const std::vector<T>& values)
      : dtype(dtype),
        shape{static_cast<int64_t>(values.size())},
        memory(Allocate(values.size() * sizeof(T))) {
    OK(jax_aclnn_emulator_write(memory, values.data(), values.size() * sizeof(T)));
  }
  Array Shaped(std::vector<int64_t> lengths) const {
    Array view = *this;
    view.shape = std::move(lengths);
    return view;
  }
  operator aclTensor*() const {
    return aclCreateTensor(shape.data(), shape.size(), dtype, nullptr, 0, ACL_FORMAT_ND,
                           shape.data(), shape.size(), memory);
  }
  operator aclTensorList*() const {
    aclTensor* tensor = *this;
    return aclCreateTensorList(&tensor, 1);
  }
  float operator[](size_t index) const { return Peek(Offset(memory, index * sizeof(float))); }
  uint16_t Bits() const {
    uint16_t bits = 0;
    OK(jax_aclnn_emulator_read(&bits, memory, sizeof bits));
    return bits;
  }

  aclDataType dtype;
  std::vector<int64_t> shape;
  void* memory;
};

Array Floats(std::vector<float> values) { return {ACL_FLOAT, values}; }
Array Zeros(size_t count) { return Floats(std::vector<float>(count)); }
Array Half(uint16_t bits) { return {ACL_FLOAT16, std::vector{bits}}; }
Array Bfloat(uint16_t bits) { return {ACL_BF16, std::vector{bits}}; }
Array Labels(std::vector<int64_t> values) { return {ACL_INT64, values}; }
aclScalar* Scalar(float value) { return aclCreateScalar(&value, ACL_FLOAT); }
bool Near(float value, float expected) { return std::abs(value / expected - 1) < 1e-5; }
void Use950() { jax_aclnn_emulator_set_soc("Ascend950PR_9599"); }

void ActivationsAtTheirEdges() {
  const Array y = Zeros(1), one = Floats({1}), half = Half(0);
  CHECK(Softshrink(one, Scalar(-1), y) == kInvalid);
  CHECK(!Softshrink(Floats({NAN}), Scalar(1), y) && y[0] == 0);
  CHECK(!Softshrink(Half(0x34CD), Scalar(0.3f), half) && half.Bits() == 0);  // 0.30005
  CHECK(!Softplus(Floats({100}), Scalar(1), Scalar(80), y) && y[0] == 100);
  CHECK(!Softplus(Floats({100}), Scalar(1), Scalar(200), y) && std::isinf(y[0]));
  CHECK(!LeakyRelu(Half(0xE400), Scalar(1e-8f), half) && half.Bits() == 0x8000);  // -1024 to -0
  CHECK(!GeluV2(one, 1, y) && Near(y[0], 0.841192f));
  CHECK(!GeluV2(one, 2, y) && Near(y[0], 0.8413447f));
  CHECK(!GeluV2(Floats({-6}), 0, y) && y[0] < 0);
  CHECK(GeluBackwardV2(one, one, "erf", y) == kInvalid);
  for (const char* form : {"none", "tanh"}) {
    CHECK(!GeluBackwardV2(one, Floats({INFINITY}), form, y) && y[0] == 1);
    CHECK(!GeluBackwardV2(one, Floats({-INFINITY}), form, y) && std::abs(y[0]) == 0);
  }
  CHECK(!Hardswish(Floats({1e38f}), y) && y[0] == 1e38f);
  CHECK(!HardswishBackwardV2(one, Floats({3}), y) && y[0] == 1);
  CHECK(!HardswishBackwardV2(one, Floats({-3}), y) && y[0] == 0);
  CHECK(!HardswishBackwardV2(Floats({INFINITY}), Floats({-4}), y) && std::isnan(y[0]));
  CHECK(SiluBackward(one, Zeros(2), Zeros(2)) == kInvalid);
  const Array halves = {ACL_FLOAT16, std::vector<uint16_t>(2)};
  CHECK(!LogSoftmax(Floats({4096, 4097}), 0, halves) && halves.Bits() == 0xB98C);  // -log 2
  Use950();
  CHECK(!Softshrink(Floats({NAN}), Scalar(1), y) && y[0] == 0);
  CHECK(!Softshrink(Half(0x34CD), Scalar(0.3f), half) && half.Bits() != 0);
  CHECK(!Softplus(one, Scalar(1e-8f), Scalar(20), y) && std::isinf(y[0]));
  CHECK(!LeakyRelu(Half(0xE400), Scalar(1e-8f), half) && half.Bits() > 0x8000);
  CHECK(!GeluV2(Floats({-6}), 0, y) && y[0] == 0);
  CHECK(!GeluBackwardV2(one, Floats({INFINITY}), "none", y) && std::isnan(y[0]));
  CHECK(!Hardswish(Floats({1e38f}), y) && std::isinf(y[0]));
  OK(SiluBackward(one, Zeros(2), Zeros(2)));
}

void L1AndNll() {
  const Array y = Zeros(1), total = Zeros(1), one = Floats({1}), x = Floats({-1, -2});
  CHECK(L1Loss(x, one, 1, y) == kInvalid);
  CHECK(!L1Loss(x, one, 1, y.Shaped({})) && y[0] == 2.5);
  CHECK(!L1LossBackward(one, Floats({NAN}), one, 0, y) && y[0] == -1);
  const auto nll = [&](int64_t label, int64_t reduction) {
    return NLLLoss(x.Shaped({1, 2}), Labels({label}), Floats({1, 3}), reduction, -100, y, total);
  };
  CHECK(!nll(1, 1) && y[0] == 2 && total[0] == 3);
  CHECK(!nll(1, 0) && y[0] == 6 && std::isnan(total[0]));
  CHECK(nll(2, 0) == kFault);
  Use950();
  CHECK(!L1LossBackward(one, Floats({NAN}), one, 0, y) && y[0] == 0);
}

void BinaryCrossEntropyAndDivergence() {
  const Array y = Zeros(1), zero = Zeros(1), one = Floats({1}), pair = Zeros(2);
  const auto loss = [&](float logit, const Array& label) {
    return BinaryCrossEntropyWithLogits(Floats({logit}), label, nullptr, nullptr, 0, y);
  };
  CHECK(!loss(0, one) && Near(y[0], kLog2));
  CHECK(!loss(INFINITY, one) && std::isnan(y[0]));
  CHECK(!loss(-INFINITY, zero) && std::isnan(y[0]));
  CHECK(!loss(18, one) && y[0] == 0);
  CHECK(!loss(-15, zero) && y[0] == 0);
  CHECK(loss(0, Half(0)) == kInvalid);
  CHECK(!KlDiv(one, zero, 0, false, y) && y[0] == 0);
  CHECK(!KlDiv(Floats({-INFINITY}), zero, 0, false, y) && std::isnan(y[0]));
  CHECK(!KlDiv(zero, Floats({-INFINITY}), 0, true, y) && std::isnan(y[0]));
  CHECK(!KlDiv(Floats({-1, -3}).Shaped({1, 2}), one, 3, false, y) && y[0] == 4);
  CHECK(KlDiv(one, one, 4, false, y) == kInvalid);
  CHECK(!KlDivBackward(one, Zeros(2), one, 3, false, pair) && pair[0] == -0.5);
  CHECK(!KlDivBackward(one, Zeros(2), one, 4, false, pair) && pair[0] == -1);
}

void ForeachUnary() {
  const Array y = Zeros(1), tiny = Floats({1e-8f}), half = Half(0);
  CHECK(!ForeachExpm1(tiny, y) && y[0] == 0);
  CHECK(!ForeachLog1p(tiny, y) && y[0] == 0);
  CHECK(!ForeachLog1p(Half(0x0800), half) && half.Bits() == 0);  // 2^-13
  CHECK(!ForeachNeg(Floats({0}), y) && !std::signbit(y[0]));
  CHECK(!ForeachAbs(Floats({-0.0f}), y) && !std::signbit(y[0]));
  Use950();
  CHECK(!ForeachExpm1(tiny, y) && Near(y[0], 1e-8f));
  CHECK(!ForeachLog1p(Half(0x0800), half) && half.Bits() == 0x0800);
  CHECK(!ForeachAbs(Floats({-0.0f}), y) && std::signbit(y[0]));
}

aclTensorList* Repeated(size_t count, const Array& last) {
  std::vector<aclTensor*> members;
  while (members.size() + 1 < count) members.push_back(Zeros(1));
  members.push_back(last);
  return aclCreateTensorList(members.data(), count);
}

void ForeachArithmetic() {
  const Array y = Zeros(1), one = Floats({1}), tiny = Floats({1e-39f}), out = Bfloat(0);
  const Array bfloat_one = Bfloat(0x3F80), half_one = Half(0x3C00);
  CHECK(ForeachMulScalar(half_one, one, Half(0)) == kInvalid);
  CHECK(ForeachMulScalar(bfloat_one, bfloat_one, out) == kInvalid);
  CHECK(ForeachMulScalar(one, Zeros(2), y) == kTiling);
  CHECK(ForeachAddList(one, Zeros(2), one, y) == kTiling);
  CHECK(!ForeachSubList(bfloat_one, bfloat_one, one, out) && out.Bits() == 0);
  CHECK(!ForeachDivScalar(tiny, tiny, y) && y[0] == 1);
  CHECK(!ForeachMulScalar(Repeated(51, one), one, Repeated(51, y)) && std::isnan(y[0]));
  CHECK(!ForeachNorm(Repeated(51, one), Scalar(2), Repeated(51, y)) && y[0] == 1);
  const auto norm = [&](float order) {
    OK(ForeachNorm(Floats({3, -4}), Scalar(order), y));
    return y[0];
  };
  CHECK(norm(1) == 7 && norm(1.5) == 7 && norm(2) == 5 && norm(3) == 5 && norm(INFINITY) == 5);
  CHECK(!ForeachNorm(Floats({1e20f}), Scalar(2), y) && std::isinf(y[0]));
  Use950();
  CHECK(norm(INFINITY) == 4 && norm(-INFINITY) == 5);
  OK(ForeachMulScalar(half_one, one, Half(0)));
  CHECK(!ForeachSubList(bfloat_one, bfloat_one, one, out) && out.Bits() == 0x3F80);
  CHECK(!ForeachAddList(bfloat_one, bfloat_one, Floats({-1}), out) && out.Bits() == 0);
  CHECK(!ForeachDivScalar(tiny, tiny, y) && std::isinf(y[0]));
  CHECK(ForeachMulScalar(Repeated(51, one), one, Repeated(51, y)) == kTiling);
}

void ForeachNormOverrunsOnHugeMembers() {
  OK(jax_aclnn_emulator_set_release("9.0.0"));
  const Array one = Floats({1});
  const int64_t size = 300'000'000, stride = 0, stored = 1;
  aclTensor* huge =
      aclCreateTensor(&size, 1, ACL_FLOAT, &stride, 0, ACL_FORMAT_ND, &stored, 1, one.memory);
  CHECK(ForeachNorm(aclCreateTensorList(&huge, 1), Scalar(2), Zeros(1)) == kFault);
}

void RmsNormKeepsItsStatisticsInFloat32() {
  const Array x = Floats({2, -4}).Shaped({2, 1}), y = Zeros(2).Shaped({2, 1}), gain = Floats({3});
  const Array rstd = Zeros(2).Shaped({2, 1}), half = Half(0x3C00), one = Floats({1});
  CHECK(!RmsNorm(x, gain, 0.0, y, rstd) && y[1] == -3 && rstd[1] == 0.25);
  CHECK(RmsNorm(x, gain, 0.0, y, Zeros(1)) == kFault);
  CHECK(RmsNorm(x, gain, -1.0, y, rstd) == kTiling);
  CHECK(RmsNorm(x, Zeros(2), 0.0, y, rstd) == kTiling);
  CHECK(RmsNorm(half, half, 0.0, Half(0), Half(0)) == kInvalid);
  CHECK(RmsNormGrad(half, half, one, half, Half(0), Half(0)) == kInvalid);
  CHECK(!RmsNormGrad(half, half, one, half, Half(0), gain) && gain[0] == 1);
}

}  // namespace

int main() {
  return RunTests({ActivationsAtTheirEdges, L1AndNll, BinaryCrossEntropyAndDivergence, ForeachUnary,
                   ForeachArithmetic, ForeachNormOverrunsOnHugeMembers,
                   RmsNormKeepsItsStatisticsInFloat32});
}
