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

// A stream carries on after a fault, and keeps the first one for the next synchronisation.
void run_next(Stream& stream) {
  const Task task = std::move(stream.queue.front());
  stream.queue.pop_front();
  running_stream = &stream;
  const std::optional<Error> error = run_task(task);
  running_stream = nullptr;
  ++stream.finished;
  if (!error) return;
  if (!error->follows_another) {
    record_violation(error->violation ? error->violation : "device_fault", task.function,
                     error->message);
  }
  if (stream.fault) return;
  stream.fault = Error{error->follows_another ? error->status : kDeviceFault,
                       std::string(task.function) + " faulted: " + error->message};
}

void report_fault(Stream& stream) {
  if (const auto fault = std::exchange(stream.fault, std::nullopt)) throw *fault;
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

void create_event(aclrtEvent* handle, bool can_be_waited_on) {
  current_context();
  require_pointer(handle, "event");
  *handle = new_handle(Kind::kEvent);
  machine().events.emplace(*handle, Event{can_be_waited_on});
}

}  // namespace

bool has_stream_left(int32_t device) {
  size_t count = 0;
  for (const auto& entry : machine().streams) count += entry.second->device == device;
  for (const auto& entry : machine().graphs) {
    if (entry.second->device == device) count += entry.second->streams;
  }
  return count < kStreamsPerDevice;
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
  if (stream.capture) return capture(*stream.capture, std::move(task));
  make_room(stream);
  push(stream, std::move(task));
}

void make_room(Stream& stream) {
  if (stream.queue.size() >= kQueueDepth) run_until(stream, stream.queued - kQueueDepth + 1);
}

void push(Stream& stream, Task task) {
  stream.queue.push_back(std::move(task));
  ++stream.queued;
}

bool advance(Stream& stream, uint64_t position) {
  const auto is_there = [&] { return stream.finished >= position || stream.queue.empty(); };
  if (is_there()) return true;
  if (std::exchange(stream.is_advancing, true)) return false;
  while (!is_there()) {
    const auto& is_ready = stream.queue.front().is_ready;
    if (is_ready && !is_ready()) break;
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
  return call(__func__, [&] {
    auto created = new_stream();
    require_pointer(stream, "stream");
    require(has_stream_left(created->device), "the device has no stream left", kOutOfMemory);
    *stream = new_handle(Kind::kStream);
    machine().streams.emplace(*stream, std::move(created));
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
  return call_regardless(__func__, [&] {
    Stream& queue = *find_stream(stream);
    forbid_in_capture(queue, kStreamCaptured, "synchronising the stream");
    run_until(queue, queue.queued);
    report_fault(queue);
  });
}

// The only way to free a stream from a collective whose other ranks will never come.
aclError aclrtStreamAbort(aclrtStream stream) {
  return call(__func__, [&] {
    require(on(kA2 | kA3 | k950), "this chip cannot abort a stream", kUnsupported);
    Stream& queue = *find_stream(stream);
    forbid_in_capture(queue, kStreamCaptured, "aborting the stream");
    queue.queue.clear();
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
    *status = queue.queue.empty() ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  });
}

aclError aclrtCreateEvent(aclrtEvent* event) {
  return call(__func__, [&] { create_event(event, true); });
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  return call(__func__, [&] { create_event(event, flag & ACL_EVENT_SYNC); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return call(__func__, [&] {
    Event& recorded = find_event(event);
    recorded.stream = find_stream(stream);
    recorded.position = recorded.stream->queued;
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
    *status = complete ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return call_regardless(__func__, [&] {
    const Event& awaited = find_event(event);
    forbid_if_captured(awaited);
    const std::shared_ptr<Stream> stream = awaited.stream;
    if (!stream) return;
    run_until(*stream, awaited.position);
    report_fault(*stream);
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
      require(awaited.captured_in == waiting.capture,
              "a capture of several streams is not emulated", kUnsupported);
      return;
    }
    forbid_in_capture(waiting, kCaptureDependency, "waiting for an event from outside");
    waiting.waits_for[source] = std::max(waiting.waits_for[source], position);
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
