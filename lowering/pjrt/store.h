// JAX's key-value store, as the executor wants it.
#pragma once

#include "executor/job.h"
#include "pjrt/api.h"

namespace jax_aclnn::pjrt {

// It works for as long as JAX keeps the client.
executor::Store StoreOf(const Client_Create& call);

}  // namespace jax_aclnn::pjrt
