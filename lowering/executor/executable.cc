#include "executor/executable.h"

#include <algorithm>
#include <shared_mutex>

#include "executor/team_run.h"

namespace jax_aclnn::executor {

Executable::Executable(Program program, Placement placement, Host host)
    : program_(std::move(program)), placement_(std::move(placement)), host_(std::move(host)) {
  if (devices_.empty()) return;
  FindKernels();
  if (JoinsProcesses()) {
    joint_ = placement_.Jointly(program_.name, program_.groups);
    // All ranks would have to capture a collective together, and so to ask each other.
    program_.is_all_stretches = std::exchange(program_.is_replayable, false);
    program_.has_stretches |= program_.is_all_stretches;
  }
  for (Device* device : devices_) shards_.emplace_back(program_, *device, may_replay_);
  for (auto& [slot, bytes] : program_.constants) std::string().swap(bytes);
}

bool Executable::JoinsProcesses() const {
  if (!placement_.job) return false;
  return std::any_of(program_.groups.begin(), program_.groups.end(), [&](const Group& group) {
    const auto process = [&](int64_t position) { return placement_.processes[position]; };
    return std::any_of(group.begin(), group.end(),
                       [&](int64_t position) { return process(position) != process(group[0]); });
  });
}

void Executable::FindKernels() {
  Runtime& runtime = devices_[0]->runtime;
  std::shared_lock lock(runtime.in_use);
  for (Instruction& instruction : program_.body) {
    auto* kernel = std::get_if<KernelLaunch>(&instruction);
    if (kernel) Explaining(kernel->launch, runtime, [&] { runtime.Prepare(kernel->launch); });
  }
}

std::vector<Executable::Results> Executable::Run(std::vector<Arguments>& arguments,
                                                 bool is_deterministic) {
  const auto executions = std::make_shared<Executions>();
  const Profile::Run profiled = Profile::BeginRun(number_, program_.name);
  for (size_t i = 0; i < shards_.size(); ++i) {
    executions->emplace_back(program_, shards_[i], std::exchange(arguments[i], {}),
                             is_deterministic, /*is_first=*/!has_run_[is_deterministic], profiled);
  }
  try {
    placement_.devices.size() == 1 ? executions->front().Run({*devices_[0]}, host_)
                                   : RunAsTeam(executions, is_deterministic);
  } catch (...) {
    for (Arguments& each : arguments) each.memory.resize(program_.parameter_count);
    // A thread that still has a share in them is stuck on a lost device.
    if (executions.use_count() == 1) GiveBack(*executions, arguments);
    throw;
  }
  has_run_[is_deterministic] = true;
  std::vector<Results> results;
  for (const Execution& each : *executions) results.push_back({each.Results(), each.turns()});
  return results;
}

void Executable::GiveBack(Executions& executions, std::vector<Arguments>& arguments) const {
  const bool is_held_up =
      !program_.groups.empty() &&
      !std::all_of(executions.begin(), executions.end(), std::mem_fn(&Execution::has_started));
  FirstFailure ignored;  // The run's own failure is what matters.
  for (Execution& each : executions) ignored.Try([&] { each.RestoreBackups(); });
  for (const size_t parameter : program_.donated) {
    const auto is_whole = [&](const Execution& each) {
      return each.Unspoilt(parameter, is_held_up);
    };
    if (!std::all_of(executions.begin(), executions.end(), is_whole)) continue;
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments[i].memory[parameter] = executions[i].Unspoilt(parameter, is_held_up);
    }
  }
}

void Executable::RunAsTeam(const std::shared_ptr<Executions>& executions, bool is_deterministic) {
  const auto enqueue = [self = shared_from_this(), executions](const Rank& rank) {
    const std::vector<Device*>& own = self->devices_;
    (*executions)[std::find(own.begin(), own.end(), &rank.device) - own.begin()].Run(rank,
                                                                                     self->host_);
  };
  std::optional<JointProgram> joint = joint_;
  if (joint && is_deterministic) {
    joint->name += " under deterministic()";
    joint->fingerprint += '!';
  }
  // Only a capture, or a first replay, costs the communicators and yet leaves all else as it was.
  while (const auto failure =
             RunOnEach(placement_, joint, program_.groups, host_.was_interrupted, enqueue)) {
    GiveUpReplay(program_, may_replay_, *failure);
  }
}

}  // namespace jax_aclnn::executor
