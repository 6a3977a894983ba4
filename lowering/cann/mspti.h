// The part of MSPTI, CANN's interface for profilers, that we call. Its enums travel as int.
#pragma once

#include "cann/loader.h"

namespace jax_aclnn::mspti {

enum Kind : int { kKernel = 2, kExternalCorrelation = 8, kCommunication = 9 };
constexpr int kSuccess = 0, kAnotherSubscriber = 2;
constexpr int kFirstCustomId = 2;

// Times are nanoseconds of the host's real-time clock.
struct __attribute__((packed, aligned(8))) KernelRecord {
  Kind kind;
  uint64_t start, end;
  uint32_t device, stream;
  uint64_t correlation;
  const char *type, *name;
};
struct __attribute__((packed, aligned(8))) CommunicationRecord {
  Kind kind;
  int data_type;
  uint64_t count;
  uint32_t device, stream;
  uint64_t start, end;
  const char *algorithm, *name, *communicator;
  uint64_t correlation;
};
struct __attribute__((packed, aligned(8))) CorrelationRecord {
  Kind kind;
  int external_kind;
  uint64_t external, correlation;
};

using RequestBuffer = void(uint8_t** buffer, size_t* size, size_t* most_records);
using CompleteBuffer = void(uint8_t* buffer, size_t size, size_t valid_size);

// X(name, function type)
#define JAX_ACLNN_MSPTI_FUNCTIONS(X)                                      \
  X(msptiSubscribe, int(void**, void*, void*))                            \
  X(msptiUnsubscribe, int(void*))                                         \
  X(msptiActivityRegisterCallbacks, int(RequestBuffer*, CompleteBuffer*)) \
  X(msptiActivityEnable, int(int))                                        \
  X(msptiActivityDisable, int(int))                                       \
  X(msptiActivityFlushAll, int(uint32_t))                                 \
  X(msptiActivityGetNextRecord, int(uint8_t*, size_t, Kind**))            \
  X(msptiActivityPushExternalCorrelationId, int(int, uint64_t))           \
  X(msptiActivityPopExternalCorrelationId, int(int, uint64_t*))

struct Api {
  // That of the CANN which `loader` opened. Throws if there is none.
  explicit Api(const Loader& loader);

  const Path path;
#define JAX_ACLNN_FIELD(name, type) acl::Pointer<type> name = nullptr;
  JAX_ACLNN_MSPTI_FUNCTIONS(JAX_ACLNN_FIELD)
#undef JAX_ACLNN_FIELD
};

void Check(const char* function, int status);

#define JAX_ACLNN_CALL_MSPTI(api, function, ...) \
  ::jax_aclnn::mspti::Check(#function, (api).function(__VA_ARGS__))

}  // namespace jax_aclnn::mspti
