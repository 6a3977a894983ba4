// Remembers which work on a stream has finished, and which may have been hit by a fault.
//
// Each call of Stream::Use is a turn, numbered from 1. CANN reports a kernel's fault only once, to
// whichever thread waits next, and does not say which launch it was. So a fault is held against
// every turn that was unfinished at the time.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "cann/error.h"

namespace jax_aclnn {

// The turns from `first` to `last`. The default has none, and so has finished.
struct TurnRange {
  uint64_t first = 1, last = 0;
};

class Turns {
 public:
  uint64_t Begin() {
    std::lock_guard lock(mutex_);
    return ++begun_;
  }
  void End() {
    std::lock_guard lock(mutex_);
    ended_ = begun_;
  }
  uint64_t ended() const {
    std::lock_guard lock(mutex_);
    return ended_;
  }

  void FinishUpTo(uint64_t turn) {
    std::lock_guard lock(mutex_);
    finished_ = std::max(finished_.load(), turn);
  }
  void FailUnfinished(const Error& error) {
    std::lock_guard lock(mutex_);
    if (finished_ == kNever) return;
    faults_.push_back({{finished_ + 1, begun_}, error});
    finished_ = ended_;
  }
  // Also those that have yet to begin. Only the first such error is kept.
  void FailForever(const Error& error) {
    std::lock_guard lock(mutex_);
    if (finished_ != kNever) faults_.push_back({{finished_ + 1, kNever}, error});
    finished_ = kNever;
  }

  bool HaveFinished(TurnRange turns) const {
    std::lock_guard lock(mutex_);
    return turns.last <= finished_;
  }
  std::optional<Error> FaultIn(TurnRange turns) const {
    std::lock_guard lock(mutex_);
    for (auto fault = faults_.rbegin(); fault != faults_.rend(); ++fault) {
      if (fault->turns.last < turns.first) break;
      if (fault->turns.first <= std::min(turns.last, fault->turns.last)) return fault->error;
    }
    return std::nullopt;
  }
  std::optional<Error> lasting_fault() const {
    return finished_ == kNever ? FaultIn({kNever, kNever}) : std::nullopt;
  }

 private:
  static constexpr uint64_t kNever = UINT64_MAX;

  struct Fault {
    TurnRange turns;
    Error error;
  };

  mutable std::mutex mutex_;
  uint64_t begun_ = 0, ended_ = 0;
  std::atomic<uint64_t> finished_{0};  // So that asking for a lasting fault takes no lock.
  std::vector<Fault> faults_;          // Oldest first.
};

}  // namespace jax_aclnn
