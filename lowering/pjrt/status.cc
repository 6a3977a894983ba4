#include "pjrt/status.h"

#include "base/text.h"
#include "runtime/explain.h"

namespace jax_aclnn::pjrt {

Status CurrentStatus() {
  try {
    throw;
  } catch (const Status& status) {
    return status;
  } catch (const Error& error) {
    if (error.kind != Error::kCann) return {kFailedPrecondition, Explain(error)};
    return {error.status == acl::kOutOfMemory ? kResourceExhausted : kInternal, Explain(error)};
  } catch (const std::bad_alloc&) {
    return {kResourceExhausted, "The host is out of memory."};
  } catch (const std::exception& error) {
    return {kInternal, "A C++ exception " + Quoted(error.what()) + " stopped the call."};
  } catch (...) {
    return {kInternal, "A C++ exception of unknown type stopped the call."};
  }
}

Status CurrentStatus(const std::string& heading, const std::string& text) {
  Status status = CurrentStatus();
  if (!text.empty()) status.message += Printable("\n  " + heading + ": " + text);
  return status;
}

}  // namespace jax_aclnn::pjrt
