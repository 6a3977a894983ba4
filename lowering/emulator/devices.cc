// Initialisation, devices, contexts and their options.
#include <dlfcn.h>
#include <pthread.h>

#include <filesystem>

#include "emulator/machine.h"

namespace emulator {
namespace {

thread_local Handle thread_context = nullptr;

void require_init() {
  if (machine().init_count == 0) {
    violate("not_initialised", kNotInitialised, "aclInit has not been called");
  }
}

bool device_exists(int32_t device) {
  return device >= 0 && static_cast<uint32_t>(device) < machine().device_count;
}

void require_device(int32_t device) {
  require_init();
  if (device_exists(device)) return;
  refuse("there is no device " + std::to_string(device) + "; the device count is " +
             std::to_string(machine().device_count),
         kBadDevice);
}

Handle default_context(int32_t device) {
  for (const auto& [handle, context] : machine().contexts) {
    if (context.device == device && context.references > 0) return handle;
  }
  return nullptr;
}

void* new_context(int32_t device) {
  void* handle = new_handle(Kind::kContext);
  machine().contexts[handle].device = device;
  return handle;
}

// Returns how many streams and graphs the caller had left in it.
uint64_t destroy_context(Handle handle) {
  auto& streams = machine().streams;
  uint64_t left = 0;
  for (auto entry = streams.begin(); entry != streams.end();) {
    const bool inside = entry->second->context == handle;
    left += inside && entry->first != handle;
    entry = inside ? streams.erase(entry) : std::next(entry);
  }
  auto& graphs = machine().graphs;
  for (auto entry = graphs.begin(); entry != graphs.end();) {
    const bool inside = entry->second->context == handle;
    left += inside;
    entry = inside ? graphs.erase(entry) : std::next(entry);
  }
  machine().contexts.erase(handle);
  return left;
}

bool thread_has_context() {
  const auto found = machine().contexts.find(thread_context);
  return found != machine().contexts.end() && device_exists(found->second.device);
}

constexpr char kNoDevice[] = "this thread has no device; call aclrtSetDevice on it first";

// Asking whether a thread has a device is no violation.
Handle probe_context() {
  if (!thread_has_context()) refuse(kNoDevice, kNoContext);
  return thread_context;
}

void check_option(aclSysParamOpt option, int64_t value = 0) {
  require(option == ACL_OPT_DETERMINISTIC, "only determinism is emulated", kUnsupported);
  if (value != 0 && value != 1) violate("bad_argument", kBadParameter, "determinism is 0 or 1");
}

// CANN looks for its kernels' binaries in these two places and has no default. The emulator does so
// only where it is installed as CANN, which makes it the library in ASCEND_HOME_PATH.
bool lacks_operator_package() {
  const char* home = std::getenv("ASCEND_HOME_PATH");
  const char* opp = std::getenv("ASCEND_OPP_PATH");
  Dl_info self{};
  if (!home || !dladdr(kNoDevice, &self)) return false;
  namespace fs = std::filesystem;
  std::error_code unreadable;
  return fs::equivalent(fs::path(home) / "lib64/libnnopbase.so", self.dli_fname, unreadable) &&
         !fs::exists(fs::path(home) / "opp_latest", unreadable) &&
         !(opp && fs::exists(opp, unreadable));
}

void finalise(const char* function) {
  machine().init_count = 0;
  if (const uint64_t leaks = report_leaks(function)) {
    refuse("resources still held: " + std::to_string(leaks), kBadParameter);
  }
}

}  // namespace

Handle current_context() {
  require_init();
  if (!thread_has_context()) violate("no_device", kNoContext, kNoDevice);
  return thread_context;
}

int32_t current_device() { return machine().contexts.at(current_context()).device; }

}  // namespace emulator

using namespace emulator;

aclError aclInit(const char*) {
  return call(__func__, [] {
    machine().lacks_operator_package = lacks_operator_package();
    pthread_atfork(nullptr, nullptr, [] { machine().is_forked = true; });
    require(++machine().init_count == 1, "ACL is already initialised", kRepeatedInit);
  });
}

aclError aclFinalize() {
  return call(__func__, [] { finalise("aclFinalize"); });
}

aclError aclFinalizeReference(uint64_t* refCount) {
  return call(__func__, [&] {
    require_init();
    const uint64_t left = --machine().init_count;
    if (refCount) *refCount = left;
    if (left == 0) finalise("aclFinalizeReference");
  });
}

// aclInit covers all that these two do.
aclnnStatus aclnnInit(const char*) { return call(__func__, require_init); }
aclnnStatus aclnnFinalize() { return call(__func__, require_init); }

// The version of ACL's interface, which 9.0 and 9.1 share.
aclError aclrtGetVersion(int32_t* majorVersion, int32_t* minorVersion, int32_t* patchVersion) {
  return call(__func__, [&] {
    for (int32_t* part : {majorVersion, minorVersion, patchVersion})
      require_pointer(part, "version");
    *majorVersion = 1;
    *minorVersion = machine().release == Release::k8_5 ? 16 : 17;
    *patchVersion = 0;
  });
}

const char* aclrtGetSocName() {
  const char* name = nullptr;
  call(__func__, [&] { name = machine().soc; });
  return name;
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return call(__func__, [&] {
    require_pointer(count, "count");
    *count = machine().device_count;
  });
}

aclError aclrtGetDeviceInfo(uint32_t deviceId, aclrtDevAttr attr, int64_t* value) {
  return call(__func__, [&] {
    require_pointer(value, "value");
    require(deviceId < machine().device_count, "there is no such device", kBadDevice);
    require(attr == ACL_DEV_ATTR_VECTOR_CORE_NUM, "only the vector cores are counted",
            kUnsupported);
    const std::string_view soc = machine().soc;
    const auto is = [&](const char* model) { return soc.find(model) != soc.npos; };
    *value = is("910B3") || is("910B4") || is("910_9372") || is("910_9362") ? 40 : 48;
  });
}

aclError aclrtSetDevice(int32_t deviceId) {
  return call(__func__, [&] {
    require_device(deviceId);
    const Handle existing = default_context(deviceId);
    thread_context = existing ? existing : new_context(deviceId);
    ++machine().contexts.at(thread_context).references;
  });
}

aclError aclrtGetDevice(int32_t* deviceId) {
  return call(__func__, [&] {
    require_pointer(deviceId, "deviceId");
    *deviceId = machine().contexts.at(probe_context()).device;
  });
}

aclError aclrtResetDevice(int32_t deviceId) {
  return call(__func__, [&] {
    require_device(deviceId);
    const Handle context = default_context(deviceId);
    if (!context) violate("double_destroy", kNoContext, "the device is not set");
    if (thread_context == context) thread_context = nullptr;
    if (--machine().contexts.at(context).references > 0) return;
    uint64_t left = destroy_context(context);
    auto& allocations = machine().allocations;
    for (auto next = allocations.begin(); next != allocations.end();) {
      const auto entry = next++;
      if (entry->second.device != deviceId) continue;
      free_allocation(entry->first);
      ++left;
    }
    if (left)
      violate("leak", kBadRuntimeParameter, "the device still had streams, graphs or memory");
  });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
  return call(__func__, [&] {
    require_pointer(context, "context");
    require_device(deviceId);
    thread_context = *context = new_context(deviceId);
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return call_regardless(__func__, [&] {
    if (find_live(machine().contexts, context, Kind::kContext, kNoContext, "double_destroy")
            .references > 0) {
      violate("bad_argument", kBadRuntimeParameter, "a default context cannot be destroyed");
    }
    if (destroy_context(context))
      violate("leak", kBadRuntimeParameter, "it still had streams or graphs");
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return call(__func__, [&] {
    find_live(machine().contexts, context, Kind::kContext, kNoContext);
    thread_context = context;
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return call(__func__, [&] {
    require_pointer(context, "context");
    if (!thread_has_context()) refuse("", kNoContext);  // CANN leaves no message about this.
    *context = const_cast<void*>(thread_context);
  });
}

aclError aclrtSetSysParamOpt(aclSysParamOpt opt, int64_t value) {
  return call(__func__, [&] {
    check_option(opt, value);
    check_no_other_thread_is_launching("aclrtSetSysParamOpt", std::this_thread::get_id(), true);
    machine().deterministic = value;
  });
}

aclError aclrtGetSysParamOpt(aclSysParamOpt opt, int64_t* value) {
  return call(__func__, [&] {
    require_pointer(value, "value");
    check_option(opt);
    *value = machine().deterministic;
  });
}

aclError aclrtCtxSetSysParamOpt(aclSysParamOpt opt, int64_t value) {
  return call(__func__, [&] {
    check_option(opt, value);
    machine().contexts.at(current_context()).deterministic = value;
  });
}

aclError aclrtCtxGetSysParamOpt(aclSysParamOpt opt, int64_t* value) {
  return call(__func__, [&] {
    require_pointer(value, "value");
    check_option(opt);
    const auto& option = machine().contexts.at(current_context()).deterministic;
    require(option.has_value(), "the option was never set in this context", kBadRuntimeParameter);
    *value = *option;
  });
}
