// The threads of one run on several devices. They meet on the host before every collective.
//
// HCCL tells no rank that another has failed, and would wait for it for half an hour. After a
// meeting all its ranks are sure to make their calls, and a failure before one stops them all.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "pjrt/status.h"

namespace jax_aclnn::pjrt {

// Positions among a program's devices, by rank.
using Group = std::vector<int64_t>;

class Team {
 public:
  explicit Team(size_t size);

  // Waits for the rest of the group, and tells whether all brought the same value. Throws if any
  // device has failed, or if the others can no longer come.
  bool Meet(size_t position, const Group& group, uint64_t value);
  // After a meeting, `body` enqueues what the others rely on. If it fails, the team is broken.
  template <typename Body>
  void Commit(Body body) {
    try {
      body();
    } catch (...) {
      Fail(CurrentStatus(), /*breaks=*/true);
      throw;
    }
  }
  // Only the first failure is kept, since the others follow from it.
  void Fail(Status status, bool breaks = false);
  void CheckNotFailed() const;
  // Each thread's last call.
  void Leave();

  // True once all have left.
  bool AwaitAll(std::chrono::milliseconds longest);
  std::optional<Status> failure() const;
  // If so, some devices may wait for a call that another never made.
  bool is_broken() const;

  const Group everyone;

 private:
  struct Seat {
    const Group* group = nullptr;  // Set while its thread waits.
    uint64_t value = 0;
    bool agreed = false;
  };

  void FailIfStuck();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Seat> seats_;
  size_t left_ = 0;
  std::optional<Status> failure_;
  bool is_broken_ = false;
};

}  // namespace jax_aclnn::pjrt
