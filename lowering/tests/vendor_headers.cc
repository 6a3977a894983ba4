// Compiles only if the handler's and the emulator's prototypes and constants are ACL's.
#include <type_traits>

#include "acl/acl.h"
#include "acl/error_codes/rt_error_codes.h"
#include "cann/acl.h"
#include "cann/status.h"

// Made by vendor_headers.cmake.
#include "descriptor_types.inc"
namespace emulated {
#include "emulator_declarations.inc"
}

namespace {

// A type with each int-sized enum in it replaced by int.
template <typename T>
struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <>
struct Plain<void> {
  using Type = void;
};
template <typename T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <typename Result, typename... Parameters>
struct Plain<Result(Parameters...)> {
  static_assert(((!std::is_enum_v<Parameters> || sizeof(Parameters) == sizeof(int)) && ...));
  using Type = typename Plain<Result>::Type(typename Plain<Parameters>::Type...);
};

template <typename A, typename B>
constexpr bool kSame = std::is_same_v<typename Plain<A>::Type, typename Plain<B>::Type>;

static_assert(!kSame<int(int32_t), int(int64_t)> && !kSame<int(void*), int(const void*)>);
static_assert(sizeof(aclrtEventRecordedStatus) == sizeof(int));

#define HANDLER_FUNCTION(name, type) static_assert(kSame<type, decltype(::name)>, #name);
#define HANDLER_DESCRIPTOR(name, type) \
  static_assert(kSame<type, std::remove_pointer_t<_##name>>, #name);
#define HANDLER_STATUS(name, number, fix) static_assert(name == number, #name);
#define AS_EMULATED(name, type) static_assert(kSame<type, decltype(emulated::name)>, #name);
JAX_ACLNN_RUNTIME_FUNCTIONS(HANDLER_FUNCTION)
JAX_ACLNN_CAPTURE_FUNCTIONS(HANDLER_FUNCTION)
JAX_ACLNN_DESCRIPTOR_FUNCTIONS(HANDLER_DESCRIPTOR)
JAX_ACLNN_VERSION_FUNCTIONS(AS_EMULATED)
JAX_ACLNN_EXECUTOR_FUNCTIONS(AS_EMULATED)
JAX_ACLNN_RUNTIME_STATUSES(HANDLER_STATUS)

#define EQUAL(ours, theirs) static_assert(int{ours} == int{theirs}, #theirs);
namespace ours = jax_aclnn::acl;
EQUAL(ours::kFloat, ACL_FLOAT)
EQUAL(ours::kFloat16, ACL_FLOAT16)
EQUAL(ours::kInt8, ACL_INT8)
EQUAL(ours::kInt32, ACL_INT32)
EQUAL(ours::kUint8, ACL_UINT8)
EQUAL(ours::kInt16, ACL_INT16)
EQUAL(ours::kUint16, ACL_UINT16)
EQUAL(ours::kUint32, ACL_UINT32)
EQUAL(ours::kInt64, ACL_INT64)
EQUAL(ours::kUint64, ACL_UINT64)
EQUAL(ours::kDouble, ACL_DOUBLE)
EQUAL(ours::kBool, ACL_BOOL)
EQUAL(ours::kComplex64, ACL_COMPLEX64)
EQUAL(ours::kComplex128, ACL_COMPLEX128)
EQUAL(ours::kBfloat16, ACL_BF16)
EQUAL(ours::kFormatNd, ACL_FORMAT_ND)
EQUAL(ours::kFormatNcl, ACL_FORMAT_NCL)
EQUAL(ours::kFormatNchw, ACL_FORMAT_NCHW)
EQUAL(ours::kFormatNcdhw, ACL_FORMAT_NCDHW)
EQUAL(ours::kHostToDevice, ACL_MEMCPY_HOST_TO_DEVICE)
EQUAL(ours::kDeviceToHost, ACL_MEMCPY_DEVICE_TO_HOST)
EQUAL(ours::kDeviceToDevice, ACL_MEMCPY_DEVICE_TO_DEVICE)
EQUAL(ours::kHighBandwidthMemory, ACL_HBM_MEM)
EQUAL(ours::kMallocHugeFirst, ACL_MEM_MALLOC_HUGE_FIRST)
EQUAL(ours::kOptionDeterministic, ACL_OPT_DETERMINISTIC)
EQUAL(ours::kEventComplete, ACL_EVENT_RECORDED_STATUS_COMPLETE)
EQUAL(ours::kCaptureThreadLocal, ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL)
EQUAL(ours::kStreamFastLaunch, ACL_STREAM_FAST_LAUNCH)
EQUAL(ours::kStreamFastSync, ACL_STREAM_FAST_SYNC)
EQUAL(ours::kSuccess, ACL_SUCCESS)
EQUAL(ours::kRepeatedInit, ACL_ERROR_REPEAT_INITIALIZE)
EQUAL(ours::kBadParameter, ACL_ERROR_RT_PARAM_INVALID)
EQUAL(ours::kNoContext, ACL_ERROR_RT_CONTEXT_NULL)
EQUAL(ours::kOptionNotSet, ACL_ERROR_RT_SYSPARAMOPT_NOT_SET)
EQUAL(ours::kOutOfMemory, ACL_ERROR_RT_MEMORY_ALLOCATION)

#define EMULATOR_FUNCTION(name) HANDLER_FUNCTION(name, decltype(emulated::name))
#define EMULATOR_DESCRIPTOR(name) HANDLER_DESCRIPTOR(name, decltype(emulated::name))
#define EMULATOR_CONSTANT(name) EQUAL(emulated::EMULATED_##name, name)
#include "emulator_checks.inc"

namespace status = emulated::emulator;
EQUAL(status::kBadParameter, ACL_ERROR_INVALID_PARAM)
EQUAL(status::kNotInitialised, ACL_ERROR_UNINITIALIZE)
EQUAL(status::kRepeatedInit, ACL_ERROR_REPEAT_INITIALIZE)
EQUAL(status::kBadRuntimeParameter, ACL_ERROR_RT_PARAM_INVALID)
EQUAL(status::kBadDevice, ACL_ERROR_RT_INVALID_DEVICEID)
EQUAL(status::kNoContext, ACL_ERROR_RT_CONTEXT_NULL)
EQUAL(status::kStreamOfOtherContext, ACL_ERROR_RT_STREAM_CONTEXT)
EQUAL(status::kUnsupported, ACL_ERROR_RT_FEATURE_NOT_SUPPORT)
EQUAL(status::kOutOfMemory, ACL_ERROR_RT_MEMORY_ALLOCATION)
EQUAL(status::kDeviceFault, ACL_ERROR_RT_AICORE_EXCEPTION)

}  // namespace
