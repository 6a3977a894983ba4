#include "executor/team_run.h"

#include <algorithm>

#include "executor/collective.h"
#include "runtime/runtime.h"

namespace jax_aclnn::executor {
namespace {

using std::chrono::milliseconds;
using Task = std::function<void(const Rank&)>;

constexpr milliseconds kSignalInterval(50);
// By then a thread that left a meeting is inside HCCL or past it, and will not enter it again.
constexpr milliseconds kGrace(1000);

thread_local bool is_device_thread = false;

class TeamRun {
 public:
  TeamRun(const std::vector<Device*>& devices, const std::function<bool()>& was_interrupted)
      : devices_(devices), was_interrupted_(was_interrupted) {}

  void Connect(const Group& group);
  std::optional<Failure> Run(const Task& task);

 private:
  // Returns the team once all its threads have left, or a failure has done damage.
  std::shared_ptr<Team> Start(const Task& task, bool may_interrupt);
  // Frees the devices that wait for a call which one of them never made.
  void Recover(Team& team, const std::vector<Communicators::Devices>& groups);

  const std::vector<Device*>& devices_;
  const std::function<bool()>& was_interrupted_;
  Communicators& communicators_ = devices_[0]->runtime.communicators;
  std::vector<Communicators::Devices> groups_;
  std::vector<Communicators::Handles> handles_;
};

void TeamRun::Connect(const Group& group) {
  Communicators::Devices& members = groups_.emplace_back();
  for (const int64_t position : group) members.push_back(devices_[position]);
  if (!communicators_.Has(members)) {
    communicators_.hccl.api();  // Loads it.
    const auto connection =
        std::make_shared<Connection>(Connection{group, communicators_.Get(members)});
    const auto team =
        Start([connection](const Rank& rank) { Join(*connection, rank); }, /*may_interrupt=*/false);
    if (const auto failure = team->failure()) {
      team->Fail(*failure, Team::kCommunicators);
      Recover(*team, {members});
      throw *failure;
    }
  }
  handles_.push_back(communicators_.Get(members));
}

std::optional<Failure> TeamRun::Run(const Task& task) {
  const auto team = Start(task, /*may_interrupt=*/true);
  const auto failure = team->failure();
  if (!failure) return std::nullopt;
  if (team->damage() == Team::kNone) throw *failure;
  Recover(*team, groups_);
  if (failure->code == kCancelled) throw *failure;
  return failure;
}

std::shared_ptr<Team> TeamRun::Start(const Task& task, bool may_interrupt) {
  // Shared, because a thread still holds the team's mutex when it has been seen to leave.
  const auto team = std::make_shared<Team>(devices_);
  for (size_t position = 0; position < devices_.size(); ++position) {
    const auto take_part = [rank = Rank{*devices_[position], position, team.get(), handles_}, team,
                            own = std::make_shared<Task>(task)] {
      is_device_thread = true;
      try {
        (*own)(rank);
      } catch (...) {
        team->Fail(CurrentFailure("on", rank.device.name));
      }
      *own = nullptr;  // So that the caller alone holds what the task refers to.
      team->Leave();
    };
    try {
      devices_[position]->worker.Post(take_part);
    } catch (...) {
      team->Fail(CurrentFailure());
      team->Leave();
    }
  }
  while (!team->AwaitAll(kSignalInterval) && team->damage() == Team::kNone) {
    if (!may_interrupt || !was_interrupted_()) continue;
    may_interrupt = false;
    team->Fail({kCancelled, "The program was interrupted."});
  }
  return team;
}

void TeamRun::Recover(Team& team, const std::vector<Communicators::Devices>& groups) {
  team.AwaitAll(kGrace);
  if (team.damage() == Team::kCommunicators) {
    FirstFailure ignored;  // They are forgotten even so, and the first failure is what matters.
    for (const auto& group : groups) ignored.Try([&] { communicators_.Destroy(group); });
    while (!team.AwaitAll(kGrace)) continue;
  }
  if (team.damage() != Team::kDevices) return;
  const Error reason = Device::Lose(devices_, team.failure()->message);
  team.AwaitAll(kGrace);
  throw reason;
}

}  // namespace

std::optional<Failure> RunOnEach(const std::vector<Device*>& devices,
                                 const std::vector<Group>& groups,
                                 const std::function<bool()>& was_interrupted,
                                 const Task& enqueue) {
  if (is_device_thread) {
    throw Failure(kFailedPrecondition,
                  "A callback of a program on several NPUs cannot run another such program. Use "
                  "NumPy there, or arrays on one device.");
  }
  std::lock_guard lock(devices[0]->runtime.communicators.in_use);
  for (const Device* device : devices) device->stream.CheckNotLost();
  TeamRun run(devices, was_interrupted);
  for (const Group& group : groups) run.Connect(group);
  return run.Run(enqueue);
}

}  // namespace jax_aclnn::executor
