// One custom call: its buffers, and a kernel's parameters bound to them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "handler/dtype.h"

namespace jax_aclnn {

constexpr int64_t kFormatVersion = 1;

struct Attributes {
  std::string_view library;
  std::string_view kernel;
  std::string_view arguments;
  int64_t checksum = 0;
  std::string_view chips;
  int64_t device = -1;
  bool deterministic = false;
};

// An operand or a result.
struct Buffer {
  const Dtype* dtype = nullptr;
  const int64_t* dims = nullptr;
  size_t rank = 0;
  void* data = nullptr;  // XLA's memory.
  bool is_result = false;

  size_t tensor_count = 0;  // How many tensors view it.
  size_t viewed_bytes = 0;  // Every view starts at the first byte; this is the longest.
  void* device_data = nullptr;
};

struct Tensor {
  const Buffer* buffer;
  std::vector<int64_t> shape;
};

struct Scalar {
  const Dtype* dtype;
  const Buffer* buffer;  // The value is its first element; if null, it is `literal`.
  std::array<unsigned char, 8> literal;
};

struct Parameter {
  // A null pointer, an integer of any width or a bool is the uint64_t that goes in a register.
  using Value = std::variant<uint64_t, float, double, std::string, Tensor, std::vector<Tensor>,
                             Scalar, std::vector<Scalar>, std::vector<int64_t>, std::vector<bool>>;

  std::string_view name;
  std::string_view text;  // The value as it was written.
  Value value;
};

struct Call {
  Attributes attributes;
  std::vector<Buffer> operands;
  std::vector<Buffer> results;
  std::vector<Parameter> parameters;  // Empty until bound.
  std::string soc;                    // Empty until the library has been asked.
};

// Checks the attributes and fills in the parameters. False when there is nothing to compute.
bool Bind(Call& call);

// What a launch did, for traces.
struct Outcome {
  int32_t device = 0;
  uint64_t workspace_bytes = 0;
};

}  // namespace jax_aclnn
