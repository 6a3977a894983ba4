// Failures travel as exceptions inside the library, and become messages at its entry points.
#pragma once

#include <exception>
#include <string>
#include <utility>

#include "cann/acl.h"

namespace jax_aclnn {

struct Error : std::exception {
  enum Kind {
    kMalformed,      // The request breaks its own format.
    kRefused,        // It is well formed, but cannot run here.
    kMissingKernel,  // No library has the kernel.
    kCann,           // A CANN function failed, and `problem` says which.
  };

  Error(Kind kind, std::string problem, std::string fix = "")
      : kind(kind), problem(std::move(problem)), fix(std::move(fix)) {}
  const char* what() const noexcept override { return problem.c_str(); }

  Kind kind;
  std::string problem;
  std::string fix;
  int status = acl::kSuccess;  // Also when the function reports failure by returning NULL.
  std::string cann_message;
};

// Reading CANN's message also queries the driver, so it is read only after a failure. It must be
// read after each one, or it would be blamed on the next.
inline void ForgetCannMessage(const acl::Api& api) { api.aclGetRecentErrMsg(); }

[[noreturn]] inline void ThrowCannError(const acl::Api& api, std::string step, int status) {
  Error error(Error::kCann, std::move(step));
  error.status = status;
  if (const char* message = api.aclGetRecentErrMsg()) error.cann_message = message;
  throw error;
}

inline void Check(const acl::Api& api, const char* function, int status) {
  if (status != acl::kSuccess) ThrowCannError(api, function, status);
}

#define JAX_ACLNN_CALL(api, function, ...) \
  ::jax_aclnn::Check(api, #function, (api).function(__VA_ARGS__))

// Runs `action` on leaving the scope. Its failure is reported, unless an earlier one is on its way.
template <typename Action>
class Cleanup {
 public:
  explicit Cleanup(Action action) : action_(std::move(action)) {}
  Cleanup(const Cleanup&) = delete;
  ~Cleanup() noexcept(false) {
    try {
      action_();
    } catch (...) {
      if (std::uncaught_exceptions() == failures_before_) throw;
    }
  }

 private:
  Action action_;
  int failures_before_ = std::uncaught_exceptions();
};

// For a series of steps that should all be tried, whichever of them fail.
class FirstFailure {
 public:
  template <typename Step>
  void Try(Step step) {
    try {
      step();
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
    }
  }
  void Rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::exception_ptr failure_;
};

}  // namespace jax_aclnn
