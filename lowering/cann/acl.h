// The part of CANN's C interface that we call. Its enums travel as int.
#pragma once

#include <cstddef>
#include <cstdint>

struct aclTensor;
struct aclScalar;
struct aclIntArray;
struct aclBoolArray;
struct aclTensorList;
struct aclScalarList;
struct aclOpExecutor;

namespace jax_aclnn::acl {

using Context = void*;
using Stream = void*;
using Event = void*;
using Graph = void*;

enum DataType : int {
  kFloat = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 6,
  kUint16 = 7,
  kUint32 = 8,
  kInt64 = 9,
  kUint64 = 10,
  kDouble = 11,
  kBool = 12,
  kComplex64 = 16,
  kComplex128 = 17,
  kBfloat16 = 27,
};

enum Format : int { kFormatNchw = 0, kFormatNd = 2, kFormatNcdhw = 30, kFormatNcl = 47 };

constexpr int kHostToDevice = 1;
constexpr int kDeviceToHost = 2;
constexpr int kDeviceToDevice = 3;
constexpr int kHighBandwidthMemory = 1;
constexpr int kMallocHugeFirst = 0;
constexpr int kOptionDeterministic = 0;
constexpr int kEventComplete = 1;
constexpr uint32_t kEventSync = 1;
constexpr int kCaptureThreadLocal = 1;
constexpr uint32_t kStreamFastLaunch = 1, kStreamFastSync = 2;

constexpr int kSuccess = 0;
constexpr int kRepeatedInit = 100002;
constexpr int kBadParameter = 107000;
constexpr int kNoContext = 107002;
constexpr int kOptionNotSet = 107021;
constexpr int kOutOfMemory = 207001;

constexpr size_t kTensorAlignment = 32;

constexpr int kVectorCoreCount = 201;
constexpr uint32_t kVectorCoreBinary = 0x41415246;
struct DeviceBinary {
  uint32_t magic, version;
  const void* data;
  uint64_t length;
};

// X(name, function type)
#define JAX_ACLNN_RUNTIME_FUNCTIONS(X)                                     \
  X(aclInit, int(const char*))                                             \
  X(aclGetRecentErrMsg, const char*())                                     \
  X(aclrtGetVersion, int(int32_t*, int32_t*, int32_t*))                    \
  X(aclrtGetSocName, const char*())                                        \
  X(aclrtGetDeviceCount, int(uint32_t*))                                   \
  X(aclrtSetDevice, int(int32_t))                                          \
  X(aclrtGetDevice, int(int32_t*))                                         \
  X(aclrtSetCurrentContext, int(void*))                                    \
  X(aclrtGetCurrentContext, int(void**))                                   \
  X(aclrtCreateStreamWithConfig, int(void**, uint32_t, uint32_t))          \
  X(aclrtDestroyStream, int(void*))                                        \
  X(aclrtSynchronizeStream, int(void*))                                    \
  X(aclrtMalloc, int(void**, size_t, int))                                 \
  X(aclrtFree, int(void*))                                                 \
  X(aclrtFreeWithDevSync, int(void*))                                      \
  X(aclrtMemcpy, int(void*, size_t, const void*, size_t, int))             \
  X(aclrtMemcpyAsync, int(void*, size_t, const void*, size_t, int, void*)) \
  X(aclrtMallocHost, int(void**, size_t))                                  \
  X(aclrtFreeHost, int(void*))                                             \
  X(aclrtDeviceCanAccessPeer, int(int32_t*, int32_t, int32_t))             \
  X(aclrtDeviceEnablePeerAccess, int(int32_t, uint32_t))                   \
  X(aclrtGetMemInfo, int(int, size_t*, size_t*))                           \
  X(aclrtCreateEvent, int(void**))                                         \
  X(aclrtCreateEventExWithFlag, int(void**, uint32_t))                     \
  X(aclrtStreamWaitEvent, int(void*, void*))                               \
  X(aclrtRecordEvent, int(void*, void*))                                   \
  X(aclrtQueryEventStatus, int(void*, int*))                               \
  X(aclrtDestroyEvent, int(void*))                                         \
  X(aclrtSetSysParamOpt, int(int, int64_t))                                \
  X(aclrtGetSysParamOpt, int(int, int64_t*))                               \
  X(aclrtCtxSetSysParamOpt, int(int, int64_t))                             \
  X(aclrtCtxGetSysParamOpt, int(int, int64_t*))

// Only replay needs these, so they are null in a CANN that lacks them.
#define JAX_ACLNN_CAPTURE_FUNCTIONS(X)       \
  X(aclmdlRICaptureBegin, int(void*, int))   \
  X(aclmdlRICaptureEnd, int(void*, void**))  \
  X(aclmdlRIExecuteAsync, int(void*, void*)) \
  X(aclmdlRIDestroy, int(void*))

// The same for generated kernels. The `rt` functions are in libruntime.so, which ACL links to.
#define JAX_ACLNN_GENERATED_KERNEL_FUNCTIONS(X)                                      \
  X(aclrtGetDeviceInfo, int(uint32_t, int, int64_t*))                                \
  X(rtDevBinaryRegister, int(const DeviceBinary*, void**))                           \
  X(rtFunctionRegister, int(void*, const void*, const char*, const void*, uint32_t)) \
  X(rtGetC2cCtrlAddr, int(uint64_t*, uint32_t*))                                     \
  X(rtKernelLaunch, int(const void*, uint32_t, void*, uint32_t, void*, void*))

// Null in a CANN before 8.5.
#define JAX_ACLNN_VERSION_FUNCTIONS(X) X(aclsysGetVersionNum, int(char*, int32_t*))

#define JAX_ACLNN_DESCRIPTOR_FUNCTIONS(X)                                                    \
  X(aclCreateTensor, aclTensor*(const int64_t*, uint64_t, int, const int64_t*, int64_t, int, \
                                const int64_t*, uint64_t, void*))                            \
  X(aclCreateScalar, aclScalar*(void*, int))                                                 \
  X(aclCreateIntArray, aclIntArray*(const int64_t*, uint64_t))                               \
  X(aclCreateBoolArray, aclBoolArray*(const bool*, uint64_t))                                \
  X(aclCreateTensorList, aclTensorList*(const aclTensor* const*, uint64_t))                  \
  X(aclCreateScalarList, aclScalarList*(const aclScalar* const*, uint64_t))                  \
  X(aclDestroyTensor, int(const aclTensor*))                                                 \
  X(aclDestroyScalar, int(const aclScalar*))                                                 \
  X(aclDestroyIntArray, int(const aclIntArray*))                                             \
  X(aclDestroyBoolArray, int(const aclBoolArray*))                                           \
  X(aclDestroyTensorList, int(const aclTensorList*))                                         \
  X(aclDestroyScalarList, int(const aclScalarList*))

#define JAX_ACLNN_EXECUTOR_FUNCTIONS(X) X(aclDestroyAclOpExecutor, int(aclOpExecutor*))

template <typename Function>
using Pointer = Function*;

struct Api {
#define JAX_ACLNN_FIELD(name, type) Pointer<type> name = nullptr;
  JAX_ACLNN_RUNTIME_FUNCTIONS(JAX_ACLNN_FIELD)
  JAX_ACLNN_CAPTURE_FUNCTIONS(JAX_ACLNN_FIELD)
  JAX_ACLNN_GENERATED_KERNEL_FUNCTIONS(JAX_ACLNN_FIELD)
  JAX_ACLNN_VERSION_FUNCTIONS(JAX_ACLNN_FIELD)
  JAX_ACLNN_DESCRIPTOR_FUNCTIONS(JAX_ACLNN_FIELD)
  JAX_ACLNN_EXECUTOR_FUNCTIONS(JAX_ACLNN_FIELD)
#undef JAX_ACLNN_FIELD

  bool has_capture() const {
    return aclmdlRICaptureBegin && aclmdlRICaptureEnd && aclmdlRIExecuteAsync && aclmdlRIDestroy;
  }
  bool has_generated_kernels() const {
    return aclrtGetDeviceInfo && rtDevBinaryRegister && rtFunctionRegister && rtGetC2cCtrlAddr &&
           rtKernelLaunch;
  }
};

using Phase2 = int(void* workspace, uint64_t workspace_bytes, aclOpExecutor*, Stream);

}  // namespace jax_aclnn::acl
