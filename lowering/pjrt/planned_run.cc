#include "pjrt/planned_run.h"

#include "pjrt/launcher.h"

namespace jax_aclnn::pjrt {

Event PlannedRun::Run(const std::vector<const Event*>& inputs, Replayer& replayer) {
  Event done{&device_};
  device_.Use(done.turns, [&](Stream& stream) {
    // Within the turn, so that a fault which is not yet known will be held against it too.
    for (const Event* input : inputs) input->CheckNotFailed();
    TakeMemory(stream);
    std::vector<Buffer> homes;
    homes.reserve(homes_.size());
    for (const Allocation& home : homes_) homes.push_back(home ? *home : Buffer());
    // Last, because until then an arena that is larger than we need can still make way.
    Noting("needed for", layout_.arena.purpose,
           [&] { homes[program_.arena_home()] = stream.HoldArena(layout_.arena.bytes); });
    const Device::InUse counted(device_, layout_.arena.bytes);
    Enqueue(stream, homes, replayer);
  });
  return done;
}

Allocation PlannedRun::Unspoilt(size_t parameter) const {
  if (const auto copied = originals_.find(parameter); copied != originals_.end())
    return copied->second;
  return has_begun_ ? nullptr : homes_[parameter];
}

void PlannedRun::TakeMemory(Stream& stream) {
  // The layout writes over what was donated, which something else may still refer to.
  for (const size_t parameter : program_.donated) {
    Allocation& home = homes_[parameter];
    if (home.use_count() == 1) continue;
    Noting("needed for", "a copy of a donated argument that is still in use", [&] {
      Allocation copy = device_.Allocate(home->bytes);
      stream.EnqueueCopyOnDevice(*copy, *home);
      originals_[parameter] = std::exchange(home, std::move(copy));
    });
  }
  homes_.emplace_back();
  for (const Home& result : layout_.new_results) {
    Noting("needed for", result.purpose, [&] { homes_.push_back(device_.Allocate(result.bytes)); });
  }
}

void PlannedRun::Enqueue(Stream& stream, const std::vector<Buffer>& homes, Replayer& replayer) {
  const Replayer::Captured* captured = replayer.Prepare(rank_, stream, homes);
  has_begun_ = true;
  captured ? replayer.Replay(rank_, stream, *captured, homes)
           : replayer.LaunchEach(rank_, stream, homes);
}

}  // namespace jax_aclnn::pjrt
