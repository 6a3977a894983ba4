// CANN's current context belongs to the thread, which XLA or torch_npu may use for other work.
#pragma once

#include "cann/error.h"

namespace jax_aclnn {

// Null when the thread has none.
inline acl::Context CurrentContext(const acl::Api& api) {
  acl::Context context = nullptr;
  const int status = api.aclrtGetCurrentContext(&context);
  if (status == acl::kNoContext) return nullptr;  // CANN leaves no message about this.
  Check(api, "aclrtGetCurrentContext", status);
  return context;
}

// Runs `body` in `context`, then puts back the thread's own. CANN cannot unset a context, so a
// thread that had none keeps this one.
template <typename Body>
void InContext(const acl::Api& api, acl::Context context, Body body) {
  const acl::Context previous = CurrentContext(api);
  if (previous != context) JAX_ACLNN_CALL(api, aclrtSetCurrentContext, context);
  Cleanup restore([&] {
    if (previous && previous != context) JAX_ACLNN_CALL(api, aclrtSetCurrentContext, previous);
  });
  body();
}

}  // namespace jax_aclnn
