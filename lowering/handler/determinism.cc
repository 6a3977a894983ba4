#include "handler/determinism.h"

#include "handler/error.h"
#include "handler/fair_mutex.h"

namespace jax_aclnn {
namespace {

// An option that was never set cannot be read, and means off. Our arguments are constant and valid,
// so a complaint about them can mean nothing else.
bool IsOff(const acl::Api& api, const char* getter, int (*get)(int, int64_t*)) {
  int64_t level = 0;
  const int status = get(acl::kOptionDeterministic, &level);
  if (status == acl::kOptionNotSet || status == acl::kBadParameter) {
    api.aclGetRecentErrMsg();
    return true;
  }
  Check(api, getter, status);
  return level == 0;
}

}  // namespace

void WithDeterminism(const acl::Api& api, bool deterministic, const std::function<void()>& launch) {
  static FairSharedMutex mode;
  if (!deterministic) {
    std::shared_lock lock(mode);
    return launch();
  }
  std::lock_guard lock(mode);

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

}  // namespace jax_aclnn
