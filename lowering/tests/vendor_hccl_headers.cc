// Compiles only if our and the emulator's prototypes, records and constants are HCCL's.
#include <cstddef>
#include <type_traits>

#include "acl/error_codes/rt_error_codes.h"
#include "cann/hccl.h"
#include "third_party/hccl/inc/hccl/hccl.h"

// Made by vendor_hccl_headers.cmake.
namespace emulated {
#include "emulator_hccl_declarations.inc"
}

namespace {

namespace ours = jax_aclnn::hccl;

// A type with each int-sized enum in it replaced by int, and each record by HCCL's.
template <typename T>
struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
  static_assert(sizeof(Type) == sizeof(T));
};
template <>
struct Plain<void> {
  using Type = void;
};
template <typename T>
struct Plain<const T> {
  using Type = const typename Plain<T>::Type;
};
template <typename T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <typename Result, typename... Parameters>
struct Plain<Result(Parameters...)> {
  using Type = typename Plain<Result>::Type(typename Plain<Parameters>::Type...);
};
#define RECORD(Ours, Theirs)                                                           \
  template <>                                                                          \
  struct Plain<Ours> {                                                                 \
    static_assert(sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs)); \
    using Type = Theirs;                                                               \
  };
RECORD(ours::RootInfo, HcclRootInfo)
RECORD(ours::Transfer, HcclSendRecvItem)
RECORD(emulated::HcclRootInfo, HcclRootInfo)
RECORD(emulated::HcclSendRecvItem, HcclSendRecvItem)

// A union of one int32_t travels as that does.
template <>
struct Plain<HcclConfigValue> : Plain<int> {
  static_assert(sizeof(HcclConfigValue) == sizeof(int));
};
template <>
struct Plain<emulated::HcclConfigValue> : Plain<int> {};

template <typename A, typename B>
constexpr bool kSame = std::is_same_v<typename Plain<A>::Type, typename Plain<B>::Type>;

static_assert(!kSame<int(uint32_t), int(uint64_t)> && !kSame<int(void*), int(const void*)>);

#define FIELD_OF(Record, field, theirs)                                          \
  static_assert(offsetof(Record, field) == offsetof(HcclSendRecvItem, theirs) && \
                kSame<decltype(Record::field), decltype(HcclSendRecvItem::theirs)>);
#define FIELD(field, theirs) \
  FIELD_OF(ours::Transfer, field, theirs) FIELD_OF(emulated::HcclSendRecvItem, theirs, theirs)
FIELD(direction, sendRecvType)
FIELD(buffer, buf)
FIELD(count, count)
FIELD(type, dataType)
FIELD(peer, remoteRank)

#define FUNCTION(name, type) static_assert(kSame<type, decltype(::name)>, #name);
JAX_ACLNN_HCCL_FUNCTIONS(FUNCTION)
JAX_ACLNN_ABORT_FUNCTIONS(FUNCTION)

#define EQUAL(ours, theirs) static_assert(int{ours} == int{theirs}, #theirs);
EQUAL(ours::kInt8, HCCL_DATA_TYPE_INT8)
EQUAL(ours::kInt16, HCCL_DATA_TYPE_INT16)
EQUAL(ours::kInt32, HCCL_DATA_TYPE_INT32)
EQUAL(ours::kInt64, HCCL_DATA_TYPE_INT64)
EQUAL(ours::kUint8, HCCL_DATA_TYPE_UINT8)
EQUAL(ours::kUint16, HCCL_DATA_TYPE_UINT16)
EQUAL(ours::kUint32, HCCL_DATA_TYPE_UINT32)
EQUAL(ours::kUint64, HCCL_DATA_TYPE_UINT64)
EQUAL(ours::kFloat16, HCCL_DATA_TYPE_FP16)
EQUAL(ours::kBfloat16, HCCL_DATA_TYPE_BFP16)
EQUAL(ours::kFloat, HCCL_DATA_TYPE_FP32)
EQUAL(ours::kDouble, HCCL_DATA_TYPE_FP64)
EQUAL(ours::kSum, HCCL_REDUCE_SUM)
EQUAL(ours::kProduct, HCCL_REDUCE_PROD)
EQUAL(ours::kMaximum, HCCL_REDUCE_MAX)
EQUAL(ours::kMinimum, HCCL_REDUCE_MIN)
EQUAL(ours::kSend, HCCL_SEND)
EQUAL(ours::kReceive, HCCL_RECV)
EQUAL(ours::kDeterministic, HCCL_DETERMINISTIC)
EQUAL(ours::kStopOnFailure, ACL_STOP_ON_FAILURE)
EQUAL(ours::kSuccess, HCCL_SUCCESS)
EQUAL(ours::kTimeout, HCCL_E_TIMEOUT)
EQUAL(ours::kTryAgain, HCCL_E_AGAIN)
EQUAL(ours::kOutOfMemory, HCCL_E_OOM)

#define EMULATOR_FUNCTION(name) FUNCTION(name, decltype(emulated::name))
#define EMULATOR_CONSTANT(name) EQUAL(emulated::name, name)
#include "emulator_hccl_checks.inc"

}  // namespace
