#include "executor/replayer.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "base/text.h"
#include "runtime/runtime.h"
#include "runtime/trace.h"

namespace jax_aclnn::executor {

using Clock = std::chrono::steady_clock;

void GiveUpReplay(const Program& program, std::atomic<bool>& may_replay, const Failure& cause) {
  if (!may_replay.exchange(false)) return;
  std::fprintf(stderr, "jax_aclnn: %s runs without replay from now on, which is only slower: %s\n",
               Printable(program.name).c_str(), cause.message.c_str());
}

void Replayer::GiveUp(const Rank& rank, const Failure& cause) {
  if (program_.groups.empty()) return GiveUpReplay(program_, may_replay_, cause);
  rank.team->Fail(cause, Team::kCommunicators);
  throw cause;
}

bool Replayer::AllAgree(const Rank& rank, uint64_t value) const {
  return program_.groups.empty() || rank.team->Meet(rank.position, rank.team->everyone, value);
}

void Replayer::NoteRun(const Interpreter& finished, bool is_deterministic) {
  fits_graph_[is_deterministic] = finished.FitsGraph();
  launches_ = finished.tally().launches;
}

const Replayer::Captured* Replayer::Prepare(const Rank& rank, const Bindings& bindings) {
  if (!may_replay_ || !program_.is_replayable) {
    captured_.clear();
    return nullptr;
  }
  ++runs_;
  rank.device.graphs.Tidy();
  Freezing best = history_.Observe(bindings.allocations, launches_);
  const Captured* found = Find(best, bindings);
  if (!AllAgree(rank, found ? found->run : 0) || !found) {
    const bool is_due = history_.NoteMiss(best, bindings.allocations) &&
                        fits_graph_[bindings.is_deterministic] && CanAffordCapture() &&
                        !rank.device.runtime.is_shut_down();
    found = AllAgree(rank, is_due) && is_due ? Capture(rank, std::move(best), bindings) : nullptr;
  }
  if (!found) return nullptr;
  for (const size_t i : found->freezing.copied) {
    if (i >= program_.parameter_count) continue;
    rank.device.stream.EnqueueCopy(found->bindings.allocations[i], bindings.allocations[i].data);
  }
  return found;
}

// A graph that copies much more than is needed now is passed over, so that a better one is made.
const Replayer::Captured* Replayer::Find(const Freezing& best, const Bindings& bindings) {
  captured_.remove_if([](const Captured& each) { return each.graph->is_dropped.load(); });
  const auto found = std::find_if(captured_.begin(), captured_.end(), [&](const Captured& each) {
    return each.bindings.is_deterministic == bindings.is_deterministic &&
           each.freezing.Fits(bindings.allocations) &&
           each.freezing.copied.size() <= best.copied.size() + AddressHistory::kFew;
  });
  if (found == captured_.end()) return nullptr;
  captured_.splice(captured_.begin(), captured_, found);
  return &*found;
}

// There is one more each time that the runs have doubled, and replays pay for others. But not with
// collectives: CANN 8.5 keeps what each capture of one took for as long as the communicator.
bool Replayer::CanAffordCapture() const {
  constexpr uint64_t kReplaysPerCapture = 16;
  const uint64_t earned = program_.groups.empty() ? replays_ / kReplaysPerCapture : 0;
  return captures_ < kMostGraphs + earned + std::ilogb(runs_);
}

const Replayer::Captured* Replayer::Capture(const Rank& rank, Freezing freezing,
                                            const Bindings& bindings) {
  Device& device = rank.device;
  Captured made{std::move(freezing), rank.team ? rank.team->number : 0, bindings};
  const GraphSize size{launches_, program_.CommunicatorCount(rank.position), program_.sides.size()};
  size_t bytes = 0;
  for (const size_t i : made.freezing.copied) bytes += Padded(bindings.allocations[i].bytes);
  if (!program_.groups.empty()) {
    device.stream.Synchronize();  // If this fails, the communicators must go with nothing queued.
  }
  Allocation slots;
  if (device.MayKeepScratch(bytes) && device.graphs.MakeRoom(size)) {
    ++captures_;
    try {
      slots = device.TakeScratch(Device::kReplaySlots, bytes);
    } catch (const Error& error) {
      if (error.status != acl::kOutOfMemory) throw;  // Otherwise a later run may have room.
    }
  }
  if (!AllAgree(rank, slots != nullptr) || !slots) return nullptr;

  char* next_slot = static_cast<char*>(slots->data);
  for (const size_t i : made.freezing.copied) {
    made.bindings.allocations[i].data = next_slot;
    next_slot += Padded(bindings.allocations[i].bytes);
  }
  Interpreter interpreter(program_, rank, made.bindings);
  try {
    made.graph =
        device.graphs.Capture(size, made.freezing.frozen, [&] { interpreter.Run(&made.launches); });
  } catch (...) {
    GiveUp(rank, CurrentFailure("while capturing on", device.name));
    return nullptr;
  }
  made.results = interpreter.Results();
  made.is_written_early = interpreter.tally().is_written_early;
  made.bytes_to_device = interpreter.tally().bytes_to_device;
  made.bytes_to_host = interpreter.tally().bytes_to_host;
  for (const size_t i : made.freezing.copied) {
    // An argument that is only passed through may be shared, and so must not be written.
    const bool is_result = std::count(made.results.begin(), made.results.end(), i);
    if (is_result && interpreter.tally().is_written[i]) made.copied_out.push_back(i);
  }
  if (captured_.size() == kMostGraphs) captured_.pop_back();
  return &captured_.emplace_front(std::move(made));
}

// Some drivers give a graph its queues only at its first replay, and may take them back later.
std::optional<Failure> TryToStart(Device& device, Graph& graph, bool is_first) {
  try {
    device.graphs.Replay(graph);
    return std::nullopt;
  } catch (const Error& error) {
    if (!is_first && error.status / 1000 != acl::kOutOfMemory / 1000) throw;
    return CurrentFailure("while starting a graph on", device.name);
  }
}

// Once one device has started, the others must. So with a new graph one goes ahead alone.
std::optional<Failure> Replayer::StartInTeam(const Rank& rank, Graph& graph, bool is_first,
                                             bool& has_begun) {
  std::optional<Failure> failure;
  const bool leads = is_first && static_cast<int64_t>(rank.position) == rank.team->everyone[0];
  if (leads) failure = TryToStart(rank.device, graph, is_first);
  if (failure) rank.team->Fail(*failure);
  if (is_first && !rank.team->MeetRegardless(rank.position, failure.has_value())) {
    return rank.team->failure();
  }
  rank.team->Commit(Team::kDevices, [&] {
    if (leads || !TryToStart(rank.device, graph, is_first)) return;
    rank.device.graphs.DropAll(/*except=*/&graph);
    rank.device.graphs.Tidy();
    Noting("while replaying", program_.name + ". JAX_ACLNN_REPLAY=0 turns replay off", [&] {
      const auto again = TryToStart(rank.device, graph, is_first);
      has_begun = !again;
      if (again) throw *again;
    });
  });
  return std::nullopt;
}

void Replayer::Replay(const Rank& rank, const Captured& captured, const Bindings& bindings,
                      bool& has_begun) {
  const auto start = Clock::now();
  Graph& graph = *captured.graph;
  const bool is_first = graph.last_task == 0;
  has_begun = true;
  Noting("while replaying", program_.name, [&] {
    const auto failure = program_.groups.empty() ? TryToStart(rank.device, graph, is_first)
                                                 : StartInTeam(rank, graph, is_first, has_begun);
    if (failure) {
      has_begun = false;
      rank.device.stream.Synchronize();  // Which fails too, if the trouble was the stream's.
      return GiveUp(rank, *failure);
    }
    for (const size_t i : captured.copied_out) {
      rank.device.stream.EnqueueCopy(bindings.allocations[i],
                                     captured.bindings.allocations[i].data);
    }
    ++replays_;
    RecordTransfer(captured.bytes_to_device, captured.bytes_to_host);
    if (IsTracing()) TraceReplay(rank.device, captured.launches, bindings.is_deterministic, start);
  });
}

void TraceReplay(const Device& device, const std::vector<Launched>& launches, bool is_deterministic,
                 Clock::time_point start) {
  const auto time = Clock::now() - start;
  const int64_t count = launches.size();
  for (const auto& [original, workspace_bytes] : launches) {
    Launch launch = *original;
    launch.deterministic |= is_deterministic;
    RecordLaunch(launch, {device.runtime.loader.is_emulator(), device.hardware_id, workspace_bytes,
                          time / count, /*replayed=*/true});
  }
}

}  // namespace jax_aclnn::executor
