#include "executor/program.h"

#include <algorithm>

#include "base/reader.h"

namespace jax_aclnn::executor {
namespace {

class ProgramReader : Reader {
 public:
  ProgramReader(std::string_view bytes, size_t device_count, const std::vector<void*>& handlers)
      : Reader(bytes), device_count_(device_count), handlers_(handlers) {}

  Program ReadAll() && {
    program_.name = Text();
    program_.groups =
        List([&] { return List([&] { return static_cast<int64_t>(Below(device_count_)); }); });
    program_.slot_count = Size();
    program_.registers = Words();
    std::vector<AllocationSize>& allocations = program_.allocations;
    allocations = List([&] { return AllocationSize{Size()}; });
    program_.parameter_count = allocations.size();
    program_.donated = List([&] { return Below(program_.parameter_count); });
    program_.constants = List([&] { return std::pair<Slot, std::string>{ReadSlot(), Text()}; });
    for (const auto& [slot, bytes] : program_.constants) allocations.push_back({bytes.size()});
    program_.arena = allocations.size();
    for (size_t count = Size(); count > 0; --count) allocations.push_back({Size(), Text()});
    Require(program_.parameter_count <= program_.slot_count && program_.arena < allocations.size());
    program_.results = ReadSlots();
    program_.results_on_host = List([&] { return Below(program_.results.size()); });
    for (size_t count = Size(); count > 0; --count) {
      allocations[Below(allocations.size())].is_on_host = true;
    }
    program_.is_replayable = Flag();
    binaries_ = List([&] { return std::make_shared<const std::string>(Text()); });
    instruction_count_ = Size();
    while (program_.body.size() < instruction_count_) program_.body.push_back(ReadInstruction());
    Require(rest().empty());
    return std::move(program_);
  }

 private:
  Slot ReadSlot() { return Below(program_.slot_count); }
  std::vector<Slot> ReadSlots() {
    return List([&] { return ReadSlot(); });
  }
  Register ReadRegister() { return Below(program_.registers.size()); }

  Assign ReadAssign() {
    const auto read_slice = [&] { return Slice{Below(program_.allocations.size()), Size()}; };
    const Assign assign{ReadSlot(), Size(), List(read_slice), ReadSlots(), Flag()};
    Require(!assign.slices.empty());
    for (const auto [allocation, offset] : assign.slices) {
      const size_t bytes = program_.allocations[allocation].bytes;
      Require(offset <= bytes && assign.bytes <= bytes - offset);
    }
    return assign;
  }

  const Dtype& ReadDtype() {
    const Dtype* dtype = FindDtype(&Dtype::acl, Word());
    Require(dtype);
    return *dtype;
  }

  Tensor ReadTensor() {
    return {ReadSlot(), Flag() ? Tensor::kWrite : Tensor::kRead, &ReadDtype(), Words(), Words(),
            Word()};
  }

  Scalar ReadScalar() {
    const Dtype& dtype = ReadDtype();
    return Scalar(dtype, Take(dtype.bytes).data());
  }

  // The tag is the value's position in the variant.
  Argument::Value ReadValue() {
    switch (Below(std::variant_size_v<Argument::Value>)) {
      case 0:
        return nullptr;
      case 1:
        return Word();
      case 2:
        return Number<uint64_t>();
      case 3:
        return Number<float>();
      case 4:
        return Number<double>();
      case 5:
        return Text();
      case 6:
        return ReadTensor();
      case 7:
        return List([&] { return ReadTensor(); });
      case 8:
        return ReadScalar();
      case 9:
        return List([&] { return ReadScalar(); });
      case 10:
        return Words();
      default:
        return List([&] { return Flag(); });
    }
  }

  Launch ReadLaunch() {
    Launch launch{Text(), List([&] { return Argument{Text(), ReadValue()}; }),
                  Flag(), Text(),
                  Text(), Flag(),
                  Flag(), Flag()};
    if ((launch.blocks = Below(UINT16_MAX))) launch.binary = binaries_[Below(binaries_.size())];
    Require(launch.binary || launch.arguments.size() <= Launch::kMaxArguments);
    return launch;
  }

  KernelLaunch ReadKernelLaunch() {
    Launch launch = ReadLaunch();
    auto patches =
        List([&] { return Patch{Below(launch.arguments.size()), Size(), ReadRegister()}; });
    return {std::move(launch), std::move(patches), Text()};
  }

  Collective ReadCollective() {
    const auto by_position = [&](int64_t limit) {
      const std::vector<int64_t> entries = Words();
      Require(entries.size() == device_count_);
      for (const int64_t entry : entries) Require(-1 <= entry && entry < limit);
      return entries;
    };
    return {ReadLaunch(),
            static_cast<Collective::Kind>(Below(Collective::kKindCount)),
            static_cast<int>(Word()),
            by_position(program_.groups.size()),
            by_position(device_count_),
            by_position(device_count_),
            Text(),
            ReadOverlaps(Stream::kCollectives)};
  }

  bool ReadOverlaps(Stream::Side side) {
    const bool overlaps = Flag();
    if (overlaps) program_.sides.insert(side);
    return overlaps;
  }

  ForeignAttribute ReadAttribute() {
    return {Text(), static_cast<int>(Word()), static_cast<int>(Word()), Size(), Text(), List([&] {
              return ReadAttribute();
            })};
  }

  ForeignCall ReadForeignCall() {
    const auto read_buffer = [&] {
      return ForeignBuffer{ReadSlot(), static_cast<int>(Word()), Words()};
    };
    return {Text(),
            handlers_[Below(handlers_.size())],
            List([&] { return ReadAttribute(); }),
            List(read_buffer),
            List(read_buffer),
            Text()};
  }

  Instruction ReadInstruction() {
    switch (Below(std::variant_size_v<Instruction>)) {
      case 0:
        return ReadAssign();
      case 1:
        return Share{ReadSlot(), ReadSlot()};
      case 2:
        return ReadKernelLaunch();
      case 3:
        return ReadCollective();
      case 4:
        return Compute{ReadRegister(),
                       static_cast<Compute::Operation>(Below(Compute::kOperationCount)),
                       {ReadRegister(), ReadRegister(), ReadRegister()},
                       static_cast<int>(Below(65)),
                       Flag()};
      case 5:
        return Fetch{ReadRegister(), ReadSlot(), Flag(), Text()};
      case 6:
        return JumpIfEqual{ReadRegister(), ReadRegister(), Below(instruction_count_ + 1)};
      case 7:
        return HostOperation{Word(), ReadSlots(), ReadSlots(), Text()};
      case 8:
        return ReadForeignCall();
      case 9:
        program_.has_stretches = true;
        return Cut{Flag()};
      case 10:
        return Done{ReadSlot()};
      default:
        return Transfer{
            ReadSlot(), ReadSlot(), ReadRegister(), Flag(), ReadOverlaps(Stream::kCopies), Text()};
    }
  }

  const size_t device_count_;
  const std::vector<void*>& handlers_;
  std::vector<std::shared_ptr<const std::string>> binaries_;
  size_t instruction_count_ = 0;
  Program program_;
};

}  // namespace

size_t Program::CommunicatorCount(size_t position) const {
  return std::count_if(groups.begin(), groups.end(), [&](const Group& group) {
    return std::count(group.begin(), group.end(), position);
  });
}

bool Program::MayNeedScratchForHccl() const {
  return std::any_of(body.begin(), body.end(), [](const Instruction& instruction) {
    const auto* each = std::get_if<Collective>(&instruction);
    return each && (each->kind == Collective::kReduceScatter ||
                    each->kind == Collective::kAllToAll || each->kind == Collective::kRagged);
  });
}

std::set<size_t> Program::DonationsWrittenBeforeAHandler() const {
  size_t end = 0;  // No call can follow an instruction from here on.
  for (size_t i = 0; i < body.size(); ++i) {
    const auto* jump = std::get_if<JumpIfEqual>(&body[i]);
    if (std::holds_alternative<ForeignCall>(body[i]) || (jump && jump->target < end)) end = i + 1;
  }
  std::set<size_t> written;
  for (size_t i = 0; i < end; ++i) {
    const auto* assign = std::get_if<Assign>(&body[i]);
    if (!assign) continue;
    for (const Slice& slice : assign->slices) {
      if (slice.allocation < parameter_count) written.insert(slice.allocation);
    }
  }
  return written;
}

Program ReadProgram(std::string_view bytes, size_t device_count,
                    const std::vector<void*>& handlers) {
  return ProgramReader(bytes, device_count, handlers).ReadAll();
}

}  // namespace jax_aclnn::executor
