// Calls someone else's XLA FFI handler, with our stream and our buffers.
#pragma once

#include <string>
#include <vector>

#include "executor/failure.h"
#include "runtime/device.h"

namespace jax_aclnn::executor {

// The kinds and dtypes are numbered as XLA's FFI numbers them.
struct ForeignAttribute {
  std::string name;
  int kind, dtype;
  size_t count;                           // Of an array's elements.
  std::string bytes;                      // Of a string, a scalar or an array.
  std::vector<ForeignAttribute> members;  // Of a dictionary, sorted by name.
};

struct ForeignBuffer {
  size_t slot;
  int dtype;
  std::vector<int64_t> dims;
};

struct ForeignCall {
  std::string target;
  void* handler;
  std::vector<ForeignAttribute> attributes;
  std::vector<ForeignBuffer> operands, results;
  std::string source;
};

// Only from within Device::Use. Throws what the handler reports. Its scratch memory comes from the
// workspace, and then from the pool. Returns the size of a workspace that would hold it all.
uint64_t CallForeignHandler(const ForeignCall& call, const std::vector<Buffer>& slots,
                            Buffer workspace, Device& device);

}  // namespace jax_aclnn::executor
