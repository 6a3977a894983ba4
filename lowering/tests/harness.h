// Stands in for XLA: builds real FFI call frames and hands them to the handlers.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <variant>
#include <vector>

#include "emulator/acl.h"
#include "emulator/control.h"
#include "ffi/exports.h"
#include "tests/check.h"

using Floats = std::vector<float>;
using Dims = std::vector<int64_t>;

struct Array {
  Array(XLA_FFI_DataType dtype, Dims dims, size_t byte_count)
      : dtype(dtype), dims(std::move(dims)), bytes(byte_count) {}
  // Zeros, unless there are values.
  static Array F32(Dims dims, const Floats& values = {});
  // From the device, if it is there, without waiting for any stream.
  Floats floats() const;

  XLA_FFI_DataType dtype;
  Dims dims;
  std::vector<unsigned char> bytes;
  void* device = nullptr;
};

struct CustomCall {
  CustomCall(std::string kernel, std::string arguments, std::vector<Array> operands,
             std::vector<Array> results);
  // Also brings the checksum up to date.
  void SetArguments(std::string arguments);
  std::string& Text(const char* name) { return std::get<std::string>(attributes.at(name)); }

  // Each returns the error's message, or "" on success.
  std::string RunFromHost() { return Run(JaxAclnnHostCall); }
  std::string RunOnStream() { return Run(JaxAclnnStreamCall); }
  std::string Run(XLA_FFI_Handler* handler);

  std::map<std::string, std::variant<int64_t, bool, std::string>> attributes;
  std::vector<Array> operands, results;
  int32_t ordinal = 0;
  aclrtStream stream = nullptr;
  XLA_FFI_Error_Code code = XLA_FFI_Error_Code_OK;
};

// Stands in for an NPU plugin, which initialises CANN and owns a stream and the buffers.
class Plugin {
 public:
  explicit Plugin(int32_t device = 0, bool own_context = false);
  ~Plugin();
  void Place(CustomCall& call);
  void Wait();

 private:
  int32_t device_;
  aclrtContext context_ = nullptr;
  aclrtStream stream_ = nullptr;
  bool own_context_;
  std::vector<void*> memory_;
};

// The summed squared error of 1, 2, 3, 4 against zeros, which is 30. It needs a workspace.
CustomCall SumOfSquares();
// Copies `values` through aclnnCopyForTest, which demands `workspace` bytes.
CustomCall Copy(const Floats& values, uint64_t workspace = 0);

inline int64_t Calls(const char* function) { return jax_aclnn_emulator_call_count(function); }
inline int64_t Live(const char* kind) { return jax_aclnn_emulator_live(kind); }
inline void Release() { jax_aclnn_release("emulator"); }
inline std::string Describe() { return jax_aclnn_describe("emulator", ""); }
aclrtContext CurrentContext();
bool IsUtf8(const std::string& text);

template <typename Body>
void InThreads(int count, Body body) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  for (std::thread& thread : threads) thread.join();
}
