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
  return out << "dtype" << scalar.dtype << ':' << scalar.as<double>();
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
ACLNN_KERNEL(aclnnCopyForTest, In self, uint64_t workspace, Out out) {
  Receive(self, out);
  require(self.size() == out.size(), "the sizes differ");
  add_workspace(workspace);
  run([=] {
    const Values values = self.read();
    if (std::count(values.begin(), values.end(), -1)) device_fault("asked to fault");
    out.write(values);
  });
}

ACLNN_KERNEL(aclnnDescribeForTest, Optional<In> self, Optional<InScalar> value, Out out) {
  value ? Receive<Tensor, Scalar>(self, value) : Receive<Tensor>(self);
  run([=] { out.write({1}); });
}

ACLNN_KERNEL(aclnnEveryTypeForTest, Optional<In> tensor, Optional<InList> tensors,
             Optional<InScalar> scalar, Optional<InScalars> scalars, Optional<InInts> ints,
             Optional<InBools> bools, int8_t i8, int32_t i32, int64_t i64, uint64_t u64, bool flag,
             aclDataType dtype, float f32, double f64, const char* text, Out out) {
  if (tensor) {
    Receive(tensor, tensors, scalar, scalars, ints, bools, int{i8}, i32, i64, u64, flag, dtype, f32,
            f64, '<' + std::string(text) + '>');
  } else {
    Receive(!tensors, !scalar, !scalars, !ints, !bools, !text);
  }
  add_workspace(1);
  run([=] { out.write({1}); });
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
  return detail::phase1(__func__, workspaceSize, executor,
                        [&] { run([y = Out(out, "out")] { y.write({1}); }); });
}

ACLNN_EXPORT aclnnWideForTest(void* workspace, uint64_t size, aclOpExecutor* executor,
                              aclrtStream stream) {
  return detail::phase2(__func__, workspace, size, executor, stream);
}

// CANN is written in C++, and could let an exception out.
ACLNN_EXPORT aclnnThrowForTestGetWorkspaceSize(bool standard, aclTensor*, uint64_t*,
                                               aclOpExecutor**) {
  if (standard) throw std::runtime_error("thrown by the kernel");
  throw 1;
}

ACLNN_EXPORT aclnnThrowForTest(void*, uint64_t, aclOpExecutor*, aclrtStream) { return kInnerError; }

// Its phase 2 waits for the stream, as aclnnNonzero's does.
ACLNN_KERNEL(aclnnWaitForTest, Out out) {
  Receive(out);
  mark_synchronizing();
}
