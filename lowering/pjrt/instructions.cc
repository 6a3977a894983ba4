#include "pjrt/instructions.h"

#include <algorithm>
#include <cstring>

namespace jax_aclnn::pjrt {
namespace {

constexpr const Dtype* kDtypes[] = {&kFloat32, &kFloat16, &kBfloat16, &kFloat64,   &kBool,
                                    &kInt8,    &kInt16,   &kInt32,    &kInt64,     &kUint8,
                                    &kUint16,  &kUint32,  &kUint64,   &kComplex64, &kComplex128};

// The format has two things: 64-bit words, and strings or lists that start with their length.
// Braces evaluate their contents in order, so each record is read in one expression.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  Instructions ReadAll() {
    Instructions program{Word(), Text(), Words(), Flag(), Text(), Text(), Text(), {},
                         0,      {},     {},      {},     {},     {},     {}};
    device_count_ = program.devices.size();
    Require(device_count_ > 0);
    program.groups =
        List([&] { return List([&] { return static_cast<int64_t>(Below(device_count_)); }); });
    group_count_ = program.groups.size();
    program.slot_count = Size();
    program.registers = Words();
    slot_count_ = program.slot_count;
    register_count_ = program.registers.size();
    program.parameters = List([&] { return ReadType(); });
    Require(program.parameters.size() <= slot_count_);
    program.donated = List([&] { return Below(program.parameters.size()); });
    Require(std::is_sorted(program.donated.begin(), program.donated.end()));
    program.constants = List([&] { return std::pair<Slot, std::string>{ReadSlot(), Text()}; });
    program.results = List([&] { return std::pair<Slot, ArrayType>{ReadSlot(), ReadType()}; });
    program.body = List([&] { return ReadInstruction(); });
    if (Flag()) ReadLayout(program);
    Require(rest_.empty());
    return program;
  }

 private:
  static void Require(bool condition) {
    if (condition) return;
    throw Status(kInternal,
                 "jax_aclnn's compiler and its native library do not match. Reinstall jax-aclnn.");
  }

  std::string_view Take(size_t size) {
    Require(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <typename T>
  T Number() {
    T value;
    std::memcpy(&value, Take(sizeof value).data(), sizeof value);
    return value;
  }

  int64_t Word() { return Number<int64_t>(); }
  size_t Size() { return Number<size_t>(); }
  bool Flag() { return Word() != 0; }
  std::string Text() { return std::string(Take(Size())); }

  size_t Below(size_t limit) {
    const size_t value = Size();
    Require(value < limit);
    return value;
  }

  template <typename Read>
  std::vector<std::invoke_result_t<Read>> List(Read read) {
    std::vector<std::invoke_result_t<Read>> members;
    for (size_t count = Size(); count > 0; --count) members.push_back(read());
    return members;
  }

  std::vector<int64_t> Words() {
    return List([&] { return Word(); });
  }
  Slot ReadSlot() { return Below(slot_count_); }
  std::vector<Slot> ReadSlots() {
    return List([&] { return ReadSlot(); });
  }
  Register ReadRegister() { return Below(register_count_); }
  ArrayType ReadType() { return {static_cast<ElementType>(Word()), Words()}; }

  const Dtype& ReadDtype() {
    const int64_t code = Word();
    const auto found = std::find_if(std::begin(kDtypes), std::end(kDtypes),
                                    [&](const Dtype* dtype) { return dtype->acl == code; });
    Require(found != std::end(kDtypes));
    return **found;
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

  LaunchKernel ReadLaunch() {
    Launch launch{Text(), List([&] { return Argument{Text(), ReadValue()}; }), Flag(), Text(),
                  Text()};
    Require(launch.arguments.size() <= Launch::kMaxArguments);
    auto patches =
        List([&] { return Patch{Below(launch.arguments.size()), Size(), ReadRegister()}; });
    return {std::move(launch), std::move(patches), ReadCollective()};
  }

  std::optional<Collective> ReadCollective() {
    if (!Flag()) return std::nullopt;
    const auto by_position = [&](int64_t limit) {
      const std::vector<int64_t> entries = Words();
      Require(entries.size() == device_count_);
      for (const int64_t entry : entries) Require(-1 <= entry && entry < limit);
      return entries;
    };
    return Collective{static_cast<Collective::Kind>(Below(Collective::kKindCount)),
                      static_cast<int>(Word()), by_position(group_count_),
                      by_position(device_count_), by_position(device_count_)};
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
            reinterpret_cast<void*>(Size()),
            List([&] { return ReadAttribute(); }),
            List(read_buffer),
            List(read_buffer),
            Text()};
  }

  Instruction ReadInstruction() {
    switch (Below(std::variant_size_v<Instruction>)) {
      case 0:
        return Allocate{ReadSlot(), Size(), Text(), ReadSlots()};
      case 1:
        return Free{ReadSlot()};
      case 2:
        return Share{ReadSlot(), ReadSlot()};
      case 3:
        return MakeUnique{ReadSlot(), Text()};
      case 4:
        return ReadLaunch();
      case 5:
        return Compute{ReadRegister(),
                       static_cast<Compute::Operation>(Below(Compute::kOperationCount)),
                       {ReadRegister(), ReadRegister(), ReadRegister()},
                       static_cast<int>(Below(65)),
                       Flag()};
      case 6:
        return Fetch{ReadRegister(), ReadSlot(), Flag(), Text()};
      case 7:
        return JumpIfEqual{ReadRegister(), ReadRegister(), Size()};
      case 8:
        return HostOperation{Word(), ReadSlots(), ReadSlots(), Text()};
      default:
        return ReadForeignCall();
    }
  }

  void ReadLayout(Instructions& program) {
    const auto read_home = [&] { return Home{Size(), Text()}; };
    Layout& layout = program.layout.emplace(Layout{read_home(), List(read_home)});
    const auto read_place = [&] { return Place{Below(program.home_count()), Size()}; };
    layout.places = List(read_place);
    layout.copies = List([&] { return Copy{read_place(), read_place(), Size()}; });
    layout.results = List([&] { return Below(program.home_count()); });
    layout.launches = Size();
    layout.is_replayed = Flag();
    Require(layout.results.size() == program.results.size() &&
            !std::count(layout.results.begin(), layout.results.end(), program.arena_home()));
  }

  std::string_view rest_;
  size_t slot_count_ = 0, register_count_ = 0, device_count_ = 0, group_count_ = 0;
};

}  // namespace

Instructions ReadProgram(std::string_view bytes) { return Reader(bytes).ReadAll(); }

}  // namespace jax_aclnn::pjrt
