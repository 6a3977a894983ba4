// A program that is loaded on its devices.
#pragma once

#include <deque>

#include "executor/execution.h"
#include "executor/placement.h"

namespace jax_aclnn::executor {

class Executable : public std::enable_shared_from_this<Executable> {
 public:
  struct Results {
    std::vector<Allocation> memory;
    TurnRange made_in;
  };

  // Finds the kernels, and uploads the constants.
  Executable(Program program, Placement placement, Host host);

  // Returns once all is enqueued. It takes the memory of the arguments, which are for this
  // process's devices, in the order of their positions.
  // After a failure it gives back each donated one that is still whole on every device.
  std::vector<Results> Run(std::vector<Arguments>& arguments, bool is_deterministic);

  const Program& program() const { return program_; }

 private:
  using Executions = std::deque<Execution>;

  void FindKernels();
  bool JoinsProcesses() const;
  void GiveBack(Executions& executions, std::vector<Arguments>& arguments) const;
  void RunAsTeam(const std::shared_ptr<Executions>& executions, bool is_deterministic);

  static inline std::atomic<uint64_t> count_{0};
  const uint64_t number_ = ++count_;
  Program program_;
  const Placement placement_;
  const std::vector<Device*> devices_ = OwnDevices(placement_.devices);
  std::optional<JointProgram> joint_;
  const Host host_;
  std::deque<Shard> shards_;
  std::atomic<bool> has_run_[2] = {};  // To its end, without and with the deterministic mode.
  std::atomic<bool> may_replay_{program_.is_replayable || program_.has_stretches};
};

}  // namespace jax_aclnn::executor
