#include "cann/mspti.h"

#include <dlfcn.h>

#include "cann/error.h"

namespace jax_aclnn::mspti {
namespace {

[[noreturn]] void RefuseToLoad() {
  throw Error(Error::kRefused, "MSPTI could not be loaded (" + std::string(dlerror()) + ")",
              "Install CANN's MSPTI package, and run CANN's set_env.sh before starting Python.");
}

}  // namespace

// It starts threads of its own, so it is never closed.
Api::Api(const Loader& loader)
    : path(loader.is_emulator() ? EmulatorLibrary() : loader.root() / "lib64" / "libmspti.so") {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!library) RefuseToLoad();
#define JAX_ACLNN_RESOLVE(name, type)                                 \
  name = reinterpret_cast<acl::Pointer<type>>(dlsym(library, #name)); \
  if (!name) RefuseToLoad();
  JAX_ACLNN_MSPTI_FUNCTIONS(JAX_ACLNN_RESOLVE)
#undef JAX_ACLNN_RESOLVE
}

void Check(const char* function, int status) {
  if (status == kSuccess) return;
  throw Error(Error::kRefused, std::string(function) + " returned " + std::to_string(status),
              status == kAnotherSubscriber
                  ? "MSPTI serves one profiler at a time, so stop the other, such as torch_npu's."
                  : "Start Python with CANN's lib64/libmspti.so in LD_PRELOAD.");
}

}  // namespace jax_aclnn::mspti
