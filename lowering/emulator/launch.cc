// Phase 2: checking a launch and queueing it.
#include <algorithm>
#include <cstring>

#include "emulator/mspti.h"

namespace emulator {
namespace {

constexpr size_t kLaunchesKept = 4096;
constexpr size_t kPlansKept = 10000;
constexpr uint64_t kWorkspaceAlignment = 64;

void check_workspace(const Executor& executor, uintptr_t address, uint64_t size) {
  const uint64_t needed = executor.launch.workspace_bytes;
  if (size > 0 && address == 0) violate("short_workspace", kParamNull, "workspace is NULL");
  if (size < needed) {
    violate("short_workspace", kParamInvalid,
            "workspaceSize is " + std::to_string(size) + ", but phase 1 asked for " +
                std::to_string(needed));
  }
  if (size == 0) return;
  if (address % kWorkspaceAlignment) {
    violate("misaligned", kParamInvalid, "workspace must be 64-byte aligned");
  }
  const auto& [base, allocation] = find_allocation(address, 1, kParamInvalid);
  if (allocation.bytes - (address - base) < size) {
    violate("short_workspace", kParamInvalid, "less than workspaceSize is allocated");
  }
  for (const Range& tensor : executor.ranges) {
    if (overlap(tensor, {address, size, true})) {
      violate("overlap", kParamInvalid, "workspace overlaps a tensor");
    }
  }
}

// Real kernels move whole 32-byte blocks, and may run one block past a tensor's end. Views of
// one buffer may touch, as PyTorch's slices do.
void check_padding(std::vector<Range> ranges) {
  std::sort(ranges.begin(), ranges.end(),
            [](const Range& a, const Range& b) { return a.begin < b.begin; });
  uintptr_t end = 0, padded_end = 0, storage = 0;
  for (const Range& range : ranges) {
    const bool is_new_piece = !range.storage || range.storage != storage;
    storage = range.storage;
    if (is_new_piece && is_device_address(range.begin) && range.begin >= end &&
        range.begin < padded_end) {
      violate("missing_padding", kParamInvalid,
              hex(range.begin) + " lies in the padding of the piece before it");
    }
    end = std::max(end, range.end());
    padded_end = std::max(padded_end, range.begin + padded_size(range.bytes));
  }
}

// Pooled memory may still hold an earlier call's answer, which would hide an unwritten output.
void poison_outputs(const std::vector<Range>& ranges) {
  std::vector<Range> read;
  for (const Range& range : ranges) {
    if (!range.written) read.push_back(range);
  }
  for (const Range& range : ranges) {
    unsigned char* bytes = task_bytes(range.begin, range.bytes);
    const auto is_read = [&](const Range& other) { return overlap(range, other); };
    if (range.written && std::none_of(read.begin(), read.end(), is_read)) {
      std::memset(bytes, kPoison, range.bytes);
    }
  }
}

// Kernels of these families, aclnnMseLoss among them, work out their plans in variables of the
// process.
bool may_plan_in_globals(std::string_view function) {
  for (const char* family : {"Loss", "Norm", "Conv", "Pool"}) {
    if (function.find(family) != function.npos) return true;
  }
  return false;
}

// The next hazard gives no error on a chip, so it is recorded and the launch goes on.
// A reducing kernel holds some of the cores while it waits for the rest. So may another.
void check_no_other_stream_runs_kernels(const char* kernel, const Stream& stream) {
  for (const auto& [handle, other] : machine().streams) {
    if (other.get() == &stream || other->device != stream.device) continue;
    if (other->finished >= other->last_kernel) continue;
    const auto wait = stream.waits_for.find(other);
    if (wait != stream.waits_for.end() && wait->second >= other->last_kernel) continue;
    return record_violation("concurrent_kernels", kernel,
                            "a kernel on another stream of this device may run at the same time");
  }
}

// Which option counts, and when it is read, depends on the release and on the kind of kernel.
bool runs_deterministically(const Executor& executor) {
  Machine& m = machine();
  const Launch& launch = executor.launch;
  const auto at_first_use = [&](const std::string& key) {
    return m.deterministic_at_first_use.try_emplace(key, launch.context_deterministic)
        .first->second;
  };
  if (executor.generated) {
    return m.release < Release::k9_1 ? at_first_use("any generated kernel")
                                     : launch.context_deterministic;
  }
  return m.release == Release::k8_5 ? at_first_use(launch.kernel) : launch.process_deterministic;
}

void launch(const char* kernel, Executor executor, uintptr_t workspace, uint64_t size,
            aclrtStream stream) {
  Machine& m = machine();
  if (executor.phase1 != kernel + std::string("GetWorkspaceSize")) {
    violate("bad_argument", kParamInvalid, "the executor is from " + std::string(executor.phase1));
  }
  Stream& queue = *find_stream(stream);
  if (queue.device != executor.launch.device) {
    violate("wrong_device", kParamInvalid, "phase 1 ran on another device");
  }
  for (const auto& [handle, kind] : executor.descriptors) {
    find_live(m.descriptors, handle, kind, kParamInvalid);
  }
  check_workspace(executor, workspace, size);
  std::vector<Range>& ranges = executor.ranges;
  if (size > 0) ranges.push_back({workspace, size, true});
  check_padding(ranges);
  if (m.executors.size() > 1) {
    check_no_other_thread_is_launching(kernel, executor.planned_by, may_plan_in_globals(kernel));
  }
  auto work = [kernel, ranges, steps = std::move(executor.steps)] {
    poison_outputs(ranges);
    fault_if_planned(kernel);
    for (const auto& step : steps) step();
  };
  enqueue(queue, {kernel, ranges, timed_kernel(kernel, queue, std::move(work))});
  if (m.records.plan_keys.size() < kPlansKept) {
    m.records.plan_keys.insert(std::hash<std::string>()(kernel + executor.key));
  }
  executor.launch.kernel = kernel;
  executor.launch.deterministic = runs_deterministically(executor);
  record_launches(kernel, queue, {executor.launch});
  if (executor.synchronizes) synchronize(queue);
}

}  // namespace

void fault_if_planned(const char* kernel) {
  auto& planned = machine().planned_faults;
  if (planned.empty()) return;
  const auto fault = planned.find({kernel, *running_device()});
  if (fault == planned.end()) return;
  planned.erase(fault);
  throw Error{kDeviceFault, "injected fault", nullptr, true};
}

void check_no_other_thread_is_launching(const char* function, std::thread::id own,
                                        bool disturbs_any) {
  for (const auto& [handle, other] : machine().executors) {
    if (other.planned_by == own || !(disturbs_any || may_plan_in_globals(other.phase1))) continue;
    return record_violation("overlapping_launches", function,
                            "another thread is between the phases of " + std::string(other.phase1));
  }
}

void record_launches(const char* function, Stream& stream, const std::vector<Launch>& launches) {
  if (launches.empty()) return;
  if (stream.capture) {
    std::vector<Launch>& captured = stream.capture->launches;
    check_alone_in_capture(stream, &captured, "concurrent_kernels", function);
    captured.insert(captured.end(), launches.begin(), launches.end());
    return;
  }
  check_no_other_stream_runs_kernels(function, stream);
  stream.last_kernel = stream.queued;
  std::deque<Launch>& log = machine().records.launches;
  log.insert(log.end(), launches.begin(), launches.end());
  while (log.size() > kLaunchesKept) log.pop_front();
}

aclnnStatus detail::phase2(const char* kernel, void* workspace, uint64_t workspace_size,
                           aclOpExecutor* handle, aclrtStream stream) {
  auto& executors = machine().executors;
  const Lock lock(machine().mutex);
  bool survives = false;
  const aclnnStatus status = call(kernel, [&] {
    require_pointer(handle, "executor", kParamNull);
    Executor& executor =
        find_live(executors, handle, Kind::kExecutor, kInnerError, "executor_reuse");
    const auto address = reinterpret_cast<uintptr_t>(workspace);
    // CANN does not release a generated executor when it rejects the workspace.
    survives = executor.generated;
    if (survives) check_workspace(executor, address, workspace_size);
    survives = false;
    launch(kernel, std::move(executor), address, workspace_size, stream);
  });
  if (!survives) executors.erase(handle);
  return status;
}

}  // namespace emulator

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  using namespace emulator;
  return call_regardless(__func__, [&] {
    require_pointer(executor, "executor", kInnerNull);
    find_live(machine().executors, executor, Kind::kExecutor, kInnerError, "double_destroy");
    machine().executors.erase(executor);
  });
}
