// CANN's deterministic mode, which belongs to the process and not to a launch.
#pragma once

#include <functional>

#include "cann/acl.h"

namespace jax_aclnn {

class Determinism {
 public:
  explicit Determinism(const acl::Api& api) : api_(api) {}

  // Runs `launch` with the mode on if it is `wanted`, and otherwise as CANN has it. No other
  // launch may overlap this one.
  //
  // CANN 8.5 reads the mode when a device kernel is first used, and never again, and the entry
  // points share device kernels. There, the mode can only be asked for by the first launch, and
  // then stays on for all, so that no kernel is ever first used without it.
  void Run(bool wanted, const std::function<void()>& launch);
  // Whether a launch that does not want the mode can do without Run. Such may overlap.
  bool IsOptional() const {
    return state_ == kLaunchedWithoutMode || state_ == kChosenForEachLaunch;
  }
  // For the emulator, which can start afresh as another release.
  void ForgetLaunches() { state_ = kNoLaunchYet; }

 private:
  enum State { kNoLaunchYet, kLaunchedWithoutMode, kAlwaysOn, kChosenForEachLaunch };

  const acl::Api& api_;
  State state_ = kNoLaunchYet;
};

}  // namespace jax_aclnn
