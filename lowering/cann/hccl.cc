#include "cann/hccl.h"

#include <dlfcn.h>

#include <memory>
#include <string>

#include "base/text.h"
#include "cann/error.h"

namespace jax_aclnn {
namespace {

constexpr char kInstall[] =
    "A program on several NPUs needs HCCL. Install CANN's HCCL package, of release 8.5, 9.0 or "
    "9.1, or put the program's arguments on one device.";

constexpr char kPorts[] =
    "HCCL could not link the NPUs. Another process may hold its ports: on the host 60000 plus the "
    "first NPU's physical number, which HCCL_IF_BASE_PORT moves, and 16666 on each NPU, which "
    "HCCL_NPU_SOCKET_PORT_RANGE=auto avoids. Between hosts, HCCL may have chosen the wrong network "
    "interface, which HCCL_SOCKET_IFNAME or HCCL_IF_IP names; a firewall may block the ports from "
    "60000 to 60031; or the NPUs' own network may be down, as hccn_tool tells. If an NPU is only "
    "slow, raise HCCL_CONNECT_TIMEOUT.";

struct Close {
  void operator()(void* handle) const { dlclose(handle); }
};
using Library = std::unique_ptr<void, Close>;

Library Open(const Path& path, const Path& root) {
  std::error_code unreadable;
  if (!std::filesystem::exists(path, unreadable)) {
    throw Error(Error::kRefused, "HCCL was not found: there is no " + path.string(), kInstall);
  }
  RefuseIfStub(path);
  if (void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) return Library(handle);
  const std::string reason = dlerror();
  throw Error(Error::kRefused, path.string() + " could not be loaded (" + reason + ")",
              "Run `source " + (root / "set_env.sh").string() + "` before starting Python.");
}

// dlsym also searches a library's dependencies. The communicators' functions are in libhcomm.so.
void* Require(const Library& library, const Path& path, const char* name) {
  void* address = dlsym(library.get(), name);
  if (!address) throw Error(Error::kRefused, path.string() + " has no function " + name, kInstall);
  RefuseIfStub(LibraryContaining(address));
  return address;
}

// The name of a status, and its likely fix.
std::pair<const char*, const char*> Describe(int status) {
  switch (status) {
    case 1:
      return {"HCCL_E_PARA", ""};
    case 2:
      return {"HCCL_E_PTR", ""};
    case 3:
      return {"HCCL_E_MEMORY", ""};
    case 4:
      return {"HCCL_E_INTERNAL", ""};
    case 5:
      return {"HCCL_E_NOT_SUPPORT", ""};
    case 7:
      return {"HCCL_E_UNAVAIL", kPorts};
    case hccl::kTimeout:
      return {"HCCL_E_TIMEOUT", kPorts};
    case 11:
      return {"HCCL_E_TCP_CONNECT", kPorts};
    case 13:
      return {"HCCL_E_TCP_TRANSFER", kPorts};
    case 15:
      return {"HCCL_E_RUNTIME", ""};
    case 19:
      return {"HCCL_E_NETWORK", kPorts};
    case hccl::kTryAgain:
      return {"HCCL_E_AGAIN", ""};
    case hccl::kOutOfMemory:
      return {"HCCL_E_OOM",
              "Each communicator takes twice HCCL_BUFFSIZE megabytes of each NPU. Lower it."};
    default:
      return {nullptr, ""};
  }
}

}  // namespace

std::optional<hccl::DataType> hccl::TypeOf(acl::DataType type) {
  constexpr std::pair<acl::DataType, DataType> kTypes[] = {
      {acl::kInt8, kInt8},         {acl::kInt16, kInt16},   {acl::kInt32, kInt32},
      {acl::kInt64, kInt64},       {acl::kUint8, kUint8},   {acl::kUint16, kUint16},
      {acl::kUint32, kUint32},     {acl::kUint64, kUint64}, {acl::kFloat16, kFloat16},
      {acl::kBfloat16, kBfloat16}, {acl::kFloat, kFloat},   {acl::kDouble, kDouble}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  return std::nullopt;
}

size_t hccl::BufferBytes() {
  const size_t megabytes = ParseInteger<uint32_t>(Environment("HCCL_BUFFSIZE")).value_or(200);
  return (2 * megabytes + 1) << 20;
}

const hccl::Api& Hccl::api() {
  if (is_loaded_) return api_;
  std::lock_guard lock(mutex_);
  if (!is_loaded_) Load();
  return api_;
}

void Hccl::Load() {
  const Path& root = loader_.root();
  const Path hccl_path = loader_.is_emulator() ? EmulatorLibrary() : root / "lib64" / "libhccl.so";
  const Path runtime_path =
      LibraryContaining(reinterpret_cast<const void*>(loader_.api().aclrtCreateStreamWithConfig));
  Library library = Open(hccl_path, root);
  const Library runtime = Open(runtime_path, root);  // which the loader keeps open
#define JAX_ACLNN_RESOLVE(name, type) \
  api_.name = reinterpret_cast<acl::Pointer<type>>(Require(library, hccl_path, #name));
  JAX_ACLNN_HCCL_FUNCTIONS(JAX_ACLNN_RESOLVE)
#undef JAX_ACLNN_RESOLVE
#define JAX_ACLNN_RESOLVE(name, type) \
  api_.name = reinterpret_cast<acl::Pointer<type>>(Require(runtime, runtime_path, #name));
  JAX_ACLNN_ABORT_FUNCTIONS(JAX_ACLNN_RESOLVE)
#undef JAX_ACLNN_RESOLVE
  // HCCL starts threads of its own, so it is never closed.
  static_cast<void>(library.release());
  is_loaded_ = true;
}

void Hccl::Check(const char* function, int status) const {
  if (status == hccl::kSuccess) return;
  const auto [name, fix] = Describe(status);
  // Not kCann, whose statuses are explained as ACL's.
  const std::string number = std::to_string(status);
  Error error(Error::kRefused,
              std::string(function) + " returned " + (name ? name + (" (" + number + ")") : number),
              fix);
  error.status = status == hccl::kOutOfMemory ? acl::kOutOfMemory : status;
  if (const char* message = loader_.api().aclGetRecentErrMsg()) error.cann_message = message;
  throw error;
}

}  // namespace jax_aclnn
