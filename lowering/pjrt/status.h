// How a failure reaches JAX.
#pragma once

#include <exception>
#include <string>

#include "pjrt/api.h"

namespace jax_aclnn::pjrt {

// A failure that is already worded. It is thrown inside the plugin, and is PJRT's error outside.
struct Status {
  Status(Code code, std::string message) : code(code), message(std::move(message)) {}

  const void* functions = nullptr;  // JAX looks for a table here, and does without one.
  Code code;
  std::string message;
};

// Words any exception. Call it from a handler.
Status CurrentStatus();
// The same, with a line added, such as where the user called from.
Status CurrentStatus(const std::string& heading, const std::string& text);

// Null on success. The caller owns the result.
template <typename Body>
Status* Attempt(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return new Status(CurrentStatus());
  }
}

}  // namespace jax_aclnn::pjrt
