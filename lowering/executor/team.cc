#include "executor/team.h"

#include <algorithm>
#include <utility>

namespace jax_aclnn::executor {
namespace {

Group OwnPositions(const std::vector<Device*>& members) {
  Group group;
  for (size_t i = 0; i < members.size(); ++i) {
    if (members[i]) group.push_back(i);
  }
  return group;
}

std::atomic<uint64_t> team_count{0};

}  // namespace

uint32_t RankOf(int64_t position, const Group& group) {
  return std::find(group.begin(), group.end(), position) - group.begin();
}

std::vector<Device*> OwnDevices(std::vector<Device*> members) {
  members.erase(std::remove(members.begin(), members.end(), nullptr), members.end());
  return members;
}

Team::Team(const std::vector<Device*>& members)
    : devices(OwnDevices(members)),
      everyone(OwnPositions(members)),
      number(++team_count),
      seats_(members.size()) {
  for (size_t i = 0; i < members.size(); ++i) seats_[i].is_remote = !members[i];
}

bool Team::Meet(size_t position, const Group& group, uint64_t value) {
  return Meet(position, group, value, /*heeds_failure=*/true);
}

bool Team::MeetRegardless(size_t position, uint64_t value) {
  return Meet(position, everyone, value, /*heeds_failure=*/false);
}

bool Team::Meet(size_t position, const Group& group, uint64_t value, bool heeds_failure) {
  std::unique_lock lock(mutex_);
  const auto must_stop = [&] { return failure_ && (heeds_failure || left_ > 0); };
  if (must_stop()) throw *failure_;
  Seat& own = seats_[position] = {&group, value};
  const auto all = [&](auto holds) {
    return std::all_of(group.begin(), group.end(),
                       [&](int64_t i) { return seats_[i].is_remote || holds(seats_[i]); });
  };
  if (all([&](const Seat& seat) { return seat.group == &group; })) {
    const bool agreed = all([&](const Seat& seat) { return seat.value == value; });
    for (const int64_t member : group)
      seats_[member] = {nullptr, 0, agreed, seats_[member].is_remote};
    changed_.notify_all();
  }
  FailIfStuck();
  changed_.wait(lock, [&] { return !own.group || must_stop(); });
  // A meeting that took place counts, whatever has failed since.
  if (std::exchange(own.group, nullptr)) throw *failure_;
  return own.agreed;
}

void Team::FailIfStuck() {
  const size_t waiting =
      std::count_if(seats_.begin(), seats_.end(), [](const Seat& seat) { return seat.group; });
  if (failure_ || waiting == 0 || waiting + left_ < everyone.size()) return;
  failure_.emplace(kFailedPrecondition,
                   "A device waits in a collective that its partners never reach. Every device of "
                   "a group must take the same branches, and as many steps of a loop.");
  changed_.notify_all();
}

void Team::Fail(Failure failure, Damage damage) {
  std::lock_guard lock(mutex_);
  if (!failure_) failure_ = std::move(failure);
  damage_ = std::max(damage_, damage);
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
  return changed_.wait_for(lock, longest, [&] { return left_ == everyone.size(); });
}

std::optional<Failure> Team::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

Team::Damage Team::damage() const {
  std::lock_guard lock(mutex_);
  return damage_;
}

}  // namespace jax_aclnn::executor
