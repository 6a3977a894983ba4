#include "handler/trace.h"

#include <atomic>
#include <map>
#include <mutex>

#include "handler/text.h"

namespace jax_aclnn {
namespace {

struct Traces {
  std::atomic<bool> any_open{false};
  std::mutex mutex;
  std::map<uint64_t, std::string> records;  // For each open trace, separated by commas.
  uint64_t last_id = 0;
};

// Never destroyed, because XLA's threads may outlive static destructors.
Traces& AllTraces() {
  static Traces& traces = *new Traces;
  return traces;
}

void Append(std::string& items, const std::string& item) {
  if (!items.empty()) items += ',';
  items += item;
}

std::string FormatRecord(const Call& call, const Outcome& outcome, std::chrono::nanoseconds time) {
  std::string inputs, outputs;
  const auto add = [&](const std::string& name, const Tensor& tensor) {
    Append(tensor.buffer->is_result ? outputs : inputs,
           "{\"name\":" + JsonString(name) +
               ",\"dtype\":" + JsonString(tensor.buffer->dtype->name) +
               ",\"shape\":" + FormatShape(tensor.shape) + '}');
  };
  for (const Parameter& parameter : call.parameters) {
    const std::string name(parameter.name);
    if (const auto* tensor = std::get_if<Tensor>(&parameter.value)) add(name, *tensor);
    if (const auto* list = std::get_if<std::vector<Tensor>>(&parameter.value)) {
      for (size_t i = 0; i < list->size(); ++i)
        add(name + '[' + std::to_string(i) + ']', (*list)[i]);
    }
  }
  return "{\"kernel\":" + JsonString(call.attributes.kernel) +
         ",\"library\":" + JsonString(call.attributes.library) +
         ",\"device\":" + std::to_string(outcome.device) + ",\"inputs\":[" + inputs +
         "],\"outputs\":[" + outputs +
         "],\"workspace_bytes\":" + std::to_string(outcome.workspace_bytes) +
         ",\"seconds\":" + std::to_string(time.count()) + "e-9" +
         ",\"deterministic\":" + (call.attributes.deterministic ? "true" : "false") + '}';
}

}  // namespace

uint64_t BeginTrace() {
  Traces& traces = AllTraces();
  std::lock_guard lock(traces.mutex);
  traces.records.try_emplace(++traces.last_id);
  traces.any_open = true;
  return traces.last_id;
}

std::string EndTrace(uint64_t id) {
  Traces& traces = AllTraces();
  std::lock_guard lock(traces.mutex);
  const auto trace = traces.records.extract(id);
  traces.any_open = !traces.records.empty();
  return trace ? '[' + trace.mapped() + ']' : "[]";
}

void RecordLaunch(const Call& call, const Outcome& outcome,
                  std::chrono::steady_clock::time_point start) {
  Traces& traces = AllTraces();
  if (!traces.any_open) return;
  const std::string record = FormatRecord(call, outcome, std::chrono::steady_clock::now() - start);
  std::lock_guard lock(traces.mutex);
  for (auto& [id, records] : traces.records) Append(records, record);
}

}  // namespace jax_aclnn
