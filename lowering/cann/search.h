// Where CANN's libraries are. Nothing here opens one.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace jax_aclnn {

using Path = std::filesystem::path;

// ASCEND_HOME_PATH alone if it is set, or else the installer's default places.
std::vector<std::string> CandidateRoots();
// The first candidate that has a runtime library. Throws if none has.
Path FindRoot();

// Each of these lists files that exist, in the order they should be tried.
std::vector<Path> RuntimeLibraries(const Path& root);
std::vector<Path> BuiltInKernelLibraries(const Path& root);
std::vector<Path> CustomPathLibraries();       // From ASCEND_CUSTOM_OPP_PATH.
std::vector<Path> InstalledVendorLibraries();  // From ASCEND_OPP_PATH.

// CANN takes its kernels' binaries from ASCEND_HOME_PATH/opp_latest or else from ASCEND_OPP_PATH.
// It has no default for either variable.
bool CannFindsOperatorPackage();

Path EmulatorLibrary();
// The file that the code at `address` was loaded from.
Path LibraryContaining(const void* address);
// CANN ships link-time stubs under the real libraries' names. Their functions do nothing.
void RefuseIfStub(const Path& library);

}  // namespace jax_aclnn
