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

#include "executor/failure.h"
#include "runtime/device.h"

namespace jax_aclnn::executor {

// Positions among a program's devices, by rank.
using Group = std::vector<int64_t>;

// The group's size, if the position is not in it.
uint32_t RankOf(int64_t position, const Group& group);

// Those that are not null.
std::vector<Device*> OwnDevices(std::vector<Device*> members);

class Team {
 public:
  // What a failure costs. A call of HCCL that one rank makes and another does not leaves their
  // communicators out of step. If it was also enqueued, that device waits for good.
  enum Damage { kNone, kCommunicators, kDevices };

  // They are by position, and null for one of another process. Such a one is never waited for.
  explicit Team(const std::vector<Device*>& members);

  // Waits for the rest of the group, and tells whether all brought the same value. Throws if any
  // device has failed, or if the others can no longer come.
  bool Meet(size_t position, const Group& group, uint64_t value);
  // The same for the whole team, when all are sure to come whatever has failed.
  bool MeetRegardless(size_t position, uint64_t value);
  // After a meeting, `body` does what the others rely on.
  template <typename Body>
  void Commit(Damage if_it_fails, Body body) {
    try {
      body();
    } catch (...) {
      Fail(CurrentFailure(), if_it_fails);
      throw;
    }
  }
  // Only the first failure is kept, since the others follow from it, and the worst damage.
  void Fail(Failure failure, Damage damage = kNone);
  void CheckNotFailed() const;
  // Each thread's last call.
  void Leave();

  // True once all have left.
  bool AwaitAll(std::chrono::milliseconds longest);
  std::optional<Failure> failure() const;
  Damage damage() const;

  // This process's, and their positions.
  const std::vector<Device*> devices;
  const Group everyone;
  const uint64_t number;  // No other team has it.

 private:
  struct Seat {
    const Group* group = nullptr;  // Set while its thread waits.
    uint64_t value = 0;
    bool agreed = false;
    bool is_remote = false;
  };

  bool Meet(size_t position, const Group& group, uint64_t value, bool heeds_failure);
  void FailIfStuck();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Seat> seats_;
  size_t left_ = 0;
  std::optional<Failure> failure_;
  Damage damage_ = kNone;
};

}  // namespace jax_aclnn::executor
