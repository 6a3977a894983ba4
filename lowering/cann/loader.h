// Opens CANN, or the emulator in its place, and finds functions in it.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cann/acl.h"
#include "cann/search.h"

namespace jax_aclnn {

struct Kernel {
  void* phase1 = nullptr;  // <name>GetWorkspaceSize, which checks the arguments and plans the work.
  acl::Phase2* phase2 = nullptr;  // <name>, which enqueues it.
};

class Loader {
 public:
  // Throws if the runtime cannot be loaded, and then leaves nothing open.
  explicit Loader(bool emulator);

  const acl::Api& api() const { return api_; }
  const Path& root() const { return root_; }
  bool is_emulator() const { return emulator_; }
  std::vector<std::string> OpenLibraries();
  // Throws if the loaded library is the emulator, and one of its variables has a bad value.
  void CheckEmulatorVariables() const;

  // A miss throws and is not remembered: the next search sees the environment as it is then.
  Kernel FindKernel(std::string_view name) { return Lookup(name, nullptr); }
  Path LibraryOf(std::string_view kernel);
  void ForgetKernels();

 private:
  struct Library {
    Path path;
    void* handle;
  };
  struct Found {
    Kernel kernel;
    Path library;
  };

  void LoadCann();
  void Resolve(const Library& runtime, const Library& descriptors);
  Library Open(const Path& path);
  void Close(const Path& path);
  Library OpenCustom(const Path& path);
  Kernel Lookup(std::string_view name, Path* library);
  Found Search(const std::string& name);

  const bool emulator_;
  Path root_;
  acl::Api api_;
  const char* (*emulator_problem_)() = nullptr;

  std::mutex mutex_;
  std::vector<Library> open_;
  std::set<std::string> warnings_given_;
  std::map<std::string, Found, std::less<>> kernels_;
};

}  // namespace jax_aclnn
