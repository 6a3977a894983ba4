// A compiled program, as the executor runs it. jax_aclnn/_npu/program.py explains each instruction,
// and serialize.py beside it writes the bytes that ReadProgram reads. They are never stored.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "pjrt/array.h"
#include "pjrt/foreign.h"
#include "pjrt/team.h"
#include "runtime/launch.h"

namespace jax_aclnn::pjrt {

using Slot = size_t;
using Register = size_t;

struct Allocate {
  Slot slot;
  size_t bytes;
  std::string purpose;
  std::vector<Slot> reusable;
};
struct Free {
  Slot slot;
};
struct Share {
  Slot slot, source;
};
struct MakeUnique {
  Slot slot;
  std::string purpose;
};

// Puts a register into a launch: as a tensor's further offset, or as an int64 scalar.
struct Patch {
  size_t argument, member;
  Register value;
};
// Each list has an entry for each position. -1 stands for none.
struct Collective {
  enum Kind { kAllReduce, kReduceScatter, kAllGather, kAllToAll, kPermute, kKindCount };
  Kind kind;
  int reduction;
  std::vector<int64_t> groups;  // Indices into the program's. A device that has none is alone.
  std::vector<int64_t> targets, sources;  // Of a permutation.
};
struct LaunchKernel {
  Launch launch;
  std::vector<Patch> patches;
  std::optional<Collective> collective = {};  // If HCCL runs it, and no aclnn kernel.
};

struct Compute {
  enum Operation {
    kCopy,
    kAdd,
    kSubtract,
    kMultiply,
    kMinimum,
    kMaximum,
    kAnd,
    kOr,
    kXor,
    kEqual,
    kNotEqual,
    kLess,
    kLessEqual,
    kSelect,
    kDivide,
    kRemainder,
    kPosition,
    kOperationCount
  };
  Register result;
  Operation operation;
  std::array<Register, 3> operands;
  int bits;
  bool is_signed;
};
struct Fetch {
  Register result;
  Slot slot;
  bool is_signed;
  std::string source;
};
// Goes to `target` if the two registers are equal.
struct JumpIfEqual {
  Register first, second;
  size_t target;
};
struct HostOperation {
  int64_t number;
  std::vector<Slot> operands, results;
  std::string source;
};

using Instruction = std::variant<Allocate, Free, Share, MakeUnique, LaunchKernel, Compute, Fetch,
                                 JumpIfEqual, HostOperation, ForeignCall>;

struct Home {
  size_t bytes;
  std::string purpose;
};
struct Place {
  size_t home, offset;
};
struct Copy {
  Place to, source;
  size_t bytes;
};
struct Layout {
  Home arena;
  std::vector<Home> new_results = {};
  std::vector<Place> places = {};
  std::vector<Copy> copies = {};
  std::vector<size_t> results = {};
  size_t launches = 0;
  bool is_replayed = false;
};

struct Instructions {
  // Homes are numbered in this order: parameters, constants, the arena, new results.
  size_t arena_home() const { return parameters.size() + constants.size(); }
  size_t home_count() const { return arena_home() + 1 + layout->new_results.size(); }

  int64_t number;  // By which Python knows the program's host operations; 0 if it has none.
  std::string name;
  std::vector<int64_t> devices;  // By position.
  bool are_replicas;             // To JAX they are otherwise partitions.
  std::string device_assignment;
  std::string optimized_program;  // From which JAX reads the shardings. Empty for one device.
  std::string fingerprint;
  std::vector<Group> groups;
  size_t slot_count;
  std::vector<int64_t> registers;  // Their values at the start.
  std::vector<ArrayType> parameters;
  std::vector<size_t> donated;  // In order.
  std::vector<std::pair<Slot, std::string>> constants;
  std::vector<std::pair<Slot, ArrayType>> results;
  std::vector<Instruction> body;
  std::optional<Layout> layout = {};
};

// Throws if the bytes end early, or name a slot, a register or a home that does not exist.
Instructions ReadProgram(std::string_view bytes);

}  // namespace jax_aclnn::pjrt
