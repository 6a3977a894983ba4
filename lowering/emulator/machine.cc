// What every CANN call goes through: configuration, handles, the log, failures and error text.
#include "emulator/machine.h"

#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

namespace emulator {
namespace {

constexpr size_t kCallsKept = 65536;
constexpr size_t kViolationsKept = 1024;
constexpr uint64_t kDefaultMemory = uint64_t{32} << 30;
constexpr std::chrono::seconds kDefaultPatience{120};  // as HCCL_CONNECT_TIMEOUT

// A handle is [prefix | serial | kind | 0000]. No host has memory at such an address.
constexpr uintptr_t kHandlePrefix = uintptr_t{0x30} << 48;
uint64_t last_serial = 0;

// Plain arrays, because CANN may be called after a thread's destructors have run.
thread_local char unread_errors[2048];
thread_local char returned_errors[sizeof unread_errors];

const char* kind_name(Kind kind) {
  static const char* const names[] = {"tensor",      "scalar",      "int array", "bool array",
                                      "tensor list", "scalar list", "executor",  "stream",
                                      "event",       "context",     "graph",     "communicator"};
  return names[static_cast<int>(kind)];
}

std::optional<Chip> chip_of(const std::string& soc) {
  const auto starts = [&](const char* prefix) { return soc.rfind(prefix, 0) == 0; };
  if (starts("Ascend950") || starts("Ascend350") || starts("Ascend910_95")) return Chip::k950;
  if (starts("Ascend910_93")) return Chip::kA3;
  if (starts("Ascend910B") && soc != "Ascend910B") return Chip::kA2;
  if (starts("Ascend910")) return Chip::k910;
  if (starts("Ascend310P")) return Chip::k310P;
  if (starts("Ascend310B")) return Chip::k310B;
  return std::nullopt;
}

// Unread messages pile up, as CANN's do. When the buffer is full the old ones go.
void append_error_text(const char* function, const std::string& message) {
  size_t used = std::strlen(unread_errors);
  if (used + std::strlen(function) + message.size() + 16 > sizeof unread_errors) used = 0;
  std::snprintf(unread_errors + used, sizeof unread_errors - used, "%s[emulator] %s: %s",
                used ? "\n" : "", function, message.c_str());
}

void log_call(const char* function) {
  Records& records = machine().records;
  ++records.counts[function];
  if (records.calls.size() == kCallsKept) records.calls.pop_front();
  records.calls.push_back(function);
}

int guarded(const char* function, const std::function<void()>& body) {
  try {
    body();
    return 0;
  } catch (const Error& error) {
    if (error.violation) record_violation(error.violation, function, error.message);
    if (!error.message.empty()) append_error_text(function, error.message);
    return error.status;
  } catch (const std::bad_alloc&) {
    append_error_text(function, "the host is out of memory");
    return kOutOfMemory;
  } catch (const std::exception& error) {
    append_error_text(function, error.what());
    return kInnerError;
  }
}

int dispatch(const char* function, const std::function<void()>& body, bool regardless) {
  const Lock lock(machine().mutex);
  log_call(function);
  if (machine().is_forked) {
    record_violation("forked", function, "CANN's threads and devices belong to the parent process");
    return kInnerError;
  }
  if (machine().lacks_operator_package && std::strstr(function, "GetWorkspaceSize")) {
    append_error_text(function, "no operator package was found");
    return kInnerNull;
  }
  const int planned = take_planned_failure(function);
  if (planned == 0) return guarded(function, body);
  if (regardless) guarded(function, body);
  append_error_text(function, "injected failure");
  return planned;
}

}  // namespace

int take_planned_failure(const char* function) {
  auto& planned = machine().planned_failures;
  int status = 0;
  for (auto failure = planned.begin(); failure != planned.end();) {
    // Several failures planned for one name take its calls in turn.
    const bool counts = failure->function.empty() || (status == 0 && failure->function == function);
    if (counts && --failure->calls_left == 0) {
      status = failure->status;
      failure = planned.erase(failure);
    } else {
      ++failure;
    }
  }
  return status;
}

void MachineMutex::lock() {
  mutex_.lock();
  ++depth_;
}

void MachineMutex::unlock() {
  --depth_;
  mutex_.unlock();
}

void MachineMutex::pause() {
  const int depth = depth_;
  for (int i = 1; i < depth; ++i) unlock();
  changed_.wait_for(*this, std::chrono::milliseconds(20));
  for (int i = 1; i < depth; ++i) lock();
}

// Never destroyed: threads and other libraries' destructors may call in during exit.
Machine& machine() {
  static Machine* const instance = new Machine;
  return *instance;
}

void Machine::configure_from_environment() {
  const auto variable = [](const char* name, const char* otherwise) -> std::string {
    const char* value = std::getenv(name);
    return value && *value ? value : otherwise;
  };
  const std::string name = variable("JAX_ACLNN_EMULATOR_SOC", "Ascend910B1");
  const std::string devices = variable("JAX_ACLNN_EMULATOR_DEVICES", "1");
  environment_problem.clear();
  if (!chip_of(name)) {
    environment_problem = "JAX_ACLNN_EMULATOR_SOC is \"" + name +
                          "\", which is not the full name of a chip, such as Ascend910B1";
  } else if (devices.size() > 4 || devices.find_first_not_of("0123456789") != devices.npos) {
    environment_problem = "JAX_ACLNN_EMULATOR_DEVICES is \"" + devices +
                          "\", which is not a count of at most four digits, such as 2";
  }
  set_soc(name);
  device_count = environment_problem.empty() ? std::stoi(devices) : 0;
  memory_per_device = kDefaultMemory;
  patience = kDefaultPatience;
}

void Machine::set_soc(const std::string& name) {
  // aclrtGetSocName's callers may keep the pointer for ever.
  static auto* const names = new std::set<std::string>;
  soc = names->insert(name).first->c_str();
  chip = chip_of(name).value_or(Chip::kA2);
}

void Machine::start_release(Release next) {
  release = next;
  deterministic = 0;
  for (auto& [handle, context] : contexts) context = {context.device, context.references};
  deterministic_at_first_use.clear();
}

Release cann_release() {
  const Lock lock(machine().mutex);
  return machine().release;
}

int call(const char* function, const std::function<void()>& body) {
  return dispatch(function, body, false);
}

int call_regardless(const char* function, const std::function<void()>& body) {
  return dispatch(function, body, true);
}

void refuse(const std::string& message, int status) { throw Error{status, message}; }

void device_fault(const std::string& message) { violate("device_fault", kDeviceFault, message); }

void violate(const char* kind, int status, const std::string& message) {
  throw Error{status, message, kind};
}

void require_pointer(const void* pointer, const char* name, int status) {
  if (!pointer) violate("bad_argument", status, std::string(name) + " is NULL");
}

void record_violation(const char* kind, const char* function, const std::string& message) {
  Records& records = machine().records;
  ++records.violation_count;
  if (records.violations.size() < kViolationsKept) {
    records.violations.push_back({kind, function, message});
  }
}

void* new_handle(Kind kind) {
  return reinterpret_cast<void*>(kHandlePrefix | ++last_serial << 8 |
                                 static_cast<uintptr_t>(kind) << 4);
}

bool has_kind(Handle handle, Kind kind) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(handle) - kHandlePrefix;
  return (bits >> 8) <= last_serial && (bits & 0xFF) == static_cast<uintptr_t>(kind) << 4;
}

void bad_handle(Handle handle, Kind kind, const char* if_stale, int status) {
  const std::string address = hex(reinterpret_cast<uintptr_t>(handle));
  const std::string name = kind_name(kind);
  if (!has_kind(handle, kind)) violate("unknown_handle", status, address + " is no " + name);
  violate(if_stale, status,
          name + " " + address + " was already " +
              (kind == Kind::kExecutor ? "run or destroyed" : "destroyed"));
}

std::string hex(uintptr_t address) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%llx", static_cast<unsigned long long>(address));
  return text;
}

std::vector<std::pair<const char*, uint64_t>> live_resources() {
  const Machine& m = machine();
  uint64_t bytes = 0, streams = 0, tasks = 0, contexts = 0;
  for (const auto& entry : m.allocations) bytes += entry.second.bytes;
  for (const auto& [handle, stream] : m.streams) {
    streams += has_kind(handle, Kind::kStream);
    tasks += stream->queue.size();
  }
  for (const auto& entry : m.contexts) contexts += entry.second.references == 0;
  return {{"allocations", m.allocations.size()},
          {"device_bytes", bytes},
          {"host_allocations", m.pinned.size()},
          {"descriptors", m.descriptors.size()},
          {"executors", m.executors.size()},
          {"streams", streams},
          {"events", m.events.size()},
          {"graphs", m.graphs.size()},
          {"communicators", m.communicators.size()},
          {"captured_collectives", captured_collectives()},
          {"contexts", contexts},
          {"queued_tasks", tasks}};
}

uint64_t report_leaks(const char* function) {
  uint64_t total = 0;
  for (const auto& [kind, count] : live_resources()) {
    if (count == 0 || std::strcmp(kind, "device_bytes") == 0) continue;
    record_violation("leak", function, std::string(kind) + " still held: " + std::to_string(count));
    total += count;
  }
  return total;
}

void with_default_float_mode(const std::function<void()>& body) {
  struct Saved {
    Saved() { std::fegetenv(&mode); }
    ~Saved() { std::fesetenv(&mode); }
    std::fenv_t mode;
  } saved;
  std::fesetenv(FE_DFL_ENV);
  body();
}

}  // namespace emulator

const char* aclGetRecentErrMsg() {
  using namespace emulator;
  const Lock lock(machine().mutex);
  ++machine().records.driver_queries;
  if (!unread_errors[0]) return nullptr;
  std::strcpy(returned_errors, unread_errors);
  unread_errors[0] = '\0';
  return returned_errors;
}
