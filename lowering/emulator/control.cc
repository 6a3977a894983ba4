#include "emulator/control.h"

#include <cstdio>
#include <cstring>

#include "emulator/machine.h"

using namespace emulator;

namespace {

std::string quote(std::string_view text) {
  std::string json = "\"";
  for (char c : text) {
    char escaped[8];
    std::snprintf(escaped, sizeof escaped, "\\u%04x", static_cast<unsigned char>(c));
    const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
    json += plain ? std::string(1, c) : escaped;
  }
  return json + '"';
}

std::string field(std::string_view name, const std::string& json) {
  return quote(name) + ':' + json;
}

template <class Items, class Format>
std::string join(const Items& items, Format format) {
  std::string json;
  for (const auto& item : items) json += (json.empty() ? "" : ",") + format(item);
  return json;
}

std::string object(std::initializer_list<std::string> fields) {
  return '{' + join(fields, [](const std::string& json) { return json; }) + '}';
}

template <class Counts>
std::string counts_object(const Counts& counts) {
  const auto format = [](const auto& entry) {
    return field(entry.first, std::to_string(entry.second));
  };
  return '{' + join(counts, format) + '}';
}

const char* keep(std::string json) {
  thread_local std::string kept;
  kept = std::move(json);
  return kept.c_str();
}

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
  m->streams.clear();
  m->events.clear();
  m->allocations.clear();
  m->memory_in_use.clear();
  m->pinned.clear();
  m->descriptors.clear();
  m->executors.clear();
  for (auto entry = m->contexts.begin(); entry != m->contexts.end();) {
    entry->second.deterministic.reset();
    entry = entry->second.references ? std::next(entry) : m->contexts.erase(entry);
  }
  m->deterministic = 0;
  m->planned_failures.clear();
  m->records = {};
  m->configure_from_environment();
}

void jax_aclnn_emulator_set_soc(const char* name) { Locked()->set_soc(name ? name : ""); }
void jax_aclnn_emulator_set_device_count(uint32_t count) { Locked()->device_count = count; }
void jax_aclnn_emulator_set_memory(uint64_t bytes) { Locked()->memory_per_device = bytes; }

const char* jax_aclnn_emulator_configuration() {
  const Locked m;
  return keep(
      object({field("soc", quote(m->soc)), field("devices", std::to_string(m->device_count)),
              field("memory", std::to_string(m->memory_per_device))}));
}

void jax_aclnn_emulator_fail_call(uint64_t nth_from_now, int status) {
  Locked()->planned_failures.push_back({"", nth_from_now, status});
}

void jax_aclnn_emulator_fail_next(const char* function, int status) {
  Locked()->planned_failures.push_back({function ? function : "", 1, status});
}

uint64_t jax_aclnn_emulator_cancel_failures() {
  const Locked m;
  const uint64_t unfired = m->planned_failures.size();
  m->planned_failures.clear();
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
  return keep(counts_object(Locked()->records.counts));
}

const char* jax_aclnn_emulator_calls() {
  return keep('[' + join(Locked()->records.calls, quote) + ']');
}

const char* jax_aclnn_emulator_launches() {
  const auto format = [](const Launch& launch) {
    return object({field("kernel", quote(launch.kernel)),
                   field("device", std::to_string(launch.device)),
                   field("workspace_bytes", std::to_string(launch.workspace_bytes)),
                   field("process_deterministic", std::to_string(launch.process_deterministic)),
                   field("context_deterministic", std::to_string(launch.context_deterministic))});
  };
  return keep('[' + join(Locked()->records.launches, format) + ']');
}

uint64_t jax_aclnn_emulator_violation_count() { return Locked()->records.violation_count; }

const char* jax_aclnn_emulator_violations() {
  const auto format = [](const Violation& violation) {
    return object({field("kind", quote(violation.kind)),
                   field("function", quote(violation.function)),
                   field("message", quote(violation.message))});
  };
  return keep('[' + join(Locked()->records.violations, format) + ']');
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
  return keep(counts_object(live_resources()));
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
  for (const auto& entry : m->streams) run_until(*entry.second, entry.second->queued);
}

const char* jax_aclnn_emulator_kernels() {
  const auto parameter = [](const auto& typed) {
    return '[' + quote(typed.first) + ',' + quote(typed.second) + ']';
  };
  const auto kernel = [&](const auto& entry) {
    return field(entry.first, '[' + join(entry.second, parameter) + ']');
  };
  return keep('{' + join(Locked()->signatures, kernel) + '}');
}
