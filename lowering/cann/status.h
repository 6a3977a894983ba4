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
    "<CANN's root>/set_env.sh` before starting Python, or set it to <CANN's root>/opp.";
inline constexpr char kMemory[] =
    "The NPU is out of memory. Use smaller arrays, or free what other processes hold (`npu-smi "
    "info`) and what torch_npu has cached.";
inline constexpr char kStreams[] =
    "The NPU has no stream, queue or notify left, and each captured graph needs some. Let go of "
    "graphs that torch_npu holds, or set JAX_ACLNN_REPLAY=0.";
inline constexpr char kCapture[] =
    "CANN could not capture the program as a graph: a kernel, HCCL or another library did what a "
    "capture forbids. JAX_ACLNN_REPLAY=0 turns replay off.";
inline constexpr char kDevice[] =
    "Check that `npu-smi info` shows a healthy NPU, that ASCEND_RT_VISIBLE_DEVICES lets it "
    "through, and that this user may open /dev/davinci*.";
inline constexpr char kShared[] =
    "Check that nothing else in this process has finalised CANN or reset the device, and that a "
    "JAX plugin has initialised CANN and made its stream on this device.";
inline constexpr char kFault[] =
    "A kernel failed on the device. Look in CANN's log (~/ascend/log), and run this operator under "
    "jax_aclnn.backend(\"xla\"). If the next call fails too, as it does beside torch_npu, restart "
    "the process.";
inline constexpr char kReplayFault[] =
    "A kernel failed on the device in a replayed program. Look in CANN's log (~/ascend/log), then "
    "restart the process with JAX_ACLNN_REPLAY=0 to narrow it down.";
inline constexpr char kTimeout[] =
    "A kernel or a collective did not end in time, and the device may not recover. Look in CANN's "
    "log (~/ascend/log) for this NPU and its partners, and restart the process.";
inline constexpr char kRemote[] =
    "Another NPU, or the link to it, has probably failed. Check them with `npu-smi info`, and "
    "restart the process.";
inline constexpr char kAborted[] =
    "The stream's work was aborted after a failure on another device. Restart the process.";
inline constexpr char kGeneral[] =
    "Look in CANN's log (~/ascend/log) and run `python -m jax_aclnn doctor`. Meanwhile, this "
    "operator runs under jax_aclnn.backend(\"xla\").";
}  // namespace fix

// X(name, number, fix)
#define JAX_ACLNN_RUNTIME_STATUSES(X)                        \
  X(ACL_ERROR_INVALID_PARAM, 100000, kGeneral)               \
  X(ACL_ERROR_UNINITIALIZE, 100001, kShared)                 \
  X(ACL_ERROR_REPEAT_INITIALIZE, 100002, kShared)            \
  X(ACL_ERROR_RT_PARAM_INVALID, 107000, kGeneral)            \
  X(ACL_ERROR_RT_INVALID_DEVICEID, 107001, kDevice)          \
  X(ACL_ERROR_RT_CONTEXT_NULL, 107002, kShared)              \
  X(ACL_ERROR_RT_STREAM_CONTEXT, 107003, kShared)            \
  X(ACL_ERROR_RT_TASK_TIMEOUT, 107020, kTimeout)             \
  X(ACL_ERROR_RT_STREAM_ABORT, 107023, kAborted)             \
  X(ACL_ERROR_RT_STREAM_UNJOINED, 107025, kCapture)          \
  X(ACL_ERROR_RT_STREAM_CAPTURED, 107027, kCapture)          \
  X(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, 107030, kCapture) \
  X(ACL_ERROR_RT_MODEL_RUNNING, 107037, kTimeout)            \
  X(ACL_ERROR_BAD_ALLOC, 200000, kMemory)                    \
  X(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, 207000, kGeneral)      \
  X(ACL_ERROR_RT_MEMORY_ALLOCATION, 207001, kMemory)         \
  X(ACL_ERROR_RT_NO_DEVICE, 207004, kDevice)                 \
  X(ACL_ERROR_RT_RESOURCE_ALLOC_FAIL, 207005, kStreams)      \
  X(ACL_ERROR_RT_NO_STREAM_RESOURCE, 207008, kStreams)       \
  X(ACL_ERROR_RT_NO_NOTIFY_RESOURCE, 207009, kStreams)       \
  X(ACL_ERROR_INTERNAL_ERROR, 500000, kGeneral)              \
  X(ACL_ERROR_RT_INTERNAL_ERROR, 507000, kGeneral)           \
  X(ACL_ERROR_RT_MODEL_EXECUTE, 507011, kReplayFault)        \
  X(ACL_ERROR_RT_AICORE_TIMEOUT, 507014, kTimeout)           \
  X(ACL_ERROR_RT_AICORE_EXCEPTION, 507015, kFault)           \
  X(ACL_ERROR_RT_AICPU_TIMEOUT, 507017, kTimeout)            \
  X(ACL_ERROR_RT_AICPU_EXCEPTION, 507018, kFault)            \
  X(ACL_ERROR_RT_DEV_SETUP_ERROR, 507033, kDevice)           \
  X(ACL_ERROR_RT_VECTOR_CORE_TIMEOUT, 507034, kTimeout)      \
  X(ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, 507035, kFault)      \
  X(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, 507046, kTimeout)      \
  X(ACL_ERROR_RT_FFTS_PLUS_TIMEOUT, 507048, kTimeout)        \
  X(ACL_ERROR_RT_SUSPECT_REMOTE_ERROR, 507057, kRemote)      \
  X(ACL_ERROR_RT_DRV_INTERNAL_ERROR, 507899, kDevice)        \
  X(ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, 507903, kCapture)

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

struct StatusDescription {
  const char* name;
  const char* fix;
};

inline StatusDescription DescribeStatus(int status) {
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
