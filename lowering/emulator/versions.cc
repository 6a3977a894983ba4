// The versions of CANN's packages. A real CANN reads them from files, so these need no aclInit.
#include <algorithm>
#include <cstdio>

#include "emulator/machine.h"

namespace emulator {
namespace {

constexpr size_t kVersionBytes = 128;

// The major and the minor number.
std::pair<int, int> version_of(const char* package) {
  require_pointer(package, "pkgName");
  std::string name = package;
  std::replace(name.begin(), name.end(), '_', '-');
  require(name == "runtime" || name == "ops-nn" || name == "ops-math" || name == "ops-transformer",
          "that package has no version.info", kInvalidFile);
  if (machine().release == Release::k8_5) return {8, 5};
  return {9, machine().release == Release::k9_0 ? 0 : 1};
}

}  // namespace
}  // namespace emulator

using namespace emulator;

aclError aclsysGetVersionStr(char* pkgName, char* versionStr) {
  return call(__func__, [&] {
    require_pointer(versionStr, "versionStr");
    const auto [major, minor] = version_of(pkgName);
    std::snprintf(versionStr, kVersionBytes, "%d.%d.0", major, minor);
  });
}

aclError aclsysGetVersionNum(char* pkgName, int32_t* versionNum) {
  return call(__func__, [&] {
    require_pointer(versionNum, "versionNum");
    const auto [major, minor] = version_of(pkgName);
    *versionNum = major * 10'000'000 + minor * 100'000;
  });
}
