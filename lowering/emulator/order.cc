// Which of a device's tasks surely run before which. Two that touch the same memory must be in
// order, whichever of them the emulator happens to run first.
#include <algorithm>

#include "emulator/machine.h"

namespace emulator {
namespace {

uint64_t awaited_by(const Stream& stream, Stream& other) {
  const auto wait = stream.waits_for.find(other.weak_from_this());
  return wait == stream.waits_for.end() ? 0 : wait->second;
}

const Range* find_conflict(const std::vector<Range>& ours, const std::vector<Range>& theirs) {
  for (const Range& a : ours) {
    for (const Range& b : theirs) {
      if ((a.written || b.written) && a.bytes && b.bytes && overlap(a, b)) return &a;
    }
  }
  return nullptr;
}

void check_against(const Stream& stream, Stream& other, const Task& task) {
  if (&other == &stream || other.device != stream.device) return;
  const uint64_t awaited = awaited_by(stream, other);
  for (auto each = other.unsettled.rbegin(); each != other.unsettled.rend(); ++each) {
    if (each->position <= awaited) break;
    if (const Range* range = find_conflict(task.ranges, each->ranges)) {
      return record_violation("race", task.function,
                              std::string(each->function) + " on another stream may use " +
                                  hex(range->begin) + " at the same time");
    }
  }
}

void forget(Stream& stream, uint64_t position) {
  while (!stream.unsettled.empty() && stream.unsettled.front().position <= position) {
    stream.unsettled.pop_front();
  }
}

}  // namespace

Stream& timeline_of(Stream& stream) {
  if (!stream.capture) return stream;
  std::shared_ptr<Stream>& branch = stream.capture->branches[&stream];
  if (!branch) branch = std::make_shared<Stream>();
  return *branch;
}

void note_task(Stream& stream, const Task& task) {
  Stream& timeline = timeline_of(stream);
  ++timeline.queued;
  if (task.ranges.empty()) return;
  if (stream.capture) {
    for (const auto& entry : stream.capture->branches) check_against(timeline, *entry.second, task);
  } else {
    for (const auto& entry : machine().streams) check_against(stream, *entry.second, task);
    // A full queue has made the host wait for anything older.
    if (stream.queued > kQueueDepth) forget(stream, stream.queued - kQueueDepth);
  }
  timeline.unsettled.push_back({timeline.queued, task.function, task.ranges});
}

void note_wait(Stream& timeline, const Positions& positions) {
  for (const auto& [other, position] : positions) {
    timeline.waits_for[other] = std::max(timeline.waits_for[other], position);
  }
}

Positions positions_at(Stream& timeline) {
  Positions positions = timeline.waits_for;
  positions[timeline.weak_from_this()] = timeline.queued;
  return positions;
}

void settle(const Positions& positions) {
  for (const auto& [stream, position] : positions) {
    if (const auto live = stream.lock()) forget(*live, position);
  }
}

void check_alone_in_capture(Stream& stream, const void* resource, const char* kind,
                            const char* function) {
  Stream& timeline = timeline_of(stream);
  auto& [last, position] = stream.capture->last_uses[resource];
  if (last && last != &timeline && awaited_by(timeline, *last) < position) {
    record_violation(kind, function, "one on another stream of the capture may run with it");
  }
  last = &timeline;
  position = timeline.queued;
}

bool has_joined_all(Stream& origin) {
  const Stream& timeline = timeline_of(origin);
  const auto& branches = origin.capture->branches;
  return std::all_of(branches.begin(), branches.end(), [&](const auto& entry) {
    return entry.first == &origin || awaited_by(timeline, *entry.second) >= entry.second->queued;
  });
}

}  // namespace emulator
