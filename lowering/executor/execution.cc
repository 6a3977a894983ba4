#include "executor/execution.h"

#include <algorithm>

#include "executor/collective.h"
#include "executor/handshake.h"

namespace jax_aclnn::executor {

// It waits, or a fault in unrelated work could spoil the constants for every later run.
Shard::Shard(const Program& program, Device& device, std::atomic<bool>& may_replay)
    : device(device), replayer(program, may_replay), stretches(program, device, may_replay) {
  if (program.constants.empty()) return;
  TurnRange turns;
  Noting("needed for", "the constants of " + program.name, [&] {
    device.Use(turns, [&] {
      for (const auto& [slot, bytes] : program.constants) {
        constants.push_back(device.Allocate(bytes.size()));
        device.stream.CopyToDevice(*constants.back(), bytes.data());
      }
    });
  });
}

Execution::Execution(const Program& program, Shard& shard, Arguments arguments,
                     bool is_deterministic, bool is_first, Profile::Run profiled)
    : program_(program),
      shard_(shard),
      inputs_(std::move(arguments.made_in)),
      is_deterministic_(is_deterministic),
      is_first_(is_first),
      profiled_(std::move(profiled)),
      allocations_(std::move(arguments.memory)) {
  allocations_.insert(allocations_.end(), shard.constants.begin(), shard.constants.end());
  allocations_.resize(program.allocations.size());
}

void Execution::Run(const Rank& rank, const Host& host) {
  const bool has_collectives = !program_.groups.empty();
  if (has_collectives) device_.FinishWatching();
  Cleanup finish([&] {
    LetGoOfScratch();
    if (rank.joint) rank.job->NoteEnqueued(*rank.joint, device_, turns_);
    if (has_collectives && (is_replayed_ || (rank.joint && interpreter_))) {
      device_.Watch(turns_, rank.team->devices);
    }
  });
  const auto take_turn = [&](auto body) {
    device_.Use(turns_, [&] {
      // Within the turn, so that the next one finds the arena free.
      bool goes_on = false;
      Cleanup let_go([&] {
        if (!goes_on) LetGoOfScratch();
      });
      body();
      goes_on = !results_;
    });
  };
  take_turn([&] { Begin(rank); });
  while (!results_) {
    if (const HostOperation* operation = std::exchange(interpreter_->host_operation, nullptr)) {
      Noting("called from", operation->source, [&] { RunOnHost(*operation, host); });
    } else if (rank.team) {
      rank.team->CheckNotFailed();
    } else if (host.was_interrupted()) {
      throw Failure(kCancelled, program_.name + " was interrupted.");
    }
    take_turn([&] { Continue(); });
  }
}

void Execution::Begin(const Rank& rank) {
  // Within the turn, so that a fault which is not yet known will be held against it too.
  for (const TurnRange input : inputs_) {
    if (const auto fault = device_.stream.turns().FaultIn(input)) throw *fault;
  }
  if (!program_.groups.empty()) PrepareCollectives(rank, is_deterministic_);
  TakeAllocations();
  if (is_first_) BackUp();
  Bindings bindings;
  try {
    bindings = TakeScratch(rank);
  } catch (const Failure& failure) {
    // The arena that it holds may be larger than it needs, and so leave the workspace no room.
    LetGoOfScratch();
    if (failure.code != kResourceExhausted || !device_.DropScratch()) throw;
    bindings = TakeScratch(rank);
  }
  arena_in_use_.emplace(device_, program_.allocations[program_.arena].bytes);
  Replayer& replayer = shard_.replayer;
  // MSPTI knows nothing of the kernels of a graph that was captured before it started.
  const Replayer::Captured* captured = profiled_ ? nullptr : replayer.Prepare(rank, bindings);

  // No device may spend its share of the state until all have their memory.
  if (rank.team && (!program_.donated.empty() || !program_.groups.empty())) ShakeHands(rank);
  if (rank.joint && profiled_) {
    static const Launch& kHandshake = *new Launch{"HcclAllGather"};
    profiled_.Collective(device_, kHandshake, "handshake");
  }
  if (captured && !program_.groups.empty()) is_written_early_ = captured->is_written_early;
  if (captured) replayer.Replay(rank, *captured, bindings, is_replayed_);
  if (is_replayed_) {
    results_ = captured->results;
  } else {
    const bool has_stretches = !profiled_ && shard_.stretches.BeginRun(bindings.allocations);
    interpreter_.emplace(program_, rank, std::move(bindings)).profiled = profiled_;
    if (has_stretches) interpreter_->stretches = &shard_.stretches;
    Continue();
  }
}

void Execution::TakeAllocations() {
  // The program writes over what was donated, which something else may still refer to.
  for (const size_t parameter : program_.donated) {
    Allocation& own = allocations_[parameter];
    if (own.use_count() == 1) continue;
    Noting("needed for", "a copy of a donated argument that is still in use", [&] {
      originals_[parameter] = std::exchange(own, Duplicate(*own, program_.allocations[parameter]));
    });
  }
  for (size_t i = program_.arena + 1; i < allocations_.size(); ++i) {
    const AllocationSize& result = program_.allocations[i];
    if (allocations_[i]) continue;
    Noting("needed for", result.purpose, [&] {
      allocations_[i] =
          result.is_on_host ? device_.AllocateOnHost(result.bytes) : device_.Allocate(result.bytes);
    });
  }
}

Allocation Execution::Duplicate(const Buffer& original, const AllocationSize& size) {
  if (!size.is_on_host) {
    Allocation copy = device_.Allocate(original.bytes);
    device_.stream.EnqueueCopy(*copy, original.data);
    return copy;
  }
  Allocation copy = device_.AllocateOnHost(original.bytes);
  device_.stream.Synchronize();
  std::copy_n(static_cast<char*>(original.data), original.bytes, static_cast<char*>(copy->data));
  return copy;
}

// Only running an FFI handler tells how much scratch memory it takes. The copies are on the host,
// where they cannot be what leaves it none.
void Execution::BackUp() {
  for (const size_t parameter : program_.DonationsWrittenBeforeAHandler()) {
    Allocation& own = allocations_[parameter];
    if (originals_.count(parameter)) continue;
    if (const AllocationSize& size = program_.allocations[parameter]; size.is_on_host) {
      originals_[parameter] = std::exchange(own, Duplicate(*own, size));
      continue;
    }
    std::vector<char> bytes(own->bytes);
    device_.stream.CopyToHost(bytes.data(), *own);
    backups_[parameter] = std::move(bytes);
  }
}

void Execution::RestoreBackups() {
  for (const auto& backup : backups_) {
    const Allocation& own = allocations_[backup.first];
    device_.Use(turns_, [&] { device_.stream.CopyToDevice(*own, backup.second.data()); });
    originals_[backup.first] = own;
  }
}

// It comes last, because until then blocks that are larger than we need can still make way.
Bindings Execution::TakeScratch(const Rank& rank) {
  const AllocationSize& arena = program_.allocations[program_.arena];
  Noting("needed for", arena.purpose,
         [&] { allocations_[program_.arena] = device_.TakeScratch(Device::kArena, arena.bytes); });
  Bindings bindings{{}, {}, is_deterministic_};
  bindings.allocations.reserve(allocations_.size());
  for (const Allocation& each : allocations_) bindings.allocations.push_back(*each);

  std::optional<uint64_t>& bytes = shard_.workspace_bytes[is_deterministic_];
  if (!bytes) bytes = Interpreter(program_, rank, bindings).Rehearse();
  try {
    workspace_ = device_.TakeScratch(Device::kWorkspace, *bytes);
  } catch (...) {
    throw CurrentFailure("needed for", "the workspace of the kernels of " + program_.name);
  }
  bindings.workspace = *workspace_;
  for (const Stream::Side side : program_.sides) device_.stream.Open(side);
  if (is_first_ && !program_.groups.empty()) {
    const bool is_required = !program_.donated.empty() && program_.MayNeedScratchForHccl();
    LeaveRoomForAlgorithms(device_, is_required);
  }
  return bindings;
}

void Execution::Continue() {
  interpreter_->Run();
  if (!interpreter_->is_done()) return;
  results_ = interpreter_->Results();
  std::optional<uint64_t>& bytes = shard_.workspace_bytes[is_deterministic_];
  bytes = std::max(*bytes, interpreter_->tally().largest_workspace);
  shard_.replayer.NoteRun(*interpreter_, is_deterministic_);
}

// Between two turns, because Python may run other programs meanwhile.
void Execution::RunOnHost(const HostOperation& operation, const Host& host) {
  const auto buffer = [&](Slot slot) { return interpreter_->buffer(slot); };
  device_.Await(turns_);
  std::vector<std::vector<char>> arrays;
  std::vector<void*> pointers;
  for (const auto* slots : {&operation.operands, &operation.results}) {
    for (const Slot slot : *slots)
      pointers.push_back(arrays.emplace_back(buffer(slot).bytes).data());
  }
  auto pointer = pointers.begin();
  for (const Slot slot : operation.operands) {
    device_.stream.CopyFinishedToHost(*pointer++, buffer(slot));
  }
  host.run(operation.number, pointers);
  device_.Use(turns_, [&] {
    for (const Slot slot : operation.results) device_.staging.Upload(buffer(slot), *pointer++);
  });
}

void Execution::LetGoOfScratch() {
  allocations_[program_.arena] = workspace_ = nullptr;
  arena_in_use_.reset();
}

std::vector<Allocation> Execution::Results() const {
  std::vector<Allocation> results;
  for (const size_t i : *results_) results.push_back(allocations_[i]);
  return results;
}

Allocation Execution::Unspoilt(size_t parameter, bool is_held_up) const {
  if (const auto copied = originals_.find(parameter); copied != originals_.end()) {
    return copied->second;
  }
  // Such a graph waits for good in its first collective of all the devices.
  const bool is_written = is_replayed_
                              ? !is_held_up || is_written_early_[parameter]
                              : interpreter_ && interpreter_->tally().is_written[parameter];
  return is_written ? nullptr : allocations_[parameter];
}

}  // namespace jax_aclnn::executor
