#include "executor/failure.h"

#include "base/reader.h"
#include "base/text.h"
#include "runtime/explain.h"

namespace jax_aclnn::executor {
namespace {

Failure Word() {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const Error& error) {
    if (error.status == acl::kOutOfMemory) return {kResourceExhausted, Explain(error)};
    return {error.kind == Error::kCann ? kInternal : kFailedPrecondition, Explain(error)};
  } catch (const Reader::Malformed&) {
    return {kInternal,
            "jax_aclnn's compiler and its native library do not match. Reinstall jax-aclnn."};
  } catch (const std::bad_alloc&) {
    return {kResourceExhausted, "The host is out of memory."};
  } catch (const std::exception& error) {
    return {kInternal, "A C++ exception " + Quoted(error.what()) + " stopped the call."};
  } catch (...) {
    return {kInternal, "A C++ exception of unknown type stopped the call."};
  }
}

}  // namespace

Failure CurrentFailure(const std::string& heading, const std::string& text) {
  Failure failure = Word();
  if (!text.empty()) failure.message += Printable("\n  " + heading + ": " + text);
  return failure;
}

}  // namespace jax_aclnn::executor
