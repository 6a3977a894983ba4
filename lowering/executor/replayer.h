// One program's graphs on one device: when to capture one, and how to replay it.
#pragma once

#include <list>

#include "executor/addresses.h"
#include "executor/interpreter.h"

namespace jax_aclnn::executor {

// Turns replay off for the program on all its devices, and says why on standard error, once.
void GiveUpReplay(const Program& program, std::atomic<bool>& may_replay, const Failure& cause);

// Returns the failure, if nothing was enqueued. Throws any other.
std::optional<Failure> TryToStart(Device& device, Graph& graph, bool is_first);
// Shares the time since `start` among a replay's launches.
void TraceReplay(const Device& device, const std::vector<Launched>& launches, bool is_deterministic,
                 std::chrono::steady_clock::time_point start);

// It is used only within a turn on the device's stream, and so needs no lock.
//
// A failure to capture, or to start a graph for the first time, has run nothing, so the program can
// still be launched one by one. With collectives the team fails first, to make new communicators.
class Replayer {
 public:
  static constexpr size_t kMostGraphs = 4;

  struct Captured {
    Freezing freezing;
    uint64_t run;       // That of its capture. Graphs with collectives pair up only within one.
    Bindings bindings;  // With the fixed slots in place of the allocations that are copied.
    std::vector<size_t> results = {};
    std::vector<size_t> copied_out = {};
    std::vector<bool> is_written_early = {};  // As the interpreter tallies it.
    std::vector<Launched> launches = {};
    uint64_t bytes_to_device = 0, bytes_to_host = 0;
    std::shared_ptr<Graph> graph = nullptr;
  };

  Replayer(const Program& program, std::atomic<bool>& may_replay)
      : program_(program), may_replay_(may_replay) {}

  // Finds or captures a graph for these addresses, and fills its slots. Null if there is none.
  const Captured* Prepare(const Rank& rank, const Bindings& bindings);
  // Sets `has_begun` once the graph may have been enqueued. If that stays false, launch one by one.
  void Replay(const Rank& rank, const Captured& captured, const Bindings& bindings,
              bool& has_begun);
  // Call it after each run that was launched one by one.
  void NoteRun(const Interpreter& finished, bool is_deterministic);

 private:
  const Captured* Find(const Freezing& best, const Bindings& bindings);
  bool CanAffordCapture() const;
  // Whether every device brings this value. With no collectives each decides alone.
  bool AllAgree(const Rank& rank, uint64_t value) const;
  const Captured* Capture(const Rank& rank, Freezing freezing, const Bindings& bindings);
  std::optional<Failure> StartInTeam(const Rank& rank, Graph& graph, bool is_first,
                                     bool& has_begun);
  void GiveUp(const Rank& rank, const Failure& cause);

  const Program& program_;
  std::atomic<bool>& may_replay_;
  AddressHistory history_{program_};
  std::list<Captured> captured_;  // The one replayed last is first.
  // Without and with the deterministic mode: whether a run has shown that it fits a graph.
  bool fits_graph_[2] = {};
  uint64_t launches_ = 0;  // Of a run.
  uint64_t runs_ = 0, replays_ = 0, captures_ = 0;
};

}  // namespace jax_aclnn::executor
