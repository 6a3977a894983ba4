// The launch core, shared by both handlers.
#pragma once

#include <functional>

#include "handler/call.h"
#include "handler/runtime.h"

namespace jax_aclnn {

// Finds the kernel, and refuses what the chip is known to lack before any memory moves.
Kernel Prepare(Runtime& runtime, Call& call);

// Enqueues the kernel on `stream`, in the current context, on the buffers' device_data. Memory from
// `workspace` must last until the stream has done the work, even if this throws afterwards.
// Returns the workspace's size.
uint64_t Launch(const acl::Api& api, const Kernel& kernel, const Call& call, acl::Stream stream,
                const std::function<void*(uint64_t bytes)>& workspace);

}  // namespace jax_aclnn
