// The part of HCCL's C interface that we call, and its loader. Its enums travel as int.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "cann/acl.h"
#include "cann/loader.h"

namespace jax_aclnn {
namespace hccl {

using Communicator = void*;

// These are not acl::DataType's numbers.
enum DataType : int {
  kInt8 = 0,
  kInt16 = 1,
  kInt32 = 2,
  kFloat16 = 3,
  kFloat = 4,
  kInt64 = 5,
  kUint64 = 6,
  kUint8 = 7,
  kUint16 = 8,
  kUint32 = 9,
  kDouble = 10,
  kBfloat16 = 11,
};
enum Reduction : int { kSum = 0, kProduct = 1, kMaximum = 2, kMinimum = 3 };
enum Direction : int { kSend = 0, kReceive = 1 };

constexpr int kDeterministic = 0;
constexpr uint64_t kStopOnFailure = 1;

constexpr int kSuccess = 0;
constexpr int kTimeout = 9;
constexpr int kTryAgain = 20;
constexpr int kOutOfMemory = 24;

struct RootInfo {
  char bytes[4108];
};

struct Transfer {
  int direction;
  void* buffer;
  uint64_t count;
  int type;
  uint32_t peer;
};

// HCCL has neither bool nor complex numbers.
std::optional<DataType> TypeOf(acl::DataType type);

// What a communicator takes of each of its devices, at its first collective.
size_t BufferBytes();

// X(name, function type)
#define JAX_ACLNN_HCCL_FUNCTIONS(X)                                                            \
  X(HcclGetRootInfo, int(::jax_aclnn::hccl::RootInfo*))                                        \
  X(HcclCommInitRootInfo, int(uint32_t, const ::jax_aclnn::hccl::RootInfo*, uint32_t, void**)) \
  X(HcclSetConfig, int(int, int))                                                              \
  X(HcclCommDestroy, int(void*))                                                               \
  X(HcclAllReduce, int(void*, void*, uint64_t, int, int, void*, void*))                        \
  X(HcclReduceScatter, int(void*, void*, uint64_t, int, int, void*, void*))                    \
  X(HcclAllGather, int(void*, void*, uint64_t, int, void*, void*))                             \
  X(HcclAlltoAll, int(const void*, uint64_t, int, const void*, uint64_t, int, void*, void*))   \
  X(HcclAlltoAllV, int(const void*, const void*, const void*, int, const void*, const void*,   \
                       const void*, int, void*, void*))                                        \
  X(HcclBatchSendRecv, int(::jax_aclnn::hccl::Transfer*, uint32_t, void*, void*))

// The runtime's, but needed only to free a stream from a collective, or keep it from one.
#define JAX_ACLNN_ABORT_FUNCTIONS(X) \
  X(aclrtStreamAbort, int(void*))    \
  X(aclrtSetStreamFailureMode, int(void*, uint64_t))

struct Api {
#define JAX_ACLNN_FIELD(name, type) acl::Pointer<type> name = nullptr;
  JAX_ACLNN_HCCL_FUNCTIONS(JAX_ACLNN_FIELD)
  JAX_ACLNN_ABORT_FUNCTIONS(JAX_ACLNN_FIELD)
#undef JAX_ACLNN_FIELD
};

}  // namespace hccl

// The HCCL of the CANN that `loader` opened. Nothing is opened until api() is called.
class Hccl {
 public:
  explicit Hccl(const Loader& loader) : loader_(loader) {}

  // Throws if HCCL cannot be loaded. That is not remembered, and leaves nothing open.
  const hccl::Api& api();
  bool is_loaded() const { return is_loaded_; }
  // Throws unless `status` is success, with the name of the status and CANN's message.
  void Check(const char* function, int status) const;

 private:
  void Load();

  const Loader& loader_;
  std::mutex mutex_;
  std::atomic<bool> is_loaded_ = false;
  hccl::Api api_;
};

#define JAX_ACLNN_CALL_HCCL(hccl, function, ...) \
  (hccl).Check(#function, (hccl).api().function(__VA_ARGS__))

}  // namespace jax_aclnn
