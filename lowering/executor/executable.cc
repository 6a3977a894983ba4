#include "executor/executable.h"

#include <algorithm>
#include <shared_mutex>

#include "executor/team_run.h"

namespace jax_aclnn::executor {

Executable::Executable(Program program, std::vector<Device*> devices, Host host)
    : program_(std::move(program)), devices_(std::move(devices)), host_(std::move(host)) {
  FindKernels();
  for (Device* device : devices_) shards_.emplace_back(program_, *device, may_replay_);
  for (auto& [slot, bytes] : program_.constants) std::string().swap(bytes);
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
                             is_deterministic, profiled);
  }
  try {
    devices_.size() == 1 ? executions->front().Run({*devices_[0]}, host_) : RunAsTeam(executions);
  } catch (...) {
    for (Arguments& each : arguments) each.memory.resize(program_.parameter_count);
    // A thread that still has a share in them is stuck on a lost device.
    if (executions.use_count() > 1) throw;
    for (const size_t parameter : program_.donated) {
      const auto is_whole = [&](const Execution& each) { return each.Unspoilt(parameter); };
      if (!std::all_of(executions->begin(), executions->end(), is_whole)) continue;
      for (size_t i = 0; i < arguments.size(); ++i) {
        arguments[i].memory[parameter] = (*executions)[i].Unspoilt(parameter);
      }
    }
    throw;
  }
  std::vector<Results> results;
  for (const Execution& each : *executions) results.push_back({each.Results(), each.turns()});
  return results;
}

void Executable::RunAsTeam(const std::shared_ptr<Executions>& executions) {
  const auto enqueue = [self = shared_from_this(), executions](const Rank& rank) {
    (*executions)[rank.position].Run(rank, self->host_);
  };
  // Only a capture, or a first replay, costs the communicators and yet leaves all else as it was.
  while (const auto failure =
             RunOnEach(devices_, program_.groups, host_.was_interrupted, enqueue)) {
    GiveUpReplay(program_, may_replay_, *failure);
  }
}

}  // namespace jax_aclnn::executor
