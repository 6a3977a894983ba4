#include "pjrt/status.h"

#include "executor/failure.h"

namespace jax_aclnn::pjrt {

Status CurrentStatus(const std::string& heading, const std::string& text) {
  try {
    throw;
  } catch (const Status& status) {
    return status;
  } catch (...) {
    executor::Failure failure = executor::CurrentFailure(heading, text);
    return {static_cast<Code>(failure.code), std::move(failure.message)};
  }
}

}  // namespace jax_aclnn::pjrt
