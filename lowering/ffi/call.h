// One custom call: its attributes, XLA's arrays, and the launch that they describe.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/launch.h"

namespace jax_aclnn {

constexpr int64_t kFormatVersion = 1;

// See docs/stored-format.md.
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
struct Array {
  const Dtype* dtype = nullptr;
  const int64_t* dims = nullptr;
  size_t rank = 0;
  void* data = nullptr;

  size_t tensor_count = 0;  // How many tensors view it.
  size_t viewed_bytes = 0;  // Every view starts at the first byte; this is the longest.
};

struct Call {
  Attributes attributes;
  // The launch's buffers are these, in this order: the operands, then the results.
  std::vector<Array> arrays;
  size_t operand_count = 0;
  bool arrays_on_host = true;
  Launch launch;
};

// A stored call has no attribute for this trait, so it comes with the registration of the target.
void NoteThatItTakesImages(std::string_view kernel);

// Checks the attributes and fills in the launch. False when there is nothing to compute.
bool DecodeLaunch(Call& call);

}  // namespace jax_aclnn
