#include "pjrt/executor.h"

#include <algorithm>

#include "pjrt/exports.h"
#include "pjrt/python.h"
#include "runtime/explain.h"
#include "runtime/trace.h"

namespace jax_aclnn::pjrt {
namespace {

using Clock = std::chrono::steady_clock;

// After this long a loop lets other threads at the stream, and Python at its signals.
constexpr std::chrono::milliseconds kLongestTurn(50);

thread_local bool is_deterministic = false;

int64_t Wrap(uint64_t value, int bits, bool is_signed) {
  const int unused = 64 - bits;
  return is_signed ? static_cast<int64_t>(value << unused) >> unused : value << unused >> unused;
}

uint64_t Evaluate(Compute::Operation operation, int64_t a, int64_t b, int64_t c) {
  const uint64_t wrapping_a = a;
  switch (operation) {
    case Compute::kAdd:
      return wrapping_a + b;
    case Compute::kSubtract:
      return wrapping_a - b;
    case Compute::kMultiply:
      return wrapping_a * b;
    case Compute::kMinimum:
      return std::min(a, b);
    case Compute::kMaximum:
      return std::max(a, b);
    case Compute::kAnd:
      return a & b;
    case Compute::kOr:
      return a | b;
    case Compute::kXor:
      return a ^ b;
    case Compute::kEqual:
      return a == b;
    case Compute::kNotEqual:
      return a != b;
    case Compute::kLess:
      return a < b;
    case Compute::kLessEqual:
      return a <= b;
    case Compute::kSelect:
      return a ? b : c;
    case Compute::kDivide:
      return b == 0 ? -1 : b == -1 ? -wrapping_a : a / b;
    case Compute::kRemainder:
      return b == 0 ? a : b == -1 ? 0 : a % b;
    default:
      return a;
  }
}

void Apply(const Patch& patch, int64_t value, Launch& launch) {
  Argument::Value& argument = launch.arguments[patch.argument].value;
  if (auto* scalar = std::get_if<Scalar>(&argument)) {
    *scalar = Scalar(kInt64, &value);
  } else if (auto* tensor = std::get_if<Tensor>(&argument)) {
    tensor->offset += value;
  } else {
    std::get<std::vector<Tensor>>(argument).at(patch.member).offset += value;
  }
}

// Adds a line to the message of any failure.
template <typename Body>
void Noting(const char* heading, const std::string& text, Body body) {
  try {
    body();
  } catch (...) {
    throw CurrentStatus(heading, text);
  }
}

}  // namespace

Executor::Executor(const Instructions& program, Device& device)
    : program_(program),
      device_(device),
      slots_(program.slot_count),
      buffers_(program.slot_count),
      registers_(program.registers),
      done_{&device} {}

void Executor::Put(Slot slot, Allocation memory) {
  buffers_[slot] = memory ? *memory : Buffer();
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
  Noting("needed for", instruction.purpose,
         [&] { Put(instruction.slot, device_.Allocate(instruction.bytes)); });
}

void Executor::Step(const MakeUnique& instruction) {
  if (Get(instruction.slot).use_count() == 1) return;
  Noting("needed for", instruction.purpose, [&] {
    const Buffer& shared = buffers_[instruction.slot];
    Allocation copy = device_.Allocate(shared.bytes);
    stream_->EnqueueCopyOnDevice(*copy, shared);
    Put(instruction.slot, std::move(copy));
  });
}

void Executor::Step(const LaunchKernel& instruction) {
  if (instruction.patches.empty() && !is_deterministic) return Enqueue(instruction.launch);
  Launch launch = instruction.launch;
  launch.deterministic |= is_deterministic;
  for (const Patch& patch : instruction.patches) Apply(patch, registers_[patch.value], launch);
  Enqueue(launch);
}

void Executor::Enqueue(const Launch& launch) {
  Outcome outcome{device_.runtime.loader.is_emulator(), device_.id};
  const auto start = Clock::now();
  try {
    outcome.workspace_bytes = stream_->Enqueue(launch, buffers_);
  } catch (const Error& error) {
    throw Status(CurrentStatus().code, Explain(error, launch, device_.soc, outcome.emulated));
  }
  outcome.host_time = Clock::now() - start;
  RecordLaunch(launch, outcome);
}

void Executor::Step(const Compute& instruction) {
  const auto [a, b, c] = instruction.operands;
  const uint64_t value =
      Evaluate(instruction.operation, registers_[a], registers_[b], registers_[c]);
  registers_[instruction.result] = Wrap(value, instruction.bits, instruction.is_signed);
}

void Executor::Step(const Fetch& instruction) {
  uint64_t value = 0;
  const Buffer& memory = *Get(instruction.slot);
  const Buffer first{memory.data, std::min(memory.bytes, sizeof value)};
  Noting("called from", instruction.source, [&] { stream_->CopyToHost(&value, first); });
  registers_[instruction.result] = Wrap(value, 8 * first.bytes, instruction.is_signed);
}

void Executor::Step(const JumpIfEqual& instruction) {
  if (registers_[instruction.first] != registers_[instruction.second]) return;
  must_yield_ = instruction.target < next_ && Clock::now() > deadline_;
  next_ = instruction.target;
}

void Executor::Step(const HostOperation& instruction) {
  host_operation_ = &instruction;
  must_yield_ = true;
}

void Executor::Step(const ForeignCall& instruction) {
  Noting("called from", instruction.source,
         [&] { CallForeignHandler(instruction, buffers_, device_, *stream_); });
}

}  // namespace jax_aclnn::pjrt

bool jax_aclnn_npu_set_deterministic(bool enabled) {
  return std::exchange(jax_aclnn::pjrt::is_deterministic, enabled);
}
