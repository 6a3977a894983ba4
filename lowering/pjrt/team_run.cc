#include "pjrt/team_run.h"

#include "pjrt/python.h"

namespace jax_aclnn::pjrt {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kSignalInterval(50);
// By then a thread that left a meeting is inside HCCL or past it, and will not enter it again.
constexpr milliseconds kGrace(1000);

thread_local bool is_device_thread = false;

std::vector<Communicators::Devices> DevicesOf(const std::vector<Group>& groups,
                                              const std::vector<Device*>& devices) {
  std::vector<Communicators::Devices> all;
  for (const Group& group : groups) {
    Communicators::Devices& ids = all.emplace_back();
    for (const int64_t position : group) ids.push_back(devices[position]->id);
  }
  return all;
}

std::vector<Communicators::Handles> Connect(const std::vector<Communicators::Devices>& groups,
                                            const std::vector<Device*>& devices) {
  std::vector<Communicators::Handles> handles;
  if (groups.empty()) return handles;
  TurnRange turns;
  // So that each has a stream to abort, should the run break before it gets there.
  for (Device* device : devices) device->Use(turns, [](Stream&) {});
  devices[0]->Use(turns, [&](Stream&) {
    for (const auto& group : groups)
      handles.push_back(devices[0]->runtime.communicators.Get(group));
  });
  return handles;
}

// Frees the devices that wait for a call which one of them never made.
void Recover(Team& team, const std::vector<Communicators::Devices>& groups,
             const std::vector<Device*>& devices) {
  Communicators& communicators = devices[0]->runtime.communicators;
  const Error reason(
      Error::kRefused,
      "this work was dropped, because a later collective failed on one of its devices");
  FirstFailure failure;
  const auto abort = [&] {
    for (Device* device : devices) failure.Try([&] { device->Abort(reason); });
  };
  const auto disconnect = [&] {
    for (const auto& group : groups) failure.Try([&] { communicators.Destroy(group); });
  };
  if (!team.AwaitAll(kGrace)) {
    abort();
    disconnect();
    while (!team.AwaitAll(kGrace)) abort();
  }
  abort();
  for (Device* device : devices) {
    TurnRange turns;
    failure.Try([&] {
      device->Use(turns, [](Stream& stream) {
        stream.Synchronize();
        stream.DropGraphs();
      });
    });
  }
  disconnect();
  failure.Rethrow();
}

}  // namespace

void RunAsTeam(const std::vector<Device*>& devices, const std::vector<Group>& groups,
               bool is_deterministic, const std::function<void(const Rank&)>& enqueue) {
  if (is_device_thread) {
    throw Status(kFailedPrecondition,
                 "A callback of a program on several NPUs cannot run another such program. Use "
                 "NumPy there, or arrays on one device.");
  }
  std::lock_guard lock(devices[0]->runtime.communicators.in_use);
  static std::atomic<uint64_t> runs{0};
  const uint64_t run = ++runs;
  const auto device_groups = DevicesOf(groups, devices);
  const auto communicators = Connect(device_groups, devices);

  // Shared, because a thread still holds the team's mutex when it has been seen to leave.
  const auto team = std::make_shared<Team>(devices.size());
  for (size_t position = 0; position < devices.size(); ++position) {
    const Rank rank{*devices[position], is_deterministic, position,
                    team.get(),         &communicators,   run};
    const auto take_part = [rank, team, &enqueue] {
      is_device_thread = true;
      try {
        enqueue(rank);
      } catch (...) {
        team->Fail(CurrentStatus("on", rank.device.name));
      }
      team->Leave();
    };
    if (const std::unique_ptr<Status> failed{
            Attempt([&] { rank.device.worker.Post(take_part); })}) {
      team->Fail(*failed);
      team->Leave();
    }
  }

  bool was_interrupted = false;
  while (!team->AwaitAll(kSignalInterval) && !team->is_broken()) {
    if (was_interrupted || !python::WasInterrupted()) continue;
    was_interrupted = true;
    team->Fail({kCancelled, "The program was interrupted."});
  }
  if (team->is_broken()) {
    Status status = *team->failure();
    status.message += "\n  The work that was queued on the program's devices has been dropped.";
    if (const std::unique_ptr<Status> failed{
            Attempt([&] { Recover(*team, device_groups, devices); })}) {
      status.message += "\n  That failed too: " + failed->message;
    }
    throw status;
  }
  team->CheckNotFailed();
}

}  // namespace jax_aclnn::pjrt
