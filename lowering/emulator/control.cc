#include "emulator/control.h"

#include <cstring>

#include "base/json.h"
#include "emulator/machine.h"

using namespace emulator;
using jax_aclnn::Json;

namespace {

constexpr std::pair<const char*, Release> kReleases[] = {
    {"8.5.0", Release::k8_5}, {"9.0.0", Release::k9_0}, {"9.1.0", Release::k9_1}};

// The machine, locked until the end of the scope.
struct Locked {
  Machine* operator->() const { return &machine(); }
  const Lock lock{machine().mutex};
};

int access(const void* device, size_t bytes, const std::function<void(void*)>& copy) {
  const Locked m;
  try {
    if (bytes > 0) copy(device_bytes(reinterpret_cast<uintptr_t>(device), bytes, kBadParameter));
    return 0;
  } catch (const Error& error) {
    return error.status;
  }
}

}  // namespace

void jax_aclnn_emulator_reset() {
  const Locked m;
  drop_communicators();
  m->streams.clear();
  m->events.clear();
  m->graphs.clear();
  m->allocations.clear();
  m->memory_in_use.clear();
  m->pinned.clear();
  m->descriptors.clear();
  m->executors.clear();
  for (auto entry = m->contexts.begin(); entry != m->contexts.end();) {
    entry = entry->second.references ? std::next(entry) : m->contexts.erase(entry);
  }
  m->start_release(kDefaultRelease);
  jax_aclnn_emulator_cancel_failures();
  m->abandoned.clear();
  m->records = {};
  m->configure_from_environment();
}

void jax_aclnn_emulator_set_soc(const char* name) { Locked()->set_soc(name ? name : ""); }
void jax_aclnn_emulator_set_device_count(uint32_t count) { Locked()->device_count = count; }
void jax_aclnn_emulator_set_memory(uint64_t bytes) { Locked()->memory_per_device = bytes; }

void jax_aclnn_emulator_set_patience(uint32_t milliseconds) {
  Locked()->patience = std::chrono::milliseconds(milliseconds);
}

int jax_aclnn_emulator_set_release(const char* name) {
  for (const auto& [known, release] : kReleases) {
    if (!name || std::strcmp(name, known) != 0) continue;
    const Locked m;
    if (release != m->release) m->start_release(release);
    return 0;
  }
  return kBadParameter;
}

const char* jax_aclnn_emulator_configuration() {
  const Locked m;
  return Json::Object({{"soc", m->soc},
                       {"devices", m->device_count},
                       {"memory", m->memory_per_device},
                       {"patience_ms", m->patience.count()},
                       {"cann", kReleases[static_cast<int>(m->release)].first}})
      .Keep();
}

const char* jax_aclnn_emulator_check_environment() {
  thread_local std::string problem;
  const Locked m;
  if (!m->environment_problem.empty()) m->configure_from_environment();
  problem = m->environment_problem;
  return problem.empty() ? nullptr : problem.c_str();
}

void jax_aclnn_emulator_fail_call(uint64_t nth_from_now, int status) {
  Locked()->planned_failures.push_back({"", nth_from_now, status});
}

void jax_aclnn_emulator_fail_next(const char* function, int status) {
  Locked()->planned_failures.push_back({function ? function : "", 1, status});
}

void jax_aclnn_emulator_fault_next(const char* kernel, int32_t device) {
  Locked()->planned_faults.emplace(kernel ? kernel : "", device);
}

void jax_aclnn_emulator_exhaust_memory(uint64_t nth_from_now, int32_t device) {
  Locked()->allocations_until_full[device] = nth_from_now;
}

uint64_t jax_aclnn_emulator_cancel_failures() {
  const Locked m;
  uint64_t unfired = m->planned_failures.size() + m->planned_faults.size();
  for (const auto& [device, left] : m->allocations_until_full) unfired += left > 0;
  m->planned_failures.clear();
  m->planned_faults.clear();
  m->allocations_until_full.clear();
  return unfired;
}

uint64_t jax_aclnn_emulator_call_count(const char* function) {
  const Locked m;
  uint64_t total = 0;
  for (const auto& [name, count] : m->records.counts) {
    if (!function || name == function) total += count;
  }
  return total;
}

const char* jax_aclnn_emulator_call_counts() {
  return Json::Object(Locked()->records.counts).Keep();
}

const char* jax_aclnn_emulator_calls() { return Json::Array(Locked()->records.calls).Keep(); }

uint64_t jax_aclnn_emulator_driver_queries() { return Locked()->records.driver_queries; }

uint64_t jax_aclnn_emulator_plan_count() { return Locked()->records.plan_keys.size(); }

const char* jax_aclnn_emulator_launches() {
  const auto convert = [](const Launch& launch) {
    return Json::Object({{"kernel", launch.kernel},
                         {"device", launch.device},
                         {"deterministic", launch.deterministic},
                         {"workspace_bytes", launch.workspace_bytes},
                         {"process_deterministic", launch.process_deterministic},
                         {"context_deterministic", launch.context_deterministic}});
  };
  return Json::Array(Locked()->records.launches, convert).Keep();
}

const char* jax_aclnn_emulator_collectives() {
  const auto convert = [](const CollectiveRecord& record) {
    return Json::Object({{"function", record.function},
                         {"device", record.device},
                         {"devices", Json::Array(record.devices)},
                         {"dtype", record.dtype},
                         {"reduction", Json::StringOrNull(record.reduction)},
                         {"sent_bytes", record.sent_bytes},
                         {"received_bytes", record.received_bytes}});
  };
  return Json::Array(Locked()->records.collectives, convert).Keep();
}

uint64_t jax_aclnn_emulator_violation_count() { return Locked()->records.violation_count; }

const char* jax_aclnn_emulator_violations() {
  const auto convert = [](const Violation& violation) {
    return Json::Object({{"kind", violation.kind},
                         {"function", violation.function},
                         {"message", violation.message}});
  };
  return Json::Array(Locked()->records.violations, convert).Keep();
}

void jax_aclnn_emulator_clear_records() { Locked()->records = {}; }

int64_t jax_aclnn_emulator_live(const char* kind) {
  const Locked m;
  for (const auto& [name, count] : live_resources()) {
    if (kind && std::strcmp(name, kind) == 0) return static_cast<int64_t>(count);
  }
  return -1;
}

const char* jax_aclnn_emulator_resources() {
  const Locked m;
  return Json::Object(live_resources()).Keep();
}

uint64_t jax_aclnn_emulator_check_leaks() {
  const Locked m;
  return report_leaks(__func__);
}

int jax_aclnn_emulator_read(void* host, const void* device, size_t bytes) {
  return access(device, bytes, [&](void* contents) { std::memcpy(host, contents, bytes); });
}

int jax_aclnn_emulator_write(void* device, const void* host, size_t bytes) {
  return access(device, bytes, [&](void* contents) { std::memcpy(contents, host, bytes); });
}

void jax_aclnn_emulator_drain() {
  const Locked m;
  for (const auto& entry : m->streams) advance(*entry.second, entry.second->queued);
}

const char* jax_aclnn_emulator_kernels() {
  const auto parameter = [](const auto& typed) {
    return Json::Array(std::vector<std::string>{typed.c_type, typed.name});
  };
  const auto parameters = [&](const auto& signature) { return Json::Array(signature, parameter); };
  return Json::Object(Locked()->signatures, parameters).Keep();
}

const char* jax_aclnn_emulator_kernel_outputs() {
  const auto outputs = [](const auto& signature) {
    std::vector<std::string> names;
    for (const auto& parameter : signature) {
      if (parameter.is_output) names.push_back(parameter.name);
    }
    return Json::Array(names);
  };
  return Json::Object(Locked()->signatures, outputs).Keep();
}
