#include "pjrt/executor.h"

#include "pjrt/python.h"

namespace jax_aclnn::pjrt {
namespace {

using Clock = std::chrono::steady_clock;

// After this long a loop lets other threads at the stream, and Python at its signals.
constexpr std::chrono::milliseconds kLongestTurn(50);

}  // namespace

Executor::Executor(const Instructions& program, const Rank& rank)
    : program_(program),
      rank_(rank),
      slots_(program.slot_count),
      launcher_(program, rank),
      done_{&device_} {}

void Executor::Put(Slot slot, Allocation memory) {
  launcher_.buffers[slot] = memory ? *memory : Buffer();
  slots_[slot] = std::move(memory);
}

const Allocation& Executor::Get(Slot slot) const {
  if (!slots_[slot]) throw Status(kInternal, program_.name + " reads memory that it has freed.");
  return slots_[slot];
}

Event Executor::Run(const std::vector<const Event*>& inputs) {
  bool is_first_turn = true;
  do {
    device_.Use(done_.turns, [&](Stream& stream) {
      // Within the turn, so that a fault which is not yet known will be held against it too.
      if (std::exchange(is_first_turn, false)) {
        for (const Event* input : inputs) input->CheckNotFailed();
      }
      stream_ = &stream;
      TakeTurn();
    });
    if (const HostOperation* operation = std::exchange(host_operation_, nullptr)) {
      Noting("called from", operation->source, [&] { RunOnHost(*operation); });
    } else if (must_yield_ && rank_.team) {
      rank_.team->CheckNotFailed();
    } else if (must_yield_ && python::WasInterrupted()) {
      throw Status(kCancelled, program_.name + " was interrupted.");
    }
  } while (next_ < program_.body.size());
  return done_;
}

void Executor::TakeTurn() {
  deadline_ = Clock::now() + kLongestTurn;
  must_yield_ = false;
  while (next_ < program_.body.size() && !must_yield_) {
    std::visit([&](const auto& instruction) { Step(instruction); }, program_.body[next_++]);
  }
}

// Between two turns, because Python may run other programs meanwhile.
void Executor::RunOnHost(const HostOperation& operation) {
  device_.Await(done_.turns);
  std::vector<std::vector<char>> arrays;
  std::vector<void*> pointers;
  for (const auto* slots : {&operation.operands, &operation.results}) {
    for (const Slot slot : *slots) pointers.push_back(arrays.emplace_back(Get(slot)->bytes).data());
  }
  auto pointer = pointers.begin();
  for (const Slot slot : operation.operands) device_.CopyFinishedToHost(*pointer++, *Get(slot));
  python::RunOnHost(program_.number, operation.number, pointers);
  device_.Use(done_.turns, [&](Stream& stream) {
    for (const Slot slot : operation.results) stream.EnqueueCopyToDevice(*Get(slot), *pointer++);
  });
}

void Executor::Step(const Allocate& instruction) {
  for (const Slot slot : instruction.reusable) {
    const Allocation& memory = Get(slot);
    if (memory.use_count() == 1 && memory->bytes == instruction.bytes) {
      return Put(instruction.slot, memory);
    }
  }
  Noting("needed for", instruction.purpose,
         [&] { Put(instruction.slot, device_.Allocate(instruction.bytes)); });
}

void Executor::Step(const MakeUnique& instruction) {
  if (Get(instruction.slot).use_count() == 1) return;
  Noting("needed for", instruction.purpose, [&] {
    const Buffer& shared = *Get(instruction.slot);
    Allocation copy = device_.Allocate(shared.bytes);
    stream_->EnqueueCopyOnDevice(*copy, shared);
    Put(instruction.slot, std::move(copy));
  });
}

void Executor::Step(const Fetch& instruction) {
  Get(instruction.slot);
  launcher_.Run(instruction, *stream_);
}

void Executor::Step(const JumpIfEqual& instruction) {
  if (!launcher_.IsTaken(instruction)) return;
  must_yield_ = instruction.target < next_ && Clock::now() > deadline_;
  next_ = instruction.target;
}

void Executor::Step(const HostOperation& instruction) {
  host_operation_ = &instruction;
  must_yield_ = true;
}

void Executor::Step(const ForeignCall& instruction) {
  Noting("called from", instruction.source,
         [&] { CallForeignHandler(instruction, launcher_.buffers, device_, *stream_); });
}

}  // namespace jax_aclnn::pjrt
