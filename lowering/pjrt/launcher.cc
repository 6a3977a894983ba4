#include "pjrt/launcher.h"

#include <algorithm>

#include "pjrt/collective.h"
#include "pjrt/exports.h"
#include "runtime/explain.h"
#include "runtime/trace.h"

namespace jax_aclnn::pjrt {
namespace {

using Clock = std::chrono::steady_clock;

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

}  // namespace

bool IsDeterministic() { return is_deterministic; }

uint64_t Launcher::Enqueue(const LaunchKernel& instruction, Stream& stream) {
  const bool changes_mode = rank_.is_deterministic && !instruction.launch.deterministic;
  if (instruction.patches.empty() && !changes_mode)
    return Enqueue(instruction, instruction.launch, stream);
  // Assigning reuses the memory of the last patched launch, which in a loop is much the same.
  patched_ = instruction.launch;
  patched_.deterministic |= changes_mode;
  for (const Patch& patch : instruction.patches) Apply(patch, registers_[patch.value], patched_);
  return Enqueue(instruction, patched_, stream);
}

uint64_t Launcher::Enqueue(const LaunchKernel& instruction, const Launch& launch, Stream& stream) {
  Outcome outcome{device_.runtime.loader.is_emulator(), device_.id};
  const bool is_traced = IsTracing() && !stream.is_capturing();
  const auto start = is_traced ? Clock::now() : Clock::time_point();
  try {
    if (instruction.collective) {
      Noting("called from", launch.source,
             [&] { EnqueueCollective(instruction, groups_, buffers, rank_, stream); });
    } else {
      outcome.workspace_bytes = stream.Enqueue(launch, buffers);
    }
  } catch (const Error& error) {
    throw Status(CurrentStatus().code, Explain(error, launch, device_.soc, outcome.emulated));
  }
  if (is_traced) {
    outcome.host_time = Clock::now() - start;
    RecordLaunch(launch, outcome);
  }
  return outcome.workspace_bytes;
}

void Launcher::Run(const Compute& instruction) {
  const auto [a, b, c] = instruction.operands;
  const uint64_t value =
      instruction.operation == Compute::kPosition
          ? rank_.position
          : Evaluate(instruction.operation, registers_[a], registers_[b], registers_[c]);
  registers_[instruction.result] = Wrap(value, instruction.bits, instruction.is_signed);
}

void Launcher::Run(const Fetch& instruction, Stream& stream) {
  uint64_t value = 0;
  const Buffer& memory = buffers[instruction.slot];
  const Buffer first{memory.data, std::min(memory.bytes, sizeof value)};
  Noting("called from", instruction.source, [&] { stream.CopyToHost(&value, first); });
  registers_[instruction.result] = Wrap(value, 8 * first.bytes, instruction.is_signed);
}

}  // namespace jax_aclnn::pjrt

bool jax_aclnn_npu_set_deterministic(bool enabled) {
  return std::exchange(jax_aclnn::pjrt::is_deterministic, enabled);
}
