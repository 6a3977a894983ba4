// CANN's status codes, with what most likely helps.
#pragma once

namespace jax_aclnn {

namespace fix {
inline constexpr char kArguments[] =
    "This CANN release does not accept these shapes, dtypes or options on this chip. Try float32, "
    "or run this operator under jax_aclnn.backend(\"xla\").";
inline constexpr char kPackage[] =
    "Install the CANN operator (kernels) package for this chip, and run `source <CANN's "
    "root>/set_env.sh`, which sets ASCEND_OPP_PATH. If the chip lacks the kernel for this dtype, "
    "try float16 or float32, or run this operator under jax_aclnn.backend(\"xla\").";
inline constexpr char kPackagePath[] =
    "ASCEND_OPP_PATH is unset or leads nowhere, and CANN has no default for it. Run `source "
    "<CANN's "
    "root>/set_env.sh` before starting Python, or set it to <CANN's root>/opp.";
inline constexpr char kMemory[] =
    "The NPU is out of memory. Use smaller arrays, or free what other processes hold (`npu-smi "
    "info`) and what torch_npu has cached.";
inline constexpr char kStreams[] =
    "The NPU has no stream left, and each captured graph needs one. Let go of graphs that "
    "torch_npu "
    "holds, or set JAX_ACLNN_REPLAY=0.";
inline constexpr char kDevice[] =
    "Check that `npu-smi info` shows a healthy NPU, that ASCEND_RT_VISIBLE_DEVICES lets it "
    "through, and that this user may open /dev/davinci*.";
inline constexpr char kShared[] =
    "Check that nothing else in this process has finalised CANN or reset the device, and that a "
    "JAX plugin has initialised CANN and made its stream on this device.";
inline constexpr char kFault[] =
    "The kernel failed on the device, which may stay unusable until this process ends. Look in "
    "CANN's log (~/ascend/log), and run this operator under jax_aclnn.backend(\"xla\").";
inline constexpr char kGeneral[] =
    "Look in CANN's log (~/ascend/log) and run `python -m jax_aclnn doctor`. Meanwhile, this "
    "operator runs under jax_aclnn.backend(\"xla\").";
}  // namespace fix

// X(name, number, fix)
#define JAX_ACLNN_RUNTIME_STATUSES(X)                   \
  X(ACL_ERROR_INVALID_PARAM, 100000, kGeneral)          \
  X(ACL_ERROR_UNINITIALIZE, 100001, kShared)            \
  X(ACL_ERROR_REPEAT_INITIALIZE, 100002, kShared)       \
  X(ACL_ERROR_RT_PARAM_INVALID, 107000, kGeneral)       \
  X(ACL_ERROR_RT_INVALID_DEVICEID, 107001, kDevice)     \
  X(ACL_ERROR_RT_CONTEXT_NULL, 107002, kShared)         \
  X(ACL_ERROR_RT_STREAM_CONTEXT, 107003, kShared)       \
  X(ACL_ERROR_BAD_ALLOC, 200000, kMemory)               \
  X(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, 207000, kGeneral) \
  X(ACL_ERROR_RT_MEMORY_ALLOCATION, 207001, kMemory)    \
  X(ACL_ERROR_RT_NO_DEVICE, 207004, kDevice)            \
  X(ACL_ERROR_RT_NO_STREAM_RESOURCE, 207008, kStreams)  \
  X(ACL_ERROR_INTERNAL_ERROR, 500000, kGeneral)         \
  X(ACL_ERROR_RT_INTERNAL_ERROR, 507000, kGeneral)      \
  X(ACL_ERROR_RT_AICORE_TIMEOUT, 507014, kFault)        \
  X(ACL_ERROR_RT_AICORE_EXCEPTION, 507015, kFault)      \
  X(ACL_ERROR_RT_AICPU_EXCEPTION, 507018, kFault)       \
  X(ACL_ERROR_RT_DEV_SETUP_ERROR, 507033, kDevice)      \
  X(ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, 507035, kFault) \
  X(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, 507046, kFault)   \
  X(ACL_ERROR_RT_DRV_INTERNAL_ERROR, 507899, kDevice)

#define JAX_ACLNN_KERNEL_STATUSES(X)                      \
  X(ACLNN_ERR_PARAM_NULLPTR, 161001, kArguments)          \
  X(ACLNN_ERR_PARAM_INVALID, 161002, kArguments)          \
  X(ACLNN_ERR_RUNTIME_ERROR, 361001, kGeneral)            \
  X(ACLNN_ERR_INNER, 561000, kPackage)                    \
  X(ACLNN_ERR_INNER_INFERSHAPE_ERROR, 561001, kArguments) \
  X(ACLNN_ERR_INNER_TILING_ERROR, 561002, kArguments)     \
  X(ACLNN_ERR_INNER_FIND_KERNEL_ERROR, 561003, kPackage)  \
  X(ACLNN_ERR_INNER_CREATE_EXECUTOR, 561101, kGeneral)    \
  X(ACLNN_ERR_INNER_NOT_TRANS_EXECUTOR, 561102, kGeneral) \
  X(ACLNN_ERR_INNER_NULLPTR, 561103, kPackage)            \
  X(ACLNN_ERR_INNER_OPP_PATH_NOT_FOUND, 561107, kPackage) \
  X(ACLNN_ERR_INNER_LOAD_JSON_FAILED, 561108, kPackage)   \
  X(ACLNN_ERR_INNER_OPP_KERNEL_PKG_NOT_FOUND, 561112, kPackage)

struct Status {
  const char* name;
  const char* fix;
};

inline Status DescribeStatus(int status) {
  switch (status) {
#define JAX_ACLNN_CASE(name, number, advice) \
  case number:                               \
    return {#name, fix::advice};
    JAX_ACLNN_RUNTIME_STATUSES(JAX_ACLNN_CASE)
    JAX_ACLNN_KERNEL_STATUSES(JAX_ACLNN_CASE)
#undef JAX_ACLNN_CASE
  }
  if (status / 1000 == 561) return {"ACLNN_ERR_INNER_*", fix::kPackage};
  return {"an unlisted status", fix::kGeneral};
}

}  // namespace jax_aclnn
