// Replay within a loop that no graph can hold whole, because it waits or is too long. Also
// of a whole program whose collectives join several processes.
//
// A stretch is a row of launches with nothing between them that the host must do. The interpreter
// holds its launches back until it ends. If the very same stretch comes again, it becomes a graph.
// No stretch has a collective, so each device decides alone, and a fault leaves no partner waiting.
#pragma once

#include <bitset>
#include <unordered_map>
#include <unordered_set>

#include "executor/interpreter.h"

namespace jax_aclnn::executor {

// One program's, on one device. It is used only within a turn on the device's stream.
class StretchReplayer {
 public:
  static constexpr size_t kMostGraphs = 256;

  // Enqueues the stretch's launches one by one, and lists them.
  using Enqueue = std::function<void(std::vector<Launched>* log)>;

  StretchReplayer(const Program& program, Device& device, std::atomic<bool>& may_replay)
      : program_(program), device_(device), may_replay_(may_replay) {}

  // Call it once the run has its memory. False if the run will replay no stretch.
  bool BeginRun(const std::vector<Buffer>& allocations);
  // Whether it keeps turning up in new places, as a loss that the caller collects does. Outside a
  // loop, a stretch that used it would never come again.
  bool Wanders(size_t allocation) const;
  // False if nothing was enqueued.
  bool Replay(const Stretch& stretch, const Enqueue& enqueue);

 private:
  struct Captured {
    std::shared_ptr<Graph> graph;
    std::vector<Launched> launches;
    uint64_t last_run = 0;
  };
  struct Hash {
    size_t operator()(const Stretch& stretch) const;
  };

  Captured* FindOrCapture(const Stretch& stretch, const Enqueue& enqueue);
  void NotePlaces(const std::vector<Buffer>& allocations);
  bool IsDue(const Stretch& stretch);

  const Program& program_;
  Device& device_;
  std::atomic<bool>& may_replay_;
  std::unordered_map<Stretch, Captured, Hash> captured_;
  std::unordered_set<size_t> missed_;       // The hashes of recent stretches that had no graph.
  std::deque<std::vector<Buffer>> places_;  // Of the allocations, in the last few runs.
  std::vector<std::bitset<32>> was_new_;    // For each, whether its place was new in recent runs.
  uint64_t runs_ = 0, misses_ = 0, replays_ = 0, captures_ = 0;
};

}  // namespace jax_aclnn::executor
