// One program's graphs on one device: when to capture one, and how to replay it.
#pragma once

#include <list>

#include "pjrt/addresses.h"
#include "pjrt/follow_layout.h"

namespace jax_aclnn::pjrt {

// It is used only within a turn on the device's stream, and so needs no lock.
class Replayer {
 public:
  static constexpr size_t kMostGraphs = 4;

  struct Captured {
    Binding binding;
    bool is_deterministic;
    uint64_t run;  // That of its capture. Graphs with collectives pair up only within one capture.
    std::vector<Buffer> homes = {};  // With the fixed slots in place of those that are copied.
    std::vector<Launched> launches = {};
    std::shared_ptr<Graph> graph = nullptr;
  };

  explicit Replayer(const Instructions& program);

  // Finds or captures a graph for these addresses, and enqueues nothing. Null if there is none.
  const Captured* Prepare(const Rank& rank, Stream& stream, const std::vector<Buffer>& homes);
  // One of these two must follow.
  void Replay(const Rank& rank, Stream& stream, const Captured& captured,
              const std::vector<Buffer>& homes);
  void LaunchEach(const Rank& rank, Stream& stream, const std::vector<Buffer>& homes);

 private:
  const Captured* Find(const Rank& rank, const Binding& best, const std::vector<Buffer>& homes);
  bool CanAffordCapture() const;
  // Whether every device brings this value. With no collectives each decides alone.
  bool AllAgree(const Rank& rank, uint64_t value) const;
  const Captured* Capture(const Rank& rank, Stream& stream, Binding binding,
                          const std::vector<Buffer>& homes);
  void Trace(const Device& device, const Captured& captured, std::chrono::nanoseconds time) const;

  const Instructions& program_;
  bool is_enabled_;
  std::vector<bool> is_result_;  // By home.
  AddressHistory history_{program_};
  std::list<Captured> captured_;  // The one replayed last is first.
  // Without and with the deterministic mode. It is known once the program has run that way.
  std::optional<uint64_t> workspace_bytes_[2];
  uint64_t runs_ = 0, replays_ = 0, captures_ = 0;
};

}  // namespace jax_aclnn::pjrt
