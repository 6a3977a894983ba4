#include "executor/team_run.h"

#include <algorithm>

#include "executor/connection.h"
#include "executor/handshake.h"
#include "runtime/runtime.h"

namespace jax_aclnn::executor {
namespace {

using std::chrono::milliseconds;
using Task = std::function<void(const Rank&)>;

constexpr milliseconds kSignalInterval(50);
// By then a thread that left a meeting is inside HCCL or past it, and will not enter it again.
constexpr milliseconds kGrace(1000);

thread_local bool is_device_thread = false;

Failure Interruption() { return {kCancelled, "The program was interrupted."}; }

class TeamRun {
 public:
  TeamRun(const Placement& placement, const std::function<bool()>& was_interrupted)
      : placement_(placement), was_interrupted_(was_interrupted) {}

  std::optional<Failure> Run(const std::vector<Group>& groups, const Task& task);
  void RunJointly(const JointProgram& joint, const std::vector<Group>& groups, const Task& task);

 private:
  // Returns why the run did not start, in any process. It throws what must end the job.
  std::optional<Failure> TryJointly(const std::vector<Group>& groups, const Task& task);
  void Connect(const Group& group);
  // Returns the team once all its threads have left, or a failure has done damage.
  std::shared_ptr<Team> Start(const Task& task, bool may_interrupt);
  // Frees the devices that wait for a call which one of them never made.
  void Recover(Team& team, const std::vector<Communicators::Devices>& groups);

  const Placement& placement_;
  const std::function<bool()>& was_interrupted_;
  const std::vector<Device*> devices_ = OwnDevices(placement_.devices);
  Communicators& communicators_ = devices_[0]->runtime.communicators;
  std::shared_ptr<JointRun> joint_;
  std::shared_ptr<Team> latest_team_;
  std::vector<Communicators::Devices> groups_;
  std::vector<Communicators::Handles> handles_;
};

void TeamRun::Connect(const Group& group) {
  Communicators::Devices& members = groups_.emplace_back();
  for (const int64_t i : group) members.emplace_back(placement_.devices[i], placement_.ids[i]);
  const bool is_here =
      std::any_of(group.begin(), group.end(), [&](int64_t i) { return placement_.devices[i]; });
  if (is_here && !communicators_.Has(members)) {
    communicators_.hccl.api();  // Loads it.
    const auto connection = std::make_shared<Connection>(
        Connection{group, communicators_.Get(members), "root/" + std::to_string(groups_.size())});
    const auto team = Start([connection](const Rank& rank) { JoinCommunicator(*connection, rank); },
                            /*may_interrupt=*/false);
    if (const auto failure = team->failure()) {
      if (joint_) throw *failure;
      team->Fail(*failure, Team::kCommunicators);
      Recover(*team, {members});
      throw *failure;
    }
  }
  handles_.push_back(communicators_.Get(members));
}

void TeamRun::RunJointly(const JointProgram& joint, const std::vector<Group>& groups,
                         const Task& task) {
  Job& job = *placement_.job;
  joint_ = job.Begin(joint);
  Cleanup end([&] { job.End(*joint_); });
  std::optional<Failure> refusal;
  try {
    refusal = TryJointly(groups, task);
  } catch (...) {
    const Failure failure = CurrentFailure();
    job.Fail(failure.message);
    if (latest_team_) latest_team_->AwaitAll(kGrace);  // Then what it never touched is given back.
    if (failure.code == kCancelled) throw;
    for (const Device* device : devices_) device->stream.CheckNotLost();
    job.CheckNotFailed();
  }
  if (refusal) throw *refusal;
}

std::optional<Failure> TeamRun::TryJointly(const std::vector<Group>& groups, const Task& task) {
  Job& job = *placement_.job;
  const auto check = [&] {
    if (was_interrupted_()) throw Interruption();
  };
  // Processes whose programs differ could not even make their communicators.
  if (joint_->is_first) {
    if (auto refusal = job.Confer(*joint_, "program", std::nullopt, check)) return refusal;
  }
  for (const Group& group : groups) Connect(group);
  Connect(joint_->everyone);
  const auto team = Start(task, /*may_interrupt=*/true);
  const auto failure = team->failure();
  if (!failure) return std::nullopt;
  if (team->damage() != Team::kNone) throw *failure;
  const bool is_ours = joint_->stage == JointRun::kBeforeHandshake;
  if (is_ours && Start(Decline, /*may_interrupt=*/true)->failure()) throw *failure;
  return job.Confer(*joint_, "refusal", is_ours ? failure : std::nullopt, check).value_or(*failure);
}

std::optional<Failure> TeamRun::Run(const std::vector<Group>& groups, const Task& task) {
  for (const Group& group : groups) Connect(group);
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
  const auto team = latest_team_ = std::make_shared<Team>(placement_.devices);
  for (const size_t position : team->everyone) {
    Device& device = *placement_.devices[position];
    const auto take_part = [rank = Rank{device, position, team.get(), handles_, placement_.job,
                                        joint_},
                            team, own = std::make_shared<Task>(task)] {
      is_device_thread = true;
      try {
        (*own)(rank);
      } catch (...) {
        // Its other threads may be waiting for a process that waits for this one.
        const bool ends_job = rank.joint && rank.joint->stage == JointRun::kStarted;
        team->Fail(CurrentFailure("on", rank.device.name), ends_job ? Team::kDevices : Team::kNone);
      }
      *own = nullptr;  // So that the caller alone holds what the task refers to.
      team->Leave();
    };
    try {
      device.worker.Post(take_part);
    } catch (...) {
      team->Fail(CurrentFailure());
      team->Leave();
    }
  }
  while (!team->AwaitAll(kSignalInterval) && team->damage() == Team::kNone) {
    try {
      if (joint_) placement_.job->CheckNotFailed();
    } catch (const Failure& failure) {
      team->Fail(failure, Team::kDevices);  // Its threads may be inside HCCL for minutes more.
    }
    if (!may_interrupt || !was_interrupted_()) continue;
    may_interrupt = false;
    team->Fail(Interruption(), joint_ ? Team::kDevices : Team::kNone);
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

std::optional<Failure> RunOnEach(const Placement& placement,
                                 const std::optional<JointProgram>& joint,
                                 const std::vector<Group>& groups,
                                 const std::function<bool()>& was_interrupted,
                                 const Task& enqueue) {
  if (is_device_thread) {
    throw Failure(kFailedPrecondition,
                  "A callback of a program on several NPUs cannot run another such program. Use "
                  "NumPy there, or arrays on one device.");
  }
  const std::vector<Device*> devices = OwnDevices(placement.devices);
  std::lock_guard lock(devices[0]->runtime.communicators.in_use);
  for (const Device* device : devices) device->stream.CheckNotLost();
  TeamRun run(placement, was_interrupted);
  if (!joint) return run.Run(groups, enqueue);
  run.RunJointly(*joint, groups, enqueue);
  return std::nullopt;
}

}  // namespace jax_aclnn::executor
