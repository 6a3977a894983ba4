// A failure that is already worded for the user.
#pragma once

#include <string>

namespace jax_aclnn::executor {

// XLA's numbers, which PJRT and the FFI share.
enum Code : int {
  kCancelled = 1,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
};

struct Failure {
  Failure(Code code, std::string message) : code(code), message(std::move(message)) {}

  Code code;
  std::string message;
};

// Words any exception, and adds a line if there is `text`. Call it from a handler.
Failure CurrentFailure(const std::string& heading = "", const std::string& text = "");

// Adds a line to the message of any failure, such as where the user called from.
template <typename Body>
void Noting(const char* heading, const std::string& text, Body body) {
  try {
    body();
  } catch (...) {
    throw CurrentFailure(heading, text);
  }
}

}  // namespace jax_aclnn::executor
