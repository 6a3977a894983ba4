#include "pjrt/team.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace jax_aclnn::pjrt {
namespace {

Group AllPositions(size_t size) {
  Group group(size);
  std::iota(group.begin(), group.end(), 0);
  return group;
}

}  // namespace

Team::Team(size_t size) : everyone(AllPositions(size)), seats_(size) {}

bool Team::Meet(size_t position, const Group& group, uint64_t value) {
  std::unique_lock lock(mutex_);
  if (failure_) throw *failure_;
  Seat& own = seats_[position] = {&group, value};
  const auto all = [&](auto holds) {
    return std::all_of(group.begin(), group.end(), [&](int64_t i) { return holds(seats_[i]); });
  };
  if (all([&](const Seat& seat) { return seat.group == &group; })) {
    const bool agreed = all([&](const Seat& seat) { return seat.value == value; });
    for (const int64_t member : group) seats_[member] = {nullptr, 0, agreed};
    changed_.notify_all();
  }
  FailIfStuck();
  changed_.wait(lock, [&] { return !own.group || failure_; });
  // A meeting that took place counts, whatever has failed since.
  if (std::exchange(own.group, nullptr)) throw *failure_;
  return own.agreed;
}

void Team::FailIfStuck() {
  const size_t waiting =
      std::count_if(seats_.begin(), seats_.end(), [](const Seat& seat) { return seat.group; });
  if (failure_ || waiting == 0 || waiting + left_ < seats_.size()) return;
  failure_.emplace(kFailedPrecondition,
                   "A device waits in a collective that its partners never reach. Every device of "
                   "a group must take the same branches, and as many steps of a loop.");
  changed_.notify_all();
}

void Team::Fail(Status status, bool breaks) {
  std::lock_guard lock(mutex_);
  if (!failure_) failure_ = std::move(status);
  is_broken_ |= breaks;
  changed_.notify_all();
}

void Team::CheckNotFailed() const {
  if (const auto failed = failure()) throw *failed;
}

void Team::Leave() {
  std::lock_guard lock(mutex_);
  ++left_;
  FailIfStuck();
  changed_.notify_all();
}

bool Team::AwaitAll(std::chrono::milliseconds longest) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, longest, [&] { return left_ == seats_.size(); });
}

std::optional<Status> Team::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

bool Team::is_broken() const {
  std::lock_guard lock(mutex_);
  return is_broken_;
}

}  // namespace jax_aclnn::pjrt
