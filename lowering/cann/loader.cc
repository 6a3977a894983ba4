#include "cann/loader.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/text.h"
#include "cann/error.h"

namespace jax_aclnn {
namespace {

// dlsym also searches a library's dependencies, among which LD_LIBRARY_PATH may have put a stub.
void* Symbol(void* handle, const std::string& name) {
  void* address = dlsym(handle, name.c_str());
  if (address) RefuseIfStub(LibraryContaining(address));
  return address;
}

bool DefinesItself(void* handle, void* address) {
  link_map* library = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, &library);
  return LibraryContaining(address) == library->l_name;
}

}  // namespace

Loader::Loader(bool emulator) : emulator_(emulator) {
  try {
    if (emulator) {
      const Library library = Open(EmulatorLibrary());
      root_ = library.path.parent_path();
      Resolve(library, library);
    } else {
      LoadCann();
    }
  } catch (...) {
    while (!open_.empty()) Close(open_.back().path);
    throw;
  }
}

void Loader::LoadCann() {
  root_ = FindRoot();
  Library runtime{};
  for (const Path& path : RuntimeLibraries(root_)) {
    runtime = Open(path);
    if (Symbol(runtime.handle, "aclInit")) break;
  }
  Resolve(runtime, Open(root_ / "lib64" / "libnnopbase.so"));
}

void Loader::Resolve(const Library& runtime, const Library& descriptors) {
  const auto require = [](const Library& library, const char* name) {
    if (void* address = Symbol(library.handle, name)) return address;
    throw Error(Error::kRefused, library.path.string() + " has no function " + name,
                "This CANN is too old or incomplete. Install release 8.5, 9.0 or 9.1.");
  };
  const Library* library = &runtime;
#define JAX_ACLNN_RESOLVE(name, type) \
  api_.name = reinterpret_cast<acl::Pointer<type>>(require(*library, #name));
  JAX_ACLNN_RUNTIME_FUNCTIONS(JAX_ACLNN_RESOLVE)
  library = &descriptors;
  JAX_ACLNN_DESCRIPTOR_FUNCTIONS(JAX_ACLNN_RESOLVE)
  JAX_ACLNN_EXECUTOR_FUNCTIONS(JAX_ACLNN_RESOLVE)
#undef JAX_ACLNN_RESOLVE
#define JAX_ACLNN_RESOLVE_IF_PRESENT(name, type) \
  api_.name = reinterpret_cast<acl::Pointer<type>>(Symbol(runtime.handle, #name));
  JAX_ACLNN_CAPTURE_FUNCTIONS(JAX_ACLNN_RESOLVE_IF_PRESENT)
  using acl::DeviceBinary;
  JAX_ACLNN_GENERATED_KERNEL_FUNCTIONS(JAX_ACLNN_RESOLVE_IF_PRESENT)
  JAX_ACLNN_VERSION_FUNCTIONS(JAX_ACLNN_RESOLVE_IF_PRESENT)
#undef JAX_ACLNN_RESOLVE_IF_PRESENT
  emulator_problem_ = reinterpret_cast<const char* (*)()>(
      Symbol(runtime.handle, "jax_aclnn_emulator_check_environment"));
}

void Loader::CheckEmulatorVariables() const {
  if (const char* problem = emulator_problem_ ? emulator_problem_() : nullptr) {
    throw Error(Error::kRefused, problem, "Correct the variable, or unset it.");
  }
}

Loader::Library Loader::Open(const Path& path) {
  for (const Library& library : open_) {
    if (library.path == path) return library;
  }
  RefuseIfStub(path);
  void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!handle) {
    const std::string reason = dlerror();
    throw Error(Error::kRefused, path.string() + " could not be loaded (" + reason + ")",
                emulator_ ? "Reinstall jax_aclnn."
                          : "Run `source " + (root_ / "set_env.sh").string() +
                                "` before starting Python, and check that the NPU driver is "
                                "installed and its lib64/driver is on LD_LIBRARY_PATH.");
  }
  return open_.emplace_back(Library{path, handle});
}

void Loader::Close(const Path& path) {
  const auto library = std::find_if(open_.begin(), open_.end(),
                                    [&](const Library& other) { return other.path == path; });
  dlclose(library->handle);
  open_.erase(library);
}

Loader::Library Loader::OpenCustom(const Path& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) == 0 && file.st_uid != 0 && file.st_uid != geteuid()) {
    throw Error(Error::kRefused, path.string() + " belongs to neither this user nor root");
  }
  const Library library = Open(path);
  // A kernel built for CANN would take the emulator's descriptors for its own.
  if (emulator_ &&
      dlsym(library.handle, "aclCreateTensor") != reinterpret_cast<void*>(api_.aclCreateTensor)) {
    Close(path);
    throw Error(Error::kRefused, path.string() + " is not linked to the emulator");
  }
  return library;
}

Loader::Found Loader::Search(const std::string& name) {
  std::vector<Path> paths = CustomPathLibraries();
  const auto append = [&](const std::vector<Path>& more) {
    paths.insert(paths.end(), more.begin(), more.end());
  };
  if (!emulator_) append(InstalledVendorLibraries());
  const size_t custom_count = paths.size();
  append(emulator_ ? std::vector{EmulatorLibrary()} : BuiltInKernelLibraries(root_));

  std::vector<std::string> searched;
  std::string skipped;
  for (size_t i = 0; i < paths.size(); ++i) {
    const bool custom = i < custom_count;
    try {
      void* handle = (custom ? OpenCustom(paths[i]) : Open(paths[i])).handle;
      searched.push_back(paths[i]);
      void* phase1 = Symbol(handle, name + "GetWorkspaceSize");
      void* phase2 = Symbol(handle, name);
      // A package that merely links to the built-in kernels must not hide a later one's override.
      if (phase1 && phase2 && (!custom || DefinesItself(handle, phase1))) {
        return {{phase1, reinterpret_cast<acl::Phase2*>(phase2)}, paths[i]};
      }
    } catch (const Error& error) {
      skipped += "; " + error.problem;
      if (warnings_given_.insert(error.problem).second) {
        std::fprintf(stderr, "jax_aclnn: skipping a kernel library: %s\n",
                     Printable(error.problem).c_str());
      }
    }
  }
  throw Error(Error::kMissingKernel,
              (searched.empty() ? "no kernel library could be opened under " + root_.string()
                                : "the kernel is not in " + Join(searched, ", ")) +
                  skipped,
              std::string(emulator_ ? "Add a package linked to the emulator"
                                    : "Install the CANN operator (kernels) package for this chip, "
                                      "upgrade CANN, add the package that has it") +
                  " to ASCEND_CUSTOM_OPP_PATH, or run this operator under "
                  "jax_aclnn.backend(\"xla\").");
}

Kernel Loader::Lookup(std::string_view name, Path* library) {
  std::lock_guard lock(mutex_);
  auto found = kernels_.find(name);
  if (found == kernels_.end()) found = kernels_.emplace(name, Search(std::string(name))).first;
  if (library) *library = found->second.library;
  return found->second.kernel;
}

Path Loader::LibraryOf(std::string_view kernel) {
  Path library;
  Lookup(kernel, &library);
  return library;
}

void Loader::ForgetKernels() {
  std::lock_guard lock(mutex_);
  kernels_.clear();
}

std::vector<std::string> Loader::OpenLibraries() {
  std::lock_guard lock(mutex_);
  std::vector<std::string> paths;
  for (const Library& library : open_) paths.push_back(library.path);
  return paths;
}

}  // namespace jax_aclnn
