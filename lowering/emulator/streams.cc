// Streams and events. Work runs as late as it can, so a missing wait fails every time.
#include <algorithm>
#include <utility>

#include "emulator/machine.h"

namespace emulator {
namespace {

constexpr size_t kStreamsPerDevice = 1984;

thread_local const Stream* running_stream = nullptr;

std::optional<Error> run_task(const Task& task) {
  try {
    with_default_float_mode(task.work);
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error{kDeviceFault, error.what()};
  }
}

bool is_skipped(const Stream& stream, const Task& task) {
  const auto context = machine().contexts.find(stream.context);
  const bool has_stopped = context != machine().contexts.end() && context->second.failure;
  return has_stopped || (task.replay && task.replay->has_failed);
}

// A stream carries on after a fault, and keeps the first one for the next synchronisation. A replay
// does not: the rest of it never runs. Under stop-on-failure nothing more runs in the context.
void run_next(Stream& stream) {
  const Task task = std::move(stream.queue.front());
  stream.queue.pop_front();
  running_stream = &stream;
  const std::optional<Error> error = is_skipped(stream, task) ? std::nullopt : run_task(task);
  running_stream = nullptr;
  ++stream.finished;
  if (!error) return;
  if (!error->follows_another) {
    record_violation(error->violation ? error->violation : "device_fault", task.function,
                     error->message);
  }
  if (task.replay) task.replay->has_failed = true;
  if (stream.fault) return;
  const int status = error->follows_another ? error->status : kDeviceFault;
  stream.fault = Error{task.replay ? kReplayFailed : status,
                       std::string(task.function) + " faulted: " + error->message};
  const auto context = machine().contexts.find(stream.context);
  if (context != machine().contexts.end() && context->second.stops_on_failure) {
    context->second.failure = stream.fault;
  }
}

void check_not_stopped(const Stream& stream) {
  const auto context = machine().contexts.find(stream.context);
  if (context != machine().contexts.end() && context->second.failure)
    throw *context->second.failure;
}

// An abort empties one queue. A graph runs in queues of its own, and so does HCCL on an A3.
void abandon(const Task& task) {
  if (task.replay && !task.replay->has_failed) {
    task.replay->graph->is_abandoned = true;
  } else if (task.replay || !task.is_collective || !on(kA3)) {
    return;
  }
  machine().abandoned.insert(machine().abandoned.end(), task.ranges.begin(), task.ranges.end());
}

std::shared_ptr<Stream> new_stream() {
  auto stream = std::make_shared<Stream>();
  stream->context = current_context();
  stream->device = current_device();
  return stream;
}

Event& find_event(aclrtEvent handle, const char* if_stale = "use_after_destroy") {
  current_context();
  return find_live(machine().events, handle, Kind::kEvent, kBadRuntimeParameter, if_stale);
}

// A stream joins a capture by waiting for one of its events.
void wait_in_capture(Stream& waiting, const Event& awaited) {
  Graph& graph = *awaited.captured_in;
  if (!graph.capturing || (waiting.capture && waiting.capture.get() != &graph)) {
    violate("illegal_in_capture", kCaptureDependency, "the event belongs to another capture");
  }
  if (!waiting.capture) {
    take_streams(graph, 1);
    waiting.capture = awaited.captured_in;
  }
  note_wait(timeline_of(waiting), awaited.follows);
  note_task(waiting, {"aclrtStreamWaitEvent", {}, nullptr});
}

void create_stream(aclrtStream* stream) {
  auto created = new_stream();
  require_pointer(stream, "stream");
  require(has_streams_left(created->device), "the device has no stream left", kOutOfMemory);
  *stream = new_handle(Kind::kStream);
  machine().streams.emplace(*stream, std::move(created));
}

void create_event(aclrtEvent* handle, Event event) {
  current_context();
  require_pointer(handle, "event");
  *handle = new_handle(Kind::kEvent);
  machine().events.emplace(*handle, std::move(event));
}

}  // namespace

bool has_streams_left(int32_t device, size_t wanted) {
  size_t count = wanted;
  for (const auto& entry : machine().streams) count += entry.second->device == device;
  for (const auto& entry : machine().graphs) {
    if (entry.second->device == device) count += entry.second->streams;
  }
  return count <= kStreamsPerDevice;
}

const std::shared_ptr<Stream>& find_stream(aclrtStream handle) {
  const Handle context = current_context();
  auto& streams = machine().streams;
  if (!handle) {
    for (const auto& entry : streams) {
      if (entry.second->context != context) continue;
      forbid_in_capture(*entry.second, kDefaultStreamInCapture, "using the default stream");
    }
    auto& stream = streams[context];
    if (!stream) stream = new_stream();
    return stream;
  }
  const auto& stream = find_live(streams, handle, Kind::kStream, kBadRuntimeParameter);
  if (stream->context != context) {
    violate("wrong_context", kStreamOfOtherContext, "the stream belongs to another context");
  }
  return stream;
}

void enqueue(Stream& stream, Task task) {
  if (stream.capture) return capture(stream, std::move(task));
  check_not_stopped(stream);
  make_room(stream);
  push(stream, std::move(task));
}

void make_room(Stream& stream) {
  if (stream.queue.size() >= kQueueDepth) run_until(stream, stream.queued - kQueueDepth + 1);
}

void push(Stream& stream, Task task) {
  for (const Range& range : task.ranges) check_not_abandoned(task.function, range);
  note_task(stream, task);
  stream.queue.push_back(std::move(task));
}

bool advance(Stream& stream, uint64_t position) {
  const auto is_there = [&] { return stream.finished >= position || stream.queue.empty(); };
  if (is_there()) return true;
  if (std::exchange(stream.is_advancing, true)) return false;
  while (!is_there()) {
    const Task& next = stream.queue.front();
    if (next.is_ready && !is_skipped(stream, next) && !next.is_ready()) break;
    run_next(stream);
  }
  stream.is_advancing = false;
  return is_there();
}

void run_until(Stream& stream, uint64_t position) {
  const std::shared_ptr<Stream> kept = stream.shared_from_this();
  const uint64_t aborts = stream.aborts;
  while (!advance(stream, position)) {
    machine().mutex.pause();
    if (kept.use_count() == 1) {
      violate("use_after_destroy", kBadRuntimeParameter, "another thread destroyed the stream");
    }
    require(stream.aborts == aborts, "the stream was aborted", kStreamAborted);
  }
}

void synchronize(Stream& stream) {
  forbid_in_capture(stream, kStreamCaptured, "synchronising the stream");
  const Positions positions = positions_at(stream);
  run_until(stream, stream.queued);
  settle(positions);
  check_not_stopped(stream);
  const auto fault = std::exchange(stream.fault, std::nullopt);
  if (!fault) return;
  Context& context = machine().contexts.at(stream.context);
  if (context.stops_on_failure) context.failure = fault;
  throw *fault;
}

void check_not_abandoned(const char* function, const Range& access) {
  for (const Range& range : machine().abandoned) {
    if (!access.written || !overlap(range, access)) continue;
    return record_violation("use_after_abort", function,
                            "work that the abort did not stop may still use " + hex(access.begin));
  }
}

const Task* conflicting_task(const Range& access) {
  for (const auto& entry : machine().streams) {
    for (const Task& task : entry.second->queue) {
      for (const Range& range : task.ranges) {
        if (overlap(range, access) && (range.written || access.written)) return &task;
      }
    }
  }
  return nullptr;
}

std::optional<int32_t> running_device() {
  if (!running_stream) return std::nullopt;
  return running_stream->device;
}

}  // namespace emulator

using namespace emulator;

aclError aclrtCreateStream(aclrtStream* stream) {
  return call(__func__, [&] { create_stream(stream); });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t flag) {
  return call(__func__, [&] {
    require((flag & ~(ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC)) == 0,
            "only the two flags for speed are emulated", kUnsupported);
    create_stream(stream);
  });
}

// torch_npu asks for this. It spreads to every stream of the context, and a fault is then for good.
aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  return call(__func__, [&] {
    machine().contexts.at(find_stream(stream)->context).stops_on_failure |=
        mode == ACL_STOP_ON_FAILURE;
  });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return call_regardless(__func__, [&] {
    find_live(machine().streams, stream, Kind::kStream, kBadRuntimeParameter, "double_destroy");
    const std::shared_ptr<Stream> destroyed = find_stream(stream);
    forbid_in_capture(*destroyed, kStreamCaptured, "destroying the stream");
    const bool busy = !destroyed->queue.empty();
    run_until(*destroyed, destroyed->queued);
    machine().streams.erase(stream);
    if (busy) violate("missing_synchronisation", kBadRuntimeParameter, "work was still queued");
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return call_regardless(__func__, [&] { synchronize(*find_stream(stream)); });
}

// The only way to free a stream from a collective whose other ranks will never come.
aclError aclrtStreamAbort(aclrtStream stream) {
  return call(__func__, [&] {
    require(on(kA2 | kA3 | k950), "this chip cannot abort a stream", kUnsupported);
    Stream& queue = *find_stream(stream);
    forbid_in_capture(queue, kStreamCaptured, "aborting the stream");
    std::for_each(queue.queue.begin(), queue.queue.end(), abandon);
    queue.queue.clear();
    queue.unsettled.clear();
    queue.finished = queue.queued;
    ++queue.aborts;
    machine().mutex.wake_all();
  });
}

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  return call(__func__, [&] {
    require_pointer(status, "status");
    Stream& queue = *find_stream(stream);
    forbid_in_capture(queue, kStreamCaptured, "querying the stream");
    advance(queue, std::exchange(queue.polled_at, queue.queued));
    if (queue.queue.empty()) settle(positions_at(queue));
    *status = queue.queue.empty() ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  });
}

aclError aclrtCreateEvent(aclrtEvent* event) {
  return call(__func__, [&] { create_event(event, {true, false}); });
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  return call(__func__, [&] { create_event(event, {(flag & ACL_EVENT_SYNC) != 0, true}); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return call(__func__, [&] {
    Event& recorded = find_event(event);
    const std::shared_ptr<Stream> queue = find_stream(stream);
    require(!queue->capture || recorded.can_be_captured,
            "only an event from aclrtCreateEventExWithFlag can be captured", kUnsupported);
    recorded.stream = queue;
    recorded.position = queue->queued;
    recorded.follows = positions_at(timeline_of(*queue));
    recorded.polled = false;
    recorded.captured_in = recorded.stream->capture;
  });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return call(__func__, [&] {
    require_pointer(status, "status");
    Event& polled = find_event(event);
    forbid_if_captured(polled);
    if (polled.stream && std::exchange(polled.polled, true)) {
      advance(*polled.stream, polled.position);
    }
    const bool complete = !polled.stream || polled.stream->finished >= polled.position;
    if (complete) settle(polled.follows);
    *status = complete ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  });
}

// It leaves a fault for the stream's own synchronisation to report.
aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return call_regardless(__func__, [&] {
    const Event& awaited = find_event(event);
    forbid_if_captured(awaited);
    const std::shared_ptr<Stream> stream = awaited.stream;
    const Positions follows = awaited.follows;
    if (stream) run_until(*stream, awaited.position);
    settle(follows);
  });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return call(__func__, [&] {
    const Event& awaited = find_event(event);
    if (!awaited.can_be_waited_on) {
      violate("bad_argument", kBadRuntimeParameter, "the event lacks ACL_EVENT_SYNC");
    }
    const std::weak_ptr<Stream> source = awaited.stream;
    const uint64_t position = awaited.position;
    Stream& waiting = *find_stream(stream);
    if (awaited.captured_in) {
      return wait_in_capture(waiting, awaited);
    }
    forbid_in_capture(waiting, kCaptureDependency, "waiting for an event from outside");
    note_wait(waiting, awaited.follows);
    enqueue(waiting, {"aclrtStreamWaitEvent",
                      {},
                      [] {},
                      [=] {
                        const auto live = source.lock();
                        return !live || advance(*live, position);
                      }});
  });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return call_regardless(__func__, [&] {
    find_event(event, "double_destroy");
    machine().events.erase(event);
  });
}
