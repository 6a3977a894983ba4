// A compiled program, as the executor runs it. jax_aclnn/_npu/ir/program.py explains each
// instruction, and plugin/serialize.py writes the bytes that ReadProgram reads.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "executor/foreign.h"
#include "executor/team.h"
#include "runtime/launch.h"

namespace jax_aclnn::executor {

using Slot = size_t;
using Register = size_t;

struct Slice {
  bool operator==(const Slice& other) const {
    return allocation == other.allocation && offset == other.offset;
  }
  size_t allocation, offset;
};
struct Assign {
  Slot slot;
  size_t bytes;
  std::vector<Slice> slices;
  std::vector<Slot> live;
  bool keeps_contents;
};
struct Share {
  Slot slot, source;
};

// Puts a register into a launch: as a tensor's further offset, or as an int64 scalar.
struct Patch {
  size_t argument, member;
  Register value;
};
struct KernelLaunch {
  Launch launch;
  std::vector<Patch> patches;
  std::string scope;  // JAX's name stack, for profiles.
};
// Each list has an entry for each position. -1 stands for none.
struct Collective {
  enum Kind { kAllReduce, kReduceScatter, kAllGather, kAllToAll, kPermute, kRagged, kKindCount };

  const Tensor& tensor(size_t i) const { return std::get<Tensor>(launch.arguments.at(i).value); }
  const Tensor& sent() const { return tensor(0); }
  const Tensor& received() const { return tensor(1); }

  Launch launch;
  Kind kind;
  int reduction;
  std::vector<int64_t> groups;  // Indices into the program's. A device that has none is alone.
  std::vector<int64_t> targets, sources;  // Of a permutation.
  std::string scope;
  bool overlaps;  // Whether it runs beside the kernels, until its Done.
};
// It stops at the end of the host's buffer.
struct Transfer {
  Slot host, device;
  Register offset;  // In bytes, into the host's.
  bool to_host, overlaps;
  std::string source;
};
struct Done {
  Slot target;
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

// Ends a stretch of launches, and says whether those that follow may be replayed in stretches.
struct Cut {
  bool replays;
};

using Instruction = std::variant<Assign, Share, KernelLaunch, Collective, Compute, Fetch,
                                 JumpIfEqual, HostOperation, ForeignCall, Cut, Done, Transfer>;

struct AllocationSize {
  size_t bytes;
  std::string purpose = {};
  bool is_on_host = false;
};

struct Program {
  // How many of the groups have the device at this position.
  size_t CommunicatorCount(size_t position) const;
  // Outside its graph mode, only reduce-scatters and all-to-alls are known to take any.
  bool MayNeedScratchForHccl() const;
  // The donated parameters that may be written before a foreign call has returned.
  std::set<size_t> DonationsWrittenBeforeAHandler() const;

  std::string name;
  std::vector<Group> groups;
  size_t slot_count = 0, parameter_count = 0;
  std::vector<int64_t> registers;  // Their values at the start.
  std::vector<size_t> donated;
  std::vector<std::pair<Slot, std::string>> constants;
  // The parameters', the constants', the arena, and then those for results and the host's
  // temporaries.
  std::vector<AllocationSize> allocations;
  size_t arena = 0;  // Its place among them.
  std::vector<Slot> results;
  std::vector<size_t> results_on_host;  // Their positions.
  bool is_replayable = false;           // As a whole.
  bool has_stretches = false;
  bool is_all_stretches = false;  // And not only in its loops.
  std::set<Stream::Side> sides;   // Those that it uses.
  std::vector<Instruction> body;
};

// The bytes hold no address: a foreign call names one of `handlers` by its index. Throws if they
// end early, or name a slot, a register or a slice that does not exist.
Program ReadProgram(std::string_view bytes, size_t device_count,
                    const std::vector<void*>& handlers);

}  // namespace jax_aclnn::executor
