// One launch of a kernel, as a plain record.
//
// It holds no address: a tensor names a buffer by its index in a table that is given each time the
// launch is enqueued. So a record can be built once, and run many times and from many threads.
#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "cann/c_call.h"
#include "cann/dtype.h"
#include "cann/loader.h"

namespace jax_aclnn {

// Device memory: aligned to 32 bytes, and followed by the padding that aclrtMalloc adds.
struct Buffer {
  void* data = nullptr;
  size_t bytes = 0;
};

// A view of a buffer. An output that is the same view as an input is computed in place.
struct Tensor {
  enum Access { kRead = 1, kWrite = 2 };

  size_t buffer;
  Access access;
  const Dtype* dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides = {};  // In elements, and never negative. None means row-major.
  int64_t offset = 0;                 // In elements.
};

// A number on the host, which the kernel takes as an aclScalar.
struct Scalar {
  Scalar(const Dtype& dtype, const void* value) : dtype(&dtype) {
    std::memcpy(bytes.data(), value, dtype.bytes);
  }

  const Dtype* dtype;
  alignas(8) std::array<unsigned char, 16> bytes{};
};

struct Argument {
  // An int64_t also stands for a narrower integer, a bool or an enum, which all fill one register.
  using Value = std::variant<std::nullptr_t, int64_t, uint64_t, float, double, std::string, Tensor,
                             std::vector<Tensor>, Scalar, std::vector<Scalar>, std::vector<int64_t>,
                             std::vector<bool>>;

  std::string name;  // The C parameter's, for errors and traces.
  Value value;
};

struct Launch {
  static constexpr size_t kMaxArguments = CCall::kMaxArguments - 2;

  std::string kernel;
  std::vector<Argument> arguments = {};  // Those of phase 1, in order, without the last two.
  bool deterministic = false;
  // The chips that the vendor lists the kernel for, such as "A2 A3". It only explains a failure.
  std::string chips = {};
  std::string source = {};    // The user's line, such as train.py:12, for the same purpose.
  bool synchronizes = false;  // Whether the kernel waits for the stream.
  bool is_reentrant = false;  // Whether it is known to keep its plan in no global variable.
  bool takes_images = false;  // Whether it refuses the format ND.
  // A generated kernel has these. Its arguments are tensors, int64s and floats, in any number.
  std::shared_ptr<const std::string> binary = nullptr;
  uint32_t blocks = 0;
  // Runtime::Prepare fills in the one or the other.
  Kernel functions = {};
  const void* stub = nullptr;
};

// Calls `visit` on the argument's tensor, or on each tensor of its list.
template <typename Visit>
void ForEachTensor(const Argument& argument, Visit visit) {
  if (const auto* tensor = std::get_if<Tensor>(&argument.value)) visit(*tensor);
  if (const auto* list = std::get_if<std::vector<Tensor>>(&argument.value)) {
    for (const Tensor& tensor : *list) visit(tensor);
  }
}

}  // namespace jax_aclnn
