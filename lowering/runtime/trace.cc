#include "runtime/trace.h"

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

namespace jax_aclnn {
namespace {

struct Traces {
  std::atomic<bool> any_open{false};
  std::mutex mutex;
  std::map<uint64_t, Trace> open;
  uint64_t last_id = 0;
};

// Never destroyed, because XLA's threads may outlive static destructors.
Traces& AllTraces() {
  static Traces& traces = *new Traces;
  return traces;
}

thread_local bool is_untraced = false;

}  // namespace

Untraced::Untraced() : was_untraced_(std::exchange(is_untraced, true)) {}
Untraced::~Untraced() { is_untraced = was_untraced_; }

uint64_t BeginTrace() {
  Traces& traces = AllTraces();
  std::lock_guard lock(traces.mutex);
  traces.open.try_emplace(++traces.last_id);
  traces.any_open = true;
  return traces.last_id;
}

Trace EndTrace(uint64_t id) {
  Traces& traces = AllTraces();
  std::lock_guard lock(traces.mutex);
  auto trace = traces.open.extract(id);
  traces.any_open = !traces.open.empty();
  return trace ? std::move(trace.mapped()) : Trace();
}

bool IsTracing() { return AllTraces().any_open && !is_untraced; }

void RecordLaunch(const Launch& launch, const Outcome& outcome) {
  Traces& traces = AllTraces();
  if (!IsTracing()) return;
  std::lock_guard lock(traces.mutex);
  for (auto& [id, trace] : traces.open) trace.launches.push_back({launch, outcome});
}

void RecordTransfer(uint64_t bytes_to_device, uint64_t bytes_to_host) {
  Traces& traces = AllTraces();
  if (!IsTracing()) return;
  std::lock_guard lock(traces.mutex);
  for (auto& [id, trace] : traces.open) {
    trace.bytes_to_device += bytes_to_device;
    trace.bytes_to_host += bytes_to_host;
  }
}

}  // namespace jax_aclnn
