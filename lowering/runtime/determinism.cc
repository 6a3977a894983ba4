#include "runtime/determinism.h"

#include "cann/error.h"

namespace jax_aclnn {
namespace {

// An option that was never set cannot be read, and means off. Our arguments are constant and valid,
// so a complaint about them can mean nothing else.
bool IsOff(const acl::Api& api, const char* getter, int (*get)(int, int64_t*)) {
  int64_t level = 0;
  const int status = get(acl::kOptionDeterministic, &level);
  if (status == acl::kOptionNotSet || status == acl::kBadParameter) {
    ForgetCannMessage(api);
    return true;
  }
  Check(api, getter, status);
  return level == 0;
}

// ACL's interface has version 1.16 in CANN 8.5, and 1.17 in both 9.0 and 9.1.
bool IsBeforeCann9(const acl::Api& api) {
  int32_t major = 0, minor = 0, patch = 0;
  JAX_ACLNN_CALL(api, aclrtGetVersion, &major, &minor, &patch);
  return std::pair(major, minor) < std::pair(1, 17);
}

void RunWithModeOn(const acl::Api& api, const std::function<void()>& launch) {
  // Some releases read the process's option and some the context's. Levels above 1 promise more
  // than we ask for, so an option that is on is left as it is.
  constexpr int kOption = acl::kOptionDeterministic;
  const bool process_off = IsOff(api, "aclrtGetSysParamOpt", api.aclrtGetSysParamOpt);
  const bool context_off = IsOff(api, "aclrtCtxGetSysParamOpt", api.aclrtCtxGetSysParamOpt);
  if (process_off) JAX_ACLNN_CALL(api, aclrtSetSysParamOpt, kOption, 1);
  Cleanup restore_process([&] {
    if (process_off) JAX_ACLNN_CALL(api, aclrtSetSysParamOpt, kOption, 0);
  });
  if (context_off) JAX_ACLNN_CALL(api, aclrtCtxSetSysParamOpt, kOption, 1);
  Cleanup restore_context([&] {
    if (context_off) JAX_ACLNN_CALL(api, aclrtCtxSetSysParamOpt, kOption, 0);
  });
  launch();
}

}  // namespace

void Determinism::Run(bool wanted, const std::function<void()>& launch) {
  if (!wanted && state_ != kAlwaysOn) {
    if (state_ == kNoLaunchYet) state_ = kLaunchedWithoutMode;
    return launch();
  }
  if (state_ == kNoLaunchYet || state_ == kLaunchedWithoutMode) {
    const bool fixed_at_first_use = IsBeforeCann9(api_);
    if (fixed_at_first_use && state_ == kLaunchedWithoutMode) {
      throw Error(
          Error::kRefused,
          "deterministic() comes too late: CANN 8.5 fixes a kernel's mode at its first use, "
          "and kernels have already run in this process without it",
          "Start Python again and run the first operator inside jax_aclnn.deterministic(), "
          "after which the mode stays on, or upgrade to CANN 9.0 or 9.1.");
    }
    state_ = fixed_at_first_use ? kAlwaysOn : kChosenForEachLaunch;
  }
  RunWithModeOn(api_, launch);
}

}  // namespace jax_aclnn
