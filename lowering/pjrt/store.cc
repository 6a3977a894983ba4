#include "pjrt/store.h"

#include "pjrt/status.h"

namespace jax_aclnn::pjrt {
namespace {

const CallbackError kMakeStatus = [](Code code, const char* message, size_t size) {
  return new Status(code, {message, size});
};

// False if the call failed in the `expected` way.
bool Succeeded(Status* returned, Code expected) {
  const std::unique_ptr<Status> status(returned);
  if (!status || status->code == expected) return !status;
  throw executor::Failure(executor::kFailedPrecondition,
                          "JAX's coordinator, in process 0, cannot be reached: " + status->message);
}

}  // namespace

executor::Store StoreOf(const Client_Create& call) {
  const auto try_get = [get = call.kv_try_get_callback, store = call.kv_try_get_user_arg](
                           const std::string& key) -> std::optional<std::string> {
    KeyValueTryGetCallback_Args asked{
        {sizeof asked, nullptr}, key.data(), key.size(), &kMakeStatus, store, nullptr, 0, nullptr};
    if (!Succeeded(get(&asked), kNotFound)) return std::nullopt;
    const std::unique_ptr<char, ValueDeleter> owned(asked.value, asked.value_deleter_callback);
    return std::string(asked.value, asked.value_size);
  };
  const auto put = [put = call.kv_put_callback, store = call.kv_put_user_arg](
                       const std::string& key, const std::string& value) {
    KeyValuePutCallback_Args given{{sizeof given, nullptr},
                                   key.data(),
                                   key.size(),
                                   value.data(),
                                   value.size(),
                                   &kMakeStatus,
                                   store};
    return Succeeded(put(&given), kAlreadyExists);
  };
  return {try_get, put};
}

}  // namespace jax_aclnn::pjrt
