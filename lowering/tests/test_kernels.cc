// Kernels that report or provoke what the real ones cannot.
#include "tests/test_kernels.h"

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <stdexcept>

#include "emulator/kernel.h"

using namespace emulator;

namespace {

thread_local std::string received;

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor) return out << "null";
  out << "dtype" << tensor.dtype;
  for (const int64_t size : tensor.shape) out << 'x' << size;
  return out << (tensor.strides.empty() ? "" : "strided");
}

std::ostream& operator<<(std::ostream& out, const Scalar& scalar) {
  return out << "dtype" << scalar.dtype << ':' << scalar.value;
}

template <typename T>
std::ostream& operator<<(std::ostream& out, const std::vector<T>& values) {
  out << '(';
  for (size_t i = 0; i < values.size(); ++i) out << (i ? "," : "") << values[i];
  return out << ')';
}

template <typename... Values>
void Receive(const Values&... values) {
  std::ostringstream text;
  text << std::setprecision(17);
  ((text << values << ' '), ...);
  received = text.str();
  received.pop_back();
}

}  // namespace

const char* ReceivedByTestKernel() { return received.c_str(); }

// Faults on the device if an element is -1.
ACLNN_KERNEL(aclnnCopyForTest, const aclTensor* self, uint64_t workspace, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), y = plan.output(out, "out");
    Receive(x, y);
    require(x.size() == y.size(), "the sizes differ");
    plan.workspace(workspace);
    plan.run([=] {
      const Values values = x.read();
      if (std::count(values.begin(), values.end(), -1)) device_fault("asked to fault");
      y.write(values);
    });
  });
}

ACLNN_KERNEL(aclnnDescribeForTest, const aclTensor* self, const aclScalar* value, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.optional_input(self, "self"), y = plan.output(out, "out");
    value ? Receive(x, plan.scalar(value, "value")) : Receive(x);
    plan.run([=] { y.write({1}); });
  });
}

ACLNN_KERNEL(aclnnEveryTypeForTest, const aclTensor* tensor, const aclTensorList* tensors,
             const aclScalar* scalar, const aclScalarList* scalars, const aclIntArray* ints,
             const aclBoolArray* bools, int8_t i8, int32_t i32, int64_t i64, uint64_t u64,
             bool flag, aclDataType dtype, float f32, double f64, const char* text,
             aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor y = plan.output(out, "out");
    if (tensor) {
      Receive(plan.input(tensor, "tensor"), plan.inputs(tensors, "tensors"),
              plan.scalar(scalar, "scalar"), plan.scalars(scalars, "scalars"),
              plan.ints(ints, "ints"), plan.bools(bools, "bools"), int{i8}, i32, i64, u64, flag,
              dtype, f32, f64, '<' + std::string(text) + '>');
    } else {
      Receive(!tensors, !scalar, !scalars, !ints, !bools, !text);
    }
    plan.workspace(1);
    plan.run([=] { y.write({1}); });
  });
}

#define MIXED(n) int8_t a##n, float b##n, int32_t c##n, double d##n, bool e##n, int64_t f##n
#define VALUES(n) int{a##n}, b##n, c##n, d##n, e##n, f##n

// As many parameters as the handler can pass: 62, of which 20 are floating.
ACLNN_EXPORT aclnnWideForTestGetWorkspaceSize(MIXED(0), MIXED(1), MIXED(2), MIXED(3), MIXED(4),
                                              MIXED(5), MIXED(6), MIXED(7), MIXED(8), MIXED(9),
                                              const char* text, aclTensor* out,
                                              uint64_t* workspaceSize, aclOpExecutor** executor) {
  Receive(VALUES(0), VALUES(1), VALUES(2), VALUES(3), VALUES(4), VALUES(5), VALUES(6), VALUES(7),
          VALUES(8), VALUES(9), text);
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor y = plan.output(out, "out");
    plan.run([=] { y.write({1}); });
  });
}

ACLNN_EXPORT aclnnWideForTest(void* workspace, uint64_t size, aclOpExecutor* executor,
                              aclrtStream stream) {
  return detail::phase2(__func__, workspace, size, executor, stream);
}

// CANN is written in C++, and could let an exception out.
ACLNN_KERNEL(aclnnThrowForTest, bool standard, aclTensor*) {
  *workspaceSize = 0;
  *executor = nullptr;
  if (standard) throw std::runtime_error("thrown by the kernel");
  throw 1;
}
