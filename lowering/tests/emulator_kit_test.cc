// The kit that kernels are written with: exact integers, views, writing in place and promotion.
#include <numeric>

#include "emulator/kernel.h"
#include "emulator_support.h"

using namespace emulator;

ACLNN_KERNEL(aclnnKitMulAdd, In a, In b, InScalar c, Out out) {
  elementwise(out, [=](auto x, auto y) { return x * y + c.as<decltype(x)>(); }, a, b);
}
ACLNN_KERNEL(aclnnKitLess, In a, In b, Out out) { elementwise(out, std::less<>(), a, b); }
ACLNN_KERNEL(aclnnKitInplaceAdd, InOut self, In other) {
  elementwise(self, std::plus<>(), self, other);
}
ACLNN_KERNEL(aclnnKitCopy, In self, Out out) { copy(out, self); }

ACLNN_KERNEL(aclnnKitAddInFloat32, In a, In b, Out out) {
  elementwise_in(ACL_FLOAT, out, std::plus<>(), a, b);
}

// Puts the transpose of `b` to the right of `a`.
ACLNN_KERNEL(aclnnKitJoin, In a, In b, Out out) {
  copy(slice(out, 1, 0, a.shape[1]), a);
  copy(slice(out, 1, a.shape[1], b.shape[0]), transpose(b, {1, 0}));
}

ACLNN_KERNEL(aclnnKitSum, In self, Out out) {
  check_dtypes({self}, dtypes_by_chip({{kA2 | kA3, kSigned}, {kA2 | k950, kUnsigned}}));
  run([=] {
    with_exact_type(self.dtype, [&](auto zero) {
      out.write(fold(self.read<decltype(zero)>(), self.shape, out.shape, zero, std::plus<>()));
    });
  });
}

namespace {

template <class Phase1, class Phase2, class... Arguments>
int Run(Phase1 phase1, Phase2 phase2, Arguments... arguments) {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  if (const int status = phase1(arguments..., &size, &executor)) return status;
  OK(phase2(size ? Allocate(size) : nullptr, size, executor, nullptr));
  const int status = aclrtSynchronizeStream(nullptr);
  CHECK(status == 0 || TakeViolation("device_fault"));
  return status;
}
#define RUN(name, ...) Run(aclnnKit##name##GetWorkspaceSize, aclnnKit##name, __VA_ARGS__)

// Device memory, which converts to a tensor of all its elements.
template <class T>
struct Buffer {
  Buffer(aclDataType dtype, const std::vector<T>& values)
      : dtype(dtype), count(values.size()), memory(Allocate(count * sizeof(T))) {
    OK(jax_aclnn_emulator_write(memory, values.data(), count * sizeof(T)));
  }
  aclTensor* View(const Shape& shape, const Shape& strides = {}, int64_t offset = 0) const {
    return aclCreateTensor(shape.data(), shape.size(), dtype,
                           strides.empty() ? nullptr : strides.data(), offset, ACL_FORMAT_ND,
                           &count, 1, memory);
  }
  operator aclTensor*() const { return View({count}); }
  bool Holds(const std::vector<T>& expected) const {
    std::vector<T> values(count);
    OK(jax_aclnn_emulator_read(values.data(), memory, count * sizeof(T)));
    return values == expected;
  }

  aclDataType dtype;
  int64_t count;
  void* memory;
};
using I64 = Buffer<int64_t>;
using U64 = Buffer<uint64_t>;

constexpr int64_t kOdd = (int64_t{1} << 53) + 1;  // the first integer that a double lacks
constexpr int64_t kMost = INT64_MAX, kLeast = INT64_MIN;

aclScalar* Number(int64_t value) { return aclCreateScalar(&value, ACL_INT64); }

std::vector<int64_t> Counting(size_t count, int64_t first) {
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void IntegersAreExactAndWrap() {
  const I64 y(ACL_INT64, {0, 0, 0});
  OK(RUN(MulAdd, I64(ACL_INT64, {kOdd, kMost, 0}), I64(ACL_INT64, {3, 1, 0}), Number(kOdd), y));
  CHECK(y.Holds({4 * kOdd, kLeast + kOdd - 1, kOdd}));
  const U64 top(ACL_UINT64, {UINT64_MAX, UINT64_MAX - 1}), u(ACL_UINT64, {0, 0});
  OK(RUN(MulAdd, top, top, Number(-2), u));
  CHECK(u.Holds({UINT64_MAX, 2}));
  const Buffer<uint8_t> less(ACL_BOOL, {7, 7});
  OK(RUN(Less, U64(ACL_UINT64, {1, UINT64_MAX - 2}), top, less));
  CHECK(less.Holds({1, 1}));
  OK(RUN(Less, I64(ACL_INT64, {kOdd - 1, 1}), I64(ACL_INT64, {kOdd, -1}), less));
  CHECK(less.Holds({1, 0}));
}

void OperandsAndResultsPassThroughThePromotedDtype() {
  const Buffer<int8_t> hundred(ACL_INT8, {100});
  const I64 y(ACL_INT64, {0});
  CHECK(!RUN(MulAdd, hundred, hundred, Number(0), y) && y.Holds({16}));
  CHECK(!RUN(MulAdd, hundred, Buffer<uint8_t>(ACL_UINT8, {200}), Number(0), y) && y.Holds({20000}));
  const Buffer<uint16_t> three(ACL_FLOAT16, {0x4200});
  CHECK(!RUN(MulAdd, I64(ACL_INT64, {2049}), three, Number(0), y) && y.Holds({6144}));
  CHECK(RUN(MulAdd, Buffer<uint32_t>(ACL_UINT32, {1}), hundred, Number(0), y) == kParamInvalid);
  const Buffer<uint32_t> above_float32(ACL_UINT32, {(1 << 24) + 1});
  CHECK(!RUN(AddInFloat32, above_float32, I64(ACL_INT64, {1}), y) && y.Holds({1 << 24}));
  CHECK(promote(ACL_FLOAT16, ACL_BF16) == ACL_FLOAT && promote(ACL_BOOL, ACL_INT8) == ACL_INT8);
  CHECK(promote(ACL_DOUBLE, ACL_COMPLEX64) == ACL_COMPLEX128);
}

void CastsRoundOnceAndCopiesKeepEveryBit() {
  const Buffer<float> y(ACL_FLOAT, {0});
  // By way of a double this would become a tie, and round down.
  OK(RUN(Copy, I64(ACL_INT64, {(int64_t{1} << 60) + (int64_t{1} << 36) + 1}), y));
  CHECK(y.Holds({0x1p60f + 0x1p37f}));
  const Buffer<float> x(ACL_FLOAT, {-1.9f, NAN, 0x1p63f, 1e30f});
  const I64 whole(ACL_INT64, {0, 0, 0, 0});
  CHECK(!RUN(Copy, x, whole) && whole.Holds({-1, 0, kMost, kMost}));
  const U64 natural(ACL_UINT64, {0, 0, 0, 0});
  CHECK(!RUN(Copy, x, natural) && natural.Holds({UINT64_MAX, 0, uint64_t{1} << 63, UINT64_MAX}));
  const Buffer<uint16_t> nans(ACL_FLOAT16, {0x7C01, 0xFE55}), halves(ACL_FLOAT16, {0, 0});
  CHECK(!RUN(Copy, nans, halves) && halves.Holds({0x7C01, 0xFE55}));
}

// A transposed input and a broadcast one go into every other element of padded rows. The larger
// sizes cross the loop's blocks in the middle of a row.
void ViewsAreExactAndSpareTheirGaps() {
  for (const auto& [rows, columns] :
       {std::pair<int64_t, int64_t>{1, 1}, {2, 3}, {32, 64}, {683, 3}, {71, 131}}) {
    const int64_t pitch = 2 * columns + 5;
    std::vector<int64_t> expected(2 * rows * pitch + 3, -7);
    const I64 a(ACL_INT64, Counting(rows * columns + 1, kOdd)), b(ACL_INT64, Counting(2 * rows, 1));
    const I64 y(ACL_INT64, expected);
    OK(RUN(MulAdd, a.View({rows, columns}, {1, rows}, 1), b.View({2, rows, 1}), Number(1),
           y.View({2, rows, columns}, {rows * pitch, pitch, 2}, 3)));
    for (int64_t row = 0; row < 2 * rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        expected[3 + row * pitch + 2 * column] =
            (kOdd + 1 + row % rows + column * rows) * (row + 1) + 1;
      }
    }
    CHECK(y.Holds(expected));
  }
  const I64 x(ACL_INT64, Counting(4, kOdd)), y(ACL_INT64, Counting(6, 0));
  OK(RUN(Join, x.View({2, 1}, {3, 1}), x.View({2, 2}), y.View({2, 3})));
  CHECK(y.Holds({kOdd, kOdd, kOdd + 2, kOdd + 3, kOdd + 1, kOdd + 3}));
  CHECK(RUN(Join, x.View({2, 2}), x.View({2, 2}), y.View({2, 3})) == kParamInvalid);
  CHECK(RUN(Copy, x, y.View({4}, {0})) == kDeviceFault);
  CHECK(RUN(Copy, x, y) == kParamInvalid);
}

void KernelsWriteInPlace() {
  constexpr int64_t kSide = 100;
  const I64 x(ACL_INT64, Counting(kSide * kSide, kOdd));
  OK(RUN(InplaceAdd, x, I64(ACL_INT64, {2})));
  CHECK(x.Holds(Counting(kSide * kSide, kOdd + 2)));
  // A view of the output is read whole before anything is written.
  OK(RUN(InplaceAdd, x.View({kSide, kSide}), x.View({kSide, kSide}, {1, kSide})));
  std::vector<int64_t> symmetric;
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    symmetric.push_back(2 * (kOdd + 2) + i + i % kSide * kSide + i / kSide);
  }
  CHECK(x.Holds(symmetric));
  OK(RUN(InplaceAdd, x.View({8}), x.View({8}, {}, 16)));
  CHECK(RUN(InplaceAdd, x.View({8}), x.View({8}, {}, 7)) == kDeviceFault);
  CHECK(Contains(jax_aclnn_emulator_kernel_outputs(), R"("aclnnKitInplaceAdd":["self"])"));
}

void FoldsAreExactAndDtypesFollowTheChip() {
  const I64 x(ACL_INT64, Counting(8, kOdd)), y(ACL_INT64, {0, 0});
  OK(RUN(Sum, x.View({2, 2, 2}), y.View({2, 1})));
  CHECK(y.Holds({4 * kOdd + 10, 4 * kOdd + 18}));
  CHECK(!RUN(Sum, x.View({0, 2}), y) && y.Holds({0, 0}));
  const U64 u(ACL_UINT64, {1, 2});
  OK(RUN(Sum, u, y));
  jax_aclnn_emulator_set_soc("Ascend950PR_9599");
  OK(RUN(Sum, u, y));
  CHECK(RUN(Sum, x.View({2}), y) == kParamInvalid);
  CHECK(Contains(aclGetRecentErrMsg(), "it takes uint8, uint16, uint32, uint64"));
}

}  // namespace

int main() {
  return RunTests({IntegersAreExactAndWrap, OperandsAndResultsPassThroughThePromotedDtype,
                   CastsRoundOnceAndCopiesKeepEveryBit, ViewsAreExactAndSpareTheirGaps,
                   KernelsWriteInPlace, FoldsAreExactAndDtypesFollowTheChip});
}
