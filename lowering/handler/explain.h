// Words a failure for the person who will read it in a Python traceback.
#pragma once

#include <string>

#include "handler/call.h"
#include "handler/error.h"

namespace jax_aclnn {

std::string Explain(const Error& error, const Call& call);
// For a failure outside any call.
std::string Explain(const Error& error);

}  // namespace jax_aclnn
