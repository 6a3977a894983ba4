#pragma once

#include <functional>

#include "handler/acl.h"

namespace jax_aclnn {

// Runs `launch` with CANN's deterministic mode on if asked, and otherwise as CANN has it. The mode
// is shared between threads, so a deterministic launch is enqueued while no other is.
void WithDeterminism(const acl::Api& api, bool deterministic, const std::function<void()>& launch);

}  // namespace jax_aclnn
