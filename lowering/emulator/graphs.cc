// Capturing a stream's work into a graph, and replaying it.
#include <algorithm>
#include <cstring>
#include <utility>

#include "emulator/machine.h"

namespace emulator {
namespace {

// A graph keeps its tasks in streams of its own, with 32 places of each in reserve. A chip may
// need several tasks for one aclnn call, and so more streams than this counts.
constexpr size_t kTasksPerStream = kQueueDepth - 32;
constexpr int kStreamUnjoined = 107025;

[[noreturn]] void invalidate(Graph& graph, int status, const std::string& message) {
  graph.invalidated = true;
  violate("illegal_in_capture", status, message);
}

std::shared_ptr<Graph> find_graph(aclmdlRI handle, const char* if_stale) {
  const Handle context = current_context();
  const auto graph =
      find_live(machine().graphs, handle, Kind::kGraph, kBadRuntimeParameter, if_stale);
  if (graph->context != context) {
    violate("wrong_context", kGraphOfOtherContext, "the graph belongs to another context");
  }
  return graph;
}

// A host that reads too early must not find an earlier replay's answer.
void poison_host_outputs(const std::vector<Range>& ranges) {
  for (const Range& range : ranges) {
    if (!range.written || is_device_address(range.begin) || conflicting_task(range)) continue;
    const auto is_read = [&](const Range& other) {
      return !other.written && overlap(range, other);
    };
    if (std::none_of(ranges.begin(), ranges.end(), is_read)) {
      std::memset(reinterpret_cast<void*>(range.begin), kPoison, range.bytes);
    }
  }
}

void replay(const Graph& graph, size_t first, size_t end) {
  if (graph.lost_host_memory) {
    violate("use_after_free", kDeviceFault, "pinned memory that the graph uses was freed");
  }
  for (size_t i = first; i < end; ++i) {
    const Task& task = graph.tasks[i];
    try {
      task.work();
    } catch (Error& error) {
      error.message = std::string(task.function) + ": " + error.message;
      throw;
    }
  }
}

}  // namespace

void take_streams(Graph& graph, size_t count) {
  if (!has_streams_left(graph.device, count)) {
    graph.invalidated = true;
    refuse("the device has no stream left for the graph", kNoStreamLeft);
  }
  graph.streams += count;
}

void capture(Stream& stream, Task task) {
  Graph& graph = *stream.capture;
  require(!graph.invalidated, "an earlier error invalidated the capture", kCaptureInvalidated);
  if (!graph.tasks.empty() && graph.tasks.size() % kTasksPerStream == 0) take_streams(graph, 1);
  note_task(stream, task);
  graph.ranges.insert(graph.ranges.end(), task.ranges.begin(), task.ranges.end());
  graph.tasks.push_back(std::move(task));
}

void forbid_in_capture(const Stream& stream, int status, const char* action) {
  if (!stream.capture) return;
  invalidate(*stream.capture, status, std::string(action) + " is illegal during a capture");
}

void forbid_if_captured(const Event& event) {
  if (!event.captured_in) return;
  invalidate(*event.captured_in, kEventCaptured, "the event was recorded in a capture");
}

void check_synchronous_access(const char* function) {
  const int32_t device = current_device();
  bool disturbs_another_thread = false;
  for (const auto& [handle, graph] : machine().graphs) {
    if (!graph->capturing || graph->device != device) continue;
    const bool is_own = graph->thread == std::this_thread::get_id();
    if (graph->mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL ||
        (is_own && graph->mode == ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL)) {
      invalidate(*graph, kCaptureModeForbids, "the capture's mode forbids synchronous access");
    }
    disturbs_another_thread |= !is_own;
  }
  // CANN lets this through, but users report that it breaks captures.
  if (disturbs_another_thread) {
    record_violation("illegal_in_capture", function, "another thread is capturing on this device");
  }
}

void note_freed_host_memory(const Range& block) {
  for (const auto& entry : machine().graphs) {
    Graph& graph = *entry.second;
    for (const Range& range : graph.ranges) graph.lost_host_memory |= overlap(range, block);
  }
}

}  // namespace emulator

using namespace emulator;

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode) {
  return call(__func__, [&] {
    require(!on(k910 | k310B), "this chip cannot capture", kUnsupported);
    require_pointer(stream, "stream", kBadRuntimeParameter);
    if (mode < ACL_MODEL_RI_CAPTURE_MODE_GLOBAL || mode > ACL_MODEL_RI_CAPTURE_MODE_RELAXED) {
      violate("bad_argument", kBadRuntimeParameter, "mode is no aclmdlRICaptureMode");
    }
    Stream& queue = *find_stream(stream);
    if (queue.capture) violate("illegal_in_capture", kStreamCaptured, "it is already capturing");
    const auto graph = std::make_shared<Graph>();
    graph->context = queue.context;
    graph->device = queue.device;
    graph->mode = mode;
    graph->origin = &queue;
    take_streams(*graph, 1);
    graph->handle = new_handle(Kind::kGraph);
    machine().graphs.emplace(graph->handle, graph);
    queue.capture = graph;
  });
}

// The stream leaves the capture even if this fails, and then there is no graph to destroy.
aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* modelRI) {
  const Lock lock(machine().mutex);
  std::shared_ptr<Graph> graph;
  const aclError status = call_regardless(__func__, [&] {
    require_pointer(stream, "stream", kBadRuntimeParameter);
    require_pointer(modelRI, "modelRI", kBadRuntimeParameter);
    *modelRI = nullptr;
    Stream& origin = *find_stream(stream);
    if (!origin.capture || origin.capture->origin != &origin) {
      violate("bad_argument", kStreamNotCaptured, "the stream has begun no capture");
    }
    const bool is_joined = has_joined_all(origin);
    graph = origin.capture;
    for (const auto& entry : machine().streams) {
      if (entry.second->capture == graph) entry.second->capture = nullptr;
    }
    graph->capturing = false;
    graph->branches.clear();
    if (!is_joined && !graph->invalidated) {
      invalidate(*graph, kStreamUnjoined, "a stream of the capture was not waited for");
    }
    if (graph->mode != ACL_MODEL_RI_CAPTURE_MODE_RELAXED &&
        graph->thread != std::this_thread::get_id()) {
      invalidate(*graph, kCaptureOfOtherThread, "another thread began the capture");
    }
    require(!graph->invalidated, "an earlier error invalidated the capture", kCaptureInvalidated);
  });
  if (status == 0) {
    *modelRI = graph->handle;
  } else if (graph) {
    machine().graphs.erase(graph->handle);
  }
  return status;
}

aclError aclmdlRIExecuteAsync(aclmdlRI modelRI, aclrtStream stream) {
  const char* const function = __func__;
  return call(function, [&] {
    const auto graph = find_graph(modelRI, "use_after_destroy");
    const std::shared_ptr<Stream> queue = find_stream(stream);
    forbid_in_capture(*queue, kStreamCaptured, "a replay");
    if (!graph->lost_host_memory) poison_host_outputs(graph->ranges);
    make_room(*queue);
    // A collective may have to wait, so it divides the replay into tasks.
    const size_t queued_before = queue->queue.size();
    size_t first = 0;
    for (size_t i = 0; i < graph->tasks.size(); ++i) {
      if (!graph->tasks[i].requeue) continue;
      push(*queue, {function, {}, [=] { replay(*graph, first, i); }});
      graph->tasks[i].requeue(*queue);
      first = i + 1;
    }
    push(*queue, {function, graph->ranges, [=] { replay(*graph, first, graph->tasks.size()); }});
    const auto run = std::make_shared<Replay>(Replay{graph});
    for (size_t i = queued_before; i < queue->queue.size(); ++i) queue->queue[i].replay = run;
    graph->replayed_until[queue] = queue->queued;
    record_launches(function, *queue, graph->launches);
  });
}

aclError aclmdlRIDestroy(aclmdlRI modelRI) {
  const char* const function = __func__;
  return call_regardless(function, [&] {
    const auto graph = find_graph(modelRI, "double_destroy");
    if (graph->is_abandoned) {
      violate("use_after_abort", kGraphRunning, "the abort did not stop this graph's replay");
    }
    machine().graphs.erase(modelRI);
    for (const auto& [replayed_on, position] : graph->replayed_until) {
      const auto stream = replayed_on.lock();
      if (!stream || stream->finished >= position) continue;
      // CANN waits for the replay, but gives up after ten seconds and keeps the graph.
      record_violation("missing_synchronisation", function, "a replay has not finished");
      run_until(*stream, position);
    }
  });
}
