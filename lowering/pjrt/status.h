// How a failure reaches JAX.
#pragma once

#include <string>

#include "pjrt/api.h"

namespace jax_aclnn::pjrt {

// PJRT's error. It may also be thrown inside the plugin.
struct Status {
  Status(Code code, std::string message) : code(code), message(std::move(message)) {}

  const void* functions = nullptr;  // JAX looks for a table here, and does without one.
  Code code;
  std::string message;
};

// Words any exception, and adds a line if there is `text`. Call it from a handler.
Status CurrentStatus(const std::string& heading = "", const std::string& text = "");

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
