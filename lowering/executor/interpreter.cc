#include "executor/interpreter.h"

#include <algorithm>

#include "executor/collective.h"
#include "executor/stretches.h"
#include "runtime/trace.h"

namespace jax_aclnn::executor {
namespace {

using Clock = std::chrono::steady_clock;

// After this long a loop lets other threads at the stream, and Python at its signals.
constexpr std::chrono::milliseconds kLongestTurn(50);
// A shorter run is not worth a graph, of which a device has few. Loops may add so many launches to
// a graph, in as many steps.
constexpr uint64_t kFewestInGraph = 8, kMostRepeated = 20'000;
constexpr size_t kLargestPiece = size_t{16} << 20;  // Of a copy within the host's memory.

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

Interpreter::Interpreter(const Program& program, const Rank& rank, Bindings bindings)
    : program_(program),
      rank_(rank),
      bindings_(std::move(bindings)),
      slices_(program.slot_count, {program.arena, 0}),
      buffers_(program.slot_count),
      registers_(program.registers) {
  tally_.is_written = tally_.is_written_early = std::vector<bool>(program.allocations.size());
  for (size_t i = 0; i < program.arena; ++i) {
    const size_t parameters = program.parameter_count;
    const Slot slot = i < parameters ? i : program.constants[i - parameters].first;
    Point(slot, {i, 0}, program.allocations[i].bytes);
  }
}

void Interpreter::NeedWorkspace(uint64_t bytes) {
  tally_.largest_workspace = std::max(tally_.largest_workspace, bytes);
}

uint64_t Interpreter::Rehearse() {
  for (const Instruction& instruction : program_.body) {
    if (const auto* assign = std::get_if<Assign>(&instruction)) {
      Point(assign->slot, Choose(*assign), assign->bytes);
      if (assign->keeps_contents && program_.allocations[assign->slices[0].allocation].is_on_host) {
        NeedWorkspace(std::min(assign->bytes, kLargestPiece));
      }
    } else if (const auto* share = std::get_if<Share>(&instruction)) {
      Step(*share);
    } else if (const auto* kernel = std::get_if<KernelLaunch>(&instruction)) {
      Rehearse(*kernel);
    }
  }
  return tally_.largest_workspace;
}

// A view that starts further on may need another workspace, so both kinds are tried. The program
// may never make either, as when it loops over an empty array.
void Interpreter::Rehearse(const KernelLaunch& instruction) {
  const bool is_patched = !instruction.patches.empty();
  for (int64_t value = 0; value <= is_patched; ++value) {
    const Launch& launch =
        Patched(instruction.launch, instruction.patches, [=](Register) { return value; });
    Explaining(launch, rank_.device.runtime, [&] {
      try {
        NeedWorkspace(stream_.Plan(launch, buffers_));
      } catch (const Error& error) {
        if (!is_patched || (value == 0 && error.kind == Error::kCann)) throw;
      }
    });
  }
}

void Interpreter::Run(std::vector<Launched>* log) {
  log_ = log;
  deadline_ = Clock::now() + kLongestTurn;
  Cleanup join([&] { JoinSides(); });
  holds_back_ |= stretches && program_.is_all_stretches;
  for (must_stop_ = false; next_ < program_.body.size() && !must_stop_;) {
    std::visit([&](const auto& instruction) { Step(instruction); }, program_.body[next_++]);
  }
  if (is_done()) EndStretch();
}

// Whatever has failed, so that memory and progress can go by the order of one stream.
void Interpreter::JoinSides() {
  FirstFailure failure;
  for (const Stream::Side side : program_.sides) failure.Try([&] { stream_.Join(side); });
  failure.Rethrow();
}

bool Interpreter::FitsGraph() const {
  return kFewestInGraph <= tally_.launches && !IsTooLongForGraph();
}

bool Interpreter::IsTooLongForGraph() const {
  return tally_.launches > program_.body.size() + kMostRepeated ||
         tally_.loop_steps > kMostRepeated;
}

std::vector<size_t> Interpreter::Results() const {
  std::vector<size_t> allocations;
  for (const Slot slot : program_.results) {
    const size_t allocation = allocations.emplace_back(slices_[slot].allocation);
    if (allocation == program_.arena ||
        buffers_[slot].bytes != program_.allocations[allocation].bytes) {
      throw Failure(kInternal, "A result of " + program_.name + " has no allocation of its own.");
    }
  }
  return allocations;
}

void Interpreter::Point(Slot slot, Slice slice, size_t bytes) {
  char* const base = static_cast<char*>(bindings_.allocations[slice.allocation].data);
  slices_[slot] = slice;
  buffers_[slot] = {bytes == 0 ? nullptr : base + slice.offset, bytes};
}

Slice Interpreter::Choose(const Assign& instruction) const {
  const auto& [slot, bytes, slices, live, keeps_contents] = instruction;
  const auto is_free = [&, &live = live](Slice slice) {
    return std::none_of(live.begin(), live.end(),
                        [&](Slot each) { return slices_[each] == slice; });
  };
  const Slice own = slices_[slot];
  if (keeps_contents && std::count(slices.begin(), slices.end(), own) && is_free(own)) return own;
  return *std::find_if(slices.begin(), slices.end() - 1, is_free);
}

void Interpreter::Step(const Assign& instruction) {
  void* const before = buffers_[instruction.slot].data;
  const Slice slice = Choose(instruction);
  tally_.is_written[slice.allocation] = true;
  if (!has_heard_from_all_) tally_.is_written_early[slice.allocation] = true;
  Point(instruction.slot, slice, instruction.bytes);
  const Buffer& after = buffers_[instruction.slot];
  if (!instruction.keeps_contents || after.data == before) return;
  program_.allocations[slice.allocation].is_on_host ? CopyOnHost(after, before)
                                                    : Copy(after, before);
}

// A stream cannot copy from the host to the host, so it goes through the workspace.
void Interpreter::CopyOnHost(const Buffer& to, const void* from) {
  EndStretch();
  for (size_t done = 0; done < to.bytes; done += kLargestPiece) {
    const Buffer piece{bindings_.workspace.data, std::min(to.bytes - done, kLargestPiece)};
    stream_.EnqueueCopy(piece, static_cast<const char*>(from) + done, acl::kHostToDevice);
    stream_.EnqueueCopy({static_cast<char*>(to.data) + done, piece.bytes}, piece.data,
                        acl::kDeviceToHost);
  }
}

void Interpreter::Step(const Transfer& instruction) {
  EndStretch();
  const Buffer &host = buffers_[instruction.host], &device = buffers_[instruction.device];
  const size_t offset = std::min<size_t>(registers_[instruction.offset], host.bytes);
  const size_t bytes = std::min(device.bytes, host.bytes - offset);
  if (bytes == 0) return;
  void *to = device.data, *from = static_cast<char*>(host.data) + offset;
  if (instruction.to_host) std::swap(to, from);
  const auto copy = [&](acl::Stream handle) {
    JAX_ACLNN_CALL(rank_.device.runtime.api(), aclrtMemcpyAsync, to, bytes, from, bytes,
                   instruction.to_host ? acl::kDeviceToHost : acl::kHostToDevice, handle);
  };
  const Slot target = instruction.to_host ? instruction.host : instruction.device;
  Noting("called from", instruction.source, [&] {
    instruction.overlaps ? stream_.EnqueueAside(Stream::kCopies, target, copy)
                         : stream_.EnqueueTask(copy);
  });
  (instruction.to_host ? tally_.bytes_to_host : tally_.bytes_to_device) += bytes;
  if (stream_.is_capturing()) return;
  instruction.to_host ? RecordTransfer(0, bytes) : RecordTransfer(bytes, 0);
}

void Interpreter::Copy(const Buffer& to, void* from) {
  if (!holds_back_) return stream_.EnqueueCopy(to, from);
  stretch_.launches.push_back(nullptr);
  stretch_.addresses.insert(stretch_.addresses.end(), {to.data, from});
  stretch_.numbers.push_back(to.bytes);
}

void Interpreter::Step(const Share& instruction) {
  slices_[instruction.slot] = slices_[instruction.source];
  buffers_[instruction.slot] = buffers_[instruction.source];
}

template <typename Value>
const Launch& Interpreter::Patched(const Launch& launch, const std::vector<Patch>& patches,
                                   Value value) {
  if (patches.empty() && (launch.deterministic || !bindings_.is_deterministic)) return launch;
  // Assigning reuses the memory of the last patched launch, which in a loop is much the same.
  patched_ = launch;
  patched_.deterministic |= bindings_.is_deterministic;
  for (const Patch& patch : patches) Apply(patch, value(patch.value), patched_);
  return patched_;
}

template <typename Value, typename Enqueue>
void Interpreter::Record(const Launch& original, const std::vector<Patch>& patches, Value value,
                         Enqueue enqueue) {
  const Launch& launch = Patched(original, patches, value);
  Device& device = rank_.device;
  Outcome outcome{device.runtime.loader.is_emulator(), device.hardware_id};
  const bool is_traced = IsTracing() && !stream_.is_capturing();
  const auto start = is_traced ? Clock::now() : Clock::time_point();
  Explaining(launch, device.runtime, [&] { outcome.workspace_bytes = enqueue(launch); });
  if (is_traced) {
    outcome.host_time = Clock::now() - start;
    RecordLaunch(launch, outcome);
  }
  ++tally_.launches;
  NeedWorkspace(outcome.workspace_bytes);
  if (log_) log_->push_back({&original, outcome.workspace_bytes});
}

template <typename Value>
void Interpreter::EnqueueKernel(const KernelLaunch& instruction, const std::vector<Buffer>& buffers,
                                Value value) {
  Record(instruction.launch, instruction.patches, value, [&](const Launch& launch) {
    uint64_t bytes = 0;
    const auto enqueue = [&] { bytes = stream_.Enqueue(launch, buffers, bindings_.workspace); };
    profiled ? profiled.Kernel(rank_.device, instruction.launch, instruction.scope, enqueue)
             : enqueue();
    return bytes;
  });
}

void Interpreter::Step(const KernelLaunch& instruction) {
  if (holds_back_ && MayHoldBack(instruction.launch)) return HoldBack(instruction);
  EndStretch();
  EnqueueKernel(instruction, buffers_, [&](Register i) { return registers_[i]; });
}

bool Interpreter::MayHoldBack(const Launch& launch) const {
  if (!program_.is_all_stretches) return !launch.synchronizes;
  bool wanders = false;
  for (const Argument& argument : launch.arguments) {
    ForEachTensor(argument, [&](const Tensor& tensor) {
      wanders |= stretches->Wanders(slices_[tensor.buffer].allocation);
    });
  }
  return !wanders;
}

void Interpreter::HoldBack(const KernelLaunch& instruction) {
  stretch_.launches.push_back(&instruction);
  for (const Argument& argument : instruction.launch.arguments) {
    ForEachTensor(argument, [&](const Tensor& tensor) {
      stretch_.addresses.push_back(buffers_[tensor.buffer].data);
      stretch_.numbers.push_back(buffers_[tensor.buffer].bytes);
    });
  }
  for (const Patch& patch : instruction.patches)
    stretch_.numbers.push_back(registers_[patch.value]);
  if (stretch_.launches.size() >= kMostRepeated) EndStretch();
}

void Interpreter::EnqueueStretch() {
  auto address = stretch_.addresses.begin();
  auto number = stretch_.numbers.begin();
  const auto next_buffer = [&] { return Buffer{*address++, static_cast<size_t>(*number++)}; };
  stretch_buffers_.resize(buffers_.size());
  for (const KernelLaunch* instruction : stretch_.launches) {
    if (!instruction) {
      const Buffer to = next_buffer();
      stream_.EnqueueCopy(to, *address++);
      continue;
    }
    for (const Argument& argument : instruction->launch.arguments) {
      ForEachTensor(argument,
                    [&](const Tensor& each) { stretch_buffers_[each.buffer] = next_buffer(); });
    }
    EnqueueKernel(*instruction, stretch_buffers_, [&](Register) { return *number++; });
  }
}

void Interpreter::EndStretch() {
  if (stretch_.launches.empty()) return;
  stretch_.addresses.push_back(bindings_.workspace.data);
  stretch_.is_deterministic = bindings_.is_deterministic;
  const auto enqueue = [&](std::vector<Launched>* log) {
    log_ = log;
    Cleanup stop_listing([&] { log_ = nullptr; });
    EnqueueStretch();
  };
  // If a kernel has wanted more workspace, the next run will have that.
  const bool may_be_graph = stretch_.launches.size() >= kFewestInGraph &&
                            tally_.largest_workspace <= bindings_.workspace.bytes;
  if (!may_be_graph || !stretches->Replay(stretch_, std::ref(enqueue))) EnqueueStretch();
  stretch_.launches.clear();
  stretch_.addresses.clear();
  stretch_.numbers.clear();
}

void Interpreter::Step(const Cut& instruction) {
  EndStretch();
  holds_back_ = instruction.replays && stretches;
}

void Interpreter::Step(const Collective& instruction) {
  EndStretch();
  Record(
      instruction.launch, {}, [](Register) { return 0; },
      [&](const Launch& launch) {
        Noting("called from", launch.source,
               [&] { EnqueueCollective(instruction, program_.groups, buffers_, rank_); });
        return 0;
      });
  if (profiled && instruction.groups[rank_.position] >= 0) {
    profiled.Collective(rank_.device, instruction.launch, instruction.scope);
  }
  const int64_t group = instruction.groups[rank_.position];
  const Slot received = instruction.received().buffer;
  const bool needs_all = group >= 0 && program_.groups[group].size() == instruction.groups.size() &&
                         instruction.kind != Collective::kPermute && buffers_[received].bytes > 0;
  if (needs_all && !instruction.overlaps) has_heard_from_all_ = true;
  if (needs_all && !awaited_from_all_) awaited_from_all_ = received;
}

void Interpreter::Step(const Done& instruction) {
  EndStretch();
  stream_.Finish(instruction.target);
  has_heard_from_all_ |= awaited_from_all_ == instruction.target;
}

void Interpreter::Step(const Compute& instruction) {
  const auto [a, b, c] = instruction.operands;
  const uint64_t value =
      instruction.operation == Compute::kPosition
          ? rank_.position
          : Evaluate(instruction.operation, registers_[a], registers_[b], registers_[c]);
  registers_[instruction.result] = Wrap(value, instruction.bits, instruction.is_signed);
}

void Interpreter::Step(const Fetch& instruction) {
  EndStretch();
  uint64_t value = 0;
  const Buffer& memory = buffers_[instruction.slot];
  const Buffer first{memory.data, std::min(memory.bytes, sizeof value)};
  Noting("called from", instruction.source, [&] { stream_.CopyToHost(&value, first); });
  registers_[instruction.result] = Wrap(value, 8 * first.bytes, instruction.is_signed);
}

// A run that could be a graph keeps the stream, so that no other needs a second arena meanwhile.
void Interpreter::Step(const JumpIfEqual& instruction) {
  if (registers_[instruction.first] != registers_[instruction.second]) return;
  if (instruction.target < next_) {
    ++tally_.loop_steps;
    must_stop_ = (!program_.is_replayable || IsTooLongForGraph()) && Clock::now() > deadline_;
  }
  next_ = instruction.target;
}

void Interpreter::Step(const HostOperation& instruction) {
  EndStretch();
  host_operation = &instruction;
  must_stop_ = true;
}

void Interpreter::Step(const ForeignCall& instruction) {
  EndStretch();
  Noting("called from", instruction.source, [&] {
    NeedWorkspace(CallForeignHandler(instruction, buffers_, bindings_.workspace, rank_.device));
  });
}

}  // namespace jax_aclnn::executor
