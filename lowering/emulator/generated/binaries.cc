// The calls of CANN's libruntime.so that register a kernel's binary and launch it.
//
// A binary is the kernel's text, which is interpreted. Or it is a library for this host, which is
// what the vendor's compiler gives in the tests that put a model of the core behind it.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "emulator/generated/function.h"
#include "emulator/mspti.h"

struct rtDevBinary_t {
  uint32_t magic, version;
  const void* data;
  uint64_t length;
};

namespace emulator::generated {
namespace {

constexpr uint32_t kVectorCoreMagic = 0x41415246;
constexpr int kInternalError = 507000, kNoSuchKernel = 507027, kDuplicateKernel = 507028;

// Runs one block, and returns a problem or null. `reach` gives null for memory that is not there.
using Reach = void*(uint64_t address, uint64_t bytes);
using NativeKernel = const char*(const char* arguments, uint64_t size, uint32_t block,
                                 Reach* reach);

struct Binary {
  std::optional<Function> function;
  void* library = nullptr;
};

struct Kernel {
  std::string name;
  const Binary* binary;
  NativeKernel* native;
  std::set<int32_t> loaded_on = {};
};

// As in CANN, they belong to the process, and outlive its devices. The machine's lock guards them.
struct Registry {
  std::deque<Binary> binaries;
  std::map<const void*, Kernel> kernels;
};

Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

void* open_library(std::string_view bytes) {
  // The file stays open, since the loader knows a library by its path.
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  const bool is_written =
      write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size());
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (!is_written || !library) throw std::runtime_error(is_written ? dlerror() : "no room for it");
  return library;
}

void* reach(uint64_t address, uint64_t bytes) {
  try {
    return task_bytes(address, bytes);
  } catch (const Error&) {
    return nullptr;
  }
}

Task task_for(const Kernel& kernel, std::string_view block, uint32_t blocks) {
  const char* name = kernel.name.c_str();
  if (kernel.native) {
    return {name, {}, [&kernel, name, blocks, block = std::string(block)] {
              fault_if_planned(name);
              for (uint32_t i = blocks; i-- > 0;) {
                const char* problem = kernel.native(block.data(), block.size(), i, reach);
                if (problem) device_fault(problem);
              }
            }};
  }
  const Function& function = *kernel.binary->function;
  const std::vector<int64_t> arguments = function.read_arguments(block, blocks);
  return {name, function.ranges(arguments, blocks), [&function, name, arguments, blocks] {
            fault_if_planned(name);
            function.run(arguments, blocks);
          }};
}

}  // namespace
}  // namespace emulator::generated

using namespace emulator;
using namespace emulator::generated;

#pragma GCC visibility push(default)
extern "C" {

int32_t rtDevBinaryRegister(const rtDevBinary_t* bin, void** hdl) {
  return call(__func__, [&] {
    require_pointer(bin, "bin", kBadRuntimeParameter);
    require_pointer(hdl, "hdl", kBadRuntimeParameter);
    require_pointer(bin->data, "data", kBadRuntimeParameter);
    if (bin->magic != kVectorCoreMagic || bin->version != 0) {
      violate("bad_argument", kInternalError, "only a binary for the vector cores is emulated");
    }
    const std::string_view bytes(static_cast<const char*>(bin->data), bin->length);
    Binary binary;
    try {
      if (bytes.substr(0, 4) == "\177ELF") {
        binary.library = open_library(bytes);
      } else {
        binary.function.emplace(bytes);
      }
    } catch (const std::exception& error) {
      refuse(std::string("the binary is refused: ") + error.what(), kInternalError);
    }
    *hdl = &registry().binaries.emplace_back(std::move(binary));
  });
}

int32_t rtFunctionRegister(void* binHandle, const void* stubFunc, const char* stubName,
                           const void* kernelInfoExt, uint32_t funcMode) {
  return call(__func__, [&] {
    auto& [binaries, kernels] = registry();
    const auto binary = std::find_if(binaries.rbegin(), binaries.rend(),
                                     [&](const Binary& each) { return &each == binHandle; });
    if (binary == binaries.rend() || !stubFunc || !stubName || !kernelInfoExt || funcMode != 0) {
      violate("bad_argument", kBadRuntimeParameter, "it needs a binary, a stub and both names");
    }
    const char* name = static_cast<const char*>(kernelInfoExt);
    void* native = binary->library ? dlsym(binary->library, name) : nullptr;
    require(native || (binary->function && binary->function->name == name),
            "the binary has no function of that name", kInternalError);
    const Kernel kernel{name, &*binary, reinterpret_cast<NativeKernel*>(native)};
    if (!kernels.emplace(stubFunc, kernel).second) {
      violate("bad_argument", kDuplicateKernel, "the stub is registered already");
    }
  });
}

int32_t rtGetC2cCtrlAddr(uint64_t* addr, uint32_t* len) {
  return call(__func__, [&] {
    require_pointer(addr, "addr", kBadRuntimeParameter);
    require_pointer(len, "len", kBadRuntimeParameter);
    *addr = sync_address(current_device());
    *len = 4096;
  });
}

int32_t rtKernelLaunch(const void* stubFunc, uint32_t blockDim, void* args, uint32_t argsSize,
                       void* smDesc, aclrtStream stm) {
  return call(__func__, [&] {
    if (blockDim == 0 || blockDim > UINT16_MAX || !args || argsSize == 0 || smDesc) {
      violate("bad_argument", kBadRuntimeParameter, "it needs 1 to 65535 blocks, and arguments");
    }
    Stream& stream = *find_stream(stm);
    const auto found = registry().kernels.find(stubFunc);
    if (found == registry().kernels.end()) violate("unknown_handle", kNoSuchKernel, "no such stub");
    Kernel& kernel = found->second;
    // Its first launch on a device copies the binary there, and waits.
    if (!kernel.loaded_on.count(stream.device)) {
      forbid_in_capture(stream, kStreamCaptured, "a kernel's first launch");
      kernel.loaded_on.insert(stream.device);
    }
    Task task = task_for(kernel, {static_cast<const char*>(args), argsSize}, blockDim);
    task.work = timed_kernel(kernel.name.c_str(), stream, std::move(task.work));
    enqueue(stream, std::move(task));
    record_launches(kernel.name.c_str(), stream, {{kernel.name.c_str(), stream.device}});
  });
}
}
#pragma GCC visibility pop
