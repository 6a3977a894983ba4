// Words a failure for the person who will read it in a Python traceback.
#pragma once

#include <string>

#include "cann/error.h"
#include "runtime/launch.h"

namespace jax_aclnn {

std::string FormatArguments(const Launch& launch);

// What is not known yet, such as the SoC name or the arguments, may be empty.
std::string Explain(const Error& error, const Launch& launch, const std::string& soc,
                    bool emulated);
// For a failure outside any launch.
std::string Explain(const Error& error);

}  // namespace jax_aclnn
