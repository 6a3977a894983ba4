#include "pjrt/shard.h"

#include <algorithm>

#include "base/text.h"
#include "pjrt/executor.h"
#include "pjrt/planned_run.h"

namespace jax_aclnn::pjrt {

// It waits, or a fault in unrelated work could spoil the constants for every later run.
Shard::Shard(const Instructions& program, Device& device) : program_(program), device_(device) {
  if (program.constants.empty()) return;
  TurnRange turns;
  Noting("needed for", "the constants of " + program.name, [&] {
    device.Use(turns, [&](Stream& stream) {
      for (const auto& [slot, bytes] : program.constants) {
        constants_.push_back(device.Allocate(bytes.size()));
        stream.CopyToDevice(*constants_.back(), bytes.data());
      }
    });
  });
}

void Shard::CheckArguments(Array* const* arrays, size_t count) const {
  const auto refuse = [&](const std::string& problem) {
    throw Status(kInvalidArgument, program_.name + " was compiled for " + problem + '.');
  };
  if (count != program_.parameters.size()) {
    refuse(std::to_string(program_.parameters.size()) + " arguments, but got " +
           std::to_string(count));
  }
  for (size_t i = 0; i < count; ++i) {
    const Array& array = *arrays[i];
    if (&array.device() != &device_)
      refuse(device_.name + ", but an argument is on " + array.device().name);
    if (array.type.bytes() != program_.parameters[i].bytes()) {
      refuse(FormatShape(program_.parameters[i].dims) + " as argument " + std::to_string(i) +
             ", but got " + FormatShape(array.type.dims) + " or another dtype");
    }
  }
}

Event Shard::Run(const Rank& rank, Array* const* arrays, const std::vector<int64_t>& kept,
                 std::vector<Allocation>& results) {
  Arguments arguments;
  for (size_t i = 0; i < program_.parameters.size(); ++i) {
    arguments.memory.push_back(arrays[i]->memory());
    arguments.ready.push_back(&arrays[i]->ready);
  }
  for (const size_t i : program_.donated) {
    if (std::find(kept.begin(), kept.end(), i) != kept.end()) continue;
    arrays[i]->Delete();
    arguments.donated.emplace_back(i, arrays[i]);
  }
  return program_.layout ? RunPlanned(rank, std::move(arguments), results)
                         : RunUnplanned(rank, std::move(arguments), results);
}

Event Shard::RunPlanned(const Rank& rank, Arguments arguments, std::vector<Allocation>& results) {
  arguments.memory.insert(arguments.memory.end(), constants_.begin(), constants_.end());
  PlannedRun run(program_, rank, std::move(arguments.memory));
  try {
    const Event done = run.Run(arguments.ready, replayer_);
    for (size_t i = 0; i < results.size(); ++i) results[i] = run.Result(i);
    return done;
  } catch (...) {
    // A capture that fails, or an arena that does not fit, should not cost the caller its state.
    for (const auto& [i, array] : arguments.donated) array->Restore(run.Unspoilt(i));
    throw;
  }
}

Event Shard::RunUnplanned(const Rank& rank, Arguments arguments, std::vector<Allocation>& results) {
  Executor executor(program_, rank);
  for (size_t i = 0; i < arguments.memory.size(); ++i) {
    executor.Put(i, std::move(arguments.memory[i]));
  }
  for (size_t i = 0; i < constants_.size(); ++i) {
    executor.Put(program_.constants[i].first, constants_[i]);
  }
  const Event done = executor.Run(arguments.ready);
  for (size_t i = 0; i < results.size(); ++i) results[i] = executor.Get(program_.results[i].first);
  return done;
}

}  // namespace jax_aclnn::pjrt
