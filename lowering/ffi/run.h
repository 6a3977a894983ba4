// Runs a decoded custom call.
#pragma once

#include "ffi/call.h"
#include "runtime/runtime.h"
#include "runtime/trace.h"

namespace jax_aclnn {

// For XLA's CPU backend: copies to an NPU, launches, waits and copies back.
Outcome RunFromHost(Runtime& runtime, const Call& call, int32_t xla_ordinal);
// For an NPU plugin: enqueues on its stream and its buffers, and returns at once.
Outcome RunOnStream(Runtime& runtime, const Call& call, int32_t device, acl::Stream handle);

}  // namespace jax_aclnn
