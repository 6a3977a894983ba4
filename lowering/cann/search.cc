#include "cann/search.h"

#include <dlfcn.h>

#include <algorithm>
#include <fstream>

#include "base/text.h"
#include "cann/error.h"

namespace jax_aclnn {
namespace {

constexpr char kCustomLibrary[] = "op_api/lib/libcust_opapi.so";

void AddIfPresent(std::vector<Path>& libraries, const Path& library) {
  std::error_code unreadable;
  if (std::filesystem::exists(library, unreadable) &&
      std::find(libraries.begin(), libraries.end(), library) == libraries.end()) {
    libraries.push_back(library);
  }
}

std::vector<Path> Present(const Path& root, std::initializer_list<const char*> names) {
  std::vector<Path> libraries;
  for (const char* name : names) AddIfPresent(libraries, root / "lib64" / name);
  return libraries;
}

std::string_view Trimmed(std::string_view text) {
  constexpr char kBlanks[] = " \t\r";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

}  // namespace

std::vector<std::string> CandidateRoots() {
  if (std::string home = Environment("ASCEND_HOME_PATH"); !home.empty()) return {home};
  return {"/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"};
}

Path FindRoot() {
  const std::vector<std::string> roots = CandidateRoots();
  for (const std::string& root : roots) {
    if (!RuntimeLibraries(root).empty()) return std::filesystem::absolute(root);
  }
  const bool chosen = !Environment("ASCEND_HOME_PATH").empty();
  throw Error(Error::kRefused,
              "CANN was not found: there is no lib64/libacl_rt.so or lib64/libascendcl.so under " +
                  Join(roots, " or ") +
                  (chosen ? ", where ASCEND_HOME_PATH points" : ", and ASCEND_HOME_PATH is unset"),
              "Install CANN and run `source <its root>/set_env.sh`, which sets ASCEND_HOME_PATH, "
              "before starting Python. Without an NPU, use jax_aclnn.backend(\"xla\") or "
              "jax_aclnn.backend(\"emulator\").");
}

std::vector<Path> RuntimeLibraries(const Path& root) {
  return Present(root, {"libacl_rt.so", "libascendcl.so"});
}

std::vector<Path> BuiltInKernelLibraries(const Path& root) {
  // The others link to these two.
  std::vector<Path> libraries = Present(root, {"libopapi_math.so", "libopapi_nn.so"});
  const bool split_layout = !libraries.empty();

  std::error_code unreadable;
  std::vector<Path> files(std::filesystem::directory_iterator(root / "lib64", unreadable), {});
  std::sort(files.begin(), files.end());
  for (const Path& file : files) {
    if (StartsWith(file.filename().native(), "libopapi_") && file.extension() == ".so") {
      AddIfPresent(libraries, file);
    }
  }
  // The split layout keeps this too, deprecated. As in torch_npu, it is opened only for a kernel
  // that the others lack.
  AddIfPresent(libraries, root / "lib64" / "libopapi.so");
  if (split_layout) return libraries;
  for (const Path& library :
       Present(root, {"libaclnn_ops_infer.so", "libaclnn_ops_train.so", "libaclnn_math.so",
                      "libaclnn_sparse.so", "libaclnn_fft.so", "libaclnn_rand.so"})) {
    libraries.push_back(library);
  }
  return libraries;
}

std::vector<Path> CustomPathLibraries() {
  std::vector<Path> libraries;
  ForEachPiece(Environment("ASCEND_CUSTOM_OPP_PATH"), ':', [&](std::string_view vendor) {
    if (!vendor.empty())
      AddIfPresent(libraries, std::filesystem::absolute(vendor) / kCustomLibrary);
  });
  return libraries;
}

std::vector<Path> InstalledVendorLibraries() {
  const std::string opp = Environment("ASCEND_OPP_PATH");
  if (opp.empty()) return {};
  const Path vendors = std::filesystem::absolute(opp) / "vendors";
  constexpr std::string_view kKey = "load_priority=";
  std::vector<Path> libraries;
  std::ifstream config(vendors / "config.ini");
  for (std::string line; std::getline(config, line);) {
    if (!StartsWith(line, kKey)) continue;
    ForEachPiece(line.substr(kKey.size()), ',', [&](std::string_view name) {
      AddIfPresent(libraries, vendors / Trimmed(name) / kCustomLibrary);
    });
    break;
  }
  return libraries;
}

bool CannFindsOperatorPackage() {
  const std::string home = Environment("ASCEND_HOME_PATH");
  std::error_code unreadable;
  return (!home.empty() && std::filesystem::exists(Path(home) / "opp_latest", unreadable)) ||
         std::filesystem::exists(Environment("ASCEND_OPP_PATH"), unreadable);
}

Path EmulatorLibrary() {
  return LibraryContaining(kCustomLibrary).replace_filename("libjax_aclnn_emulator.so");
}

Path LibraryContaining(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) ? info.dli_fname : "";
}

void RefuseIfStub(const Path& library) {
  std::error_code unreadable;
  const Path real = std::filesystem::canonical(library, unreadable);
  const Path directory = real.parent_path().filename();
  const bool is_stub = directory == "devlib" || directory == "stub" ||
                       real.native().find("-linux/devlib/") != std::string::npos;
  if (!is_stub) return;
  throw Error(Error::kRefused,
              library.string() + " is one of CANN's link-time stubs, which compute nothing",
              "Point ASCEND_HOME_PATH at CANN's root, and take devlib out of LD_LIBRARY_PATH.");
}

}  // namespace jax_aclnn
