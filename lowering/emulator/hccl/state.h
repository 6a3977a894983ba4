// Communicators, and the calls on them that are under way.
//
// Between any two devices, the n-th call that involves both must be the same call on each. A call
// becomes two tasks. The first copies what the rank sends. The second waits until every partner's
// first has run, and writes what the rank receives. So a task touches only its own device.
#pragma once

#include "emulator/hccl/hccl.h"
#include "emulator/machine.h"

namespace emulator {

using Clock = std::chrono::steady_clock;

constexpr int32_t kAbsent = -1;  // the device of a rank that has not joined

// What the ranks of one communicator share.
struct Group {
  std::string root = {};  // the address of the process that made its root info, if any did
  uint64_t number = 0;    // of that root info
  std::vector<int32_t> devices = {};  // by rank
  std::string failure = {};           // once set, every call and task in the group fails
  int failure_status = HCCL_E_INTERNAL;
};

// A buffer that a rank sends or receives.
struct Piece {
  uintptr_t address;
  uint64_t bytes;
  aclDataType dtype;
  int32_t peer = -1;  // a rank, or -1 for all of them
};

// A call, as one rank made it.
struct Request {
  const char* function;
  uint64_t count = 0;
  std::optional<HcclReduceOp> reduction;
  std::vector<Piece> sends, receives;
  bool is_scattered = false;  // each rank is sent only its share of the buffer
  bool is_deterministic = false;
};

// What a rank shows its partners. It holds no other, so that none outlives its tasks.
struct Offer {
  std::shared_ptr<const Request> request;
  std::shared_ptr<Group> group;
  int32_t rank = 0;
  enum Mode { kDirect, kCaptured, kReplayed } mode = kDirect;
  uint64_t thread = 0;       // 0 for one of another process
  uint64_t serial = 0;       // within its process
  uint64_t captured_as = 0;  // for a replay, the serial of the captured call
  std::weak_ptr<Stream> stream;
  uint64_t position = 0, aborts = 0;  // the stream's, just after the first task was queued
  bool has_arrived = false, has_finished = false;
  mutable bool is_wanted = false;  // its process has been asked to run it
  std::vector<std::vector<unsigned char>> sent;
};

struct Exchange {
  std::shared_ptr<Offer> own;
  // By rank; null for a partner that has not made the call yet.
  std::map<int32_t, std::shared_ptr<const Offer>> partners;
  std::shared_ptr<Exchange> captured_as;  // for a replay
  std::optional<Clock::time_point> waiting_since;
};

// What an HcclComm stands for.
struct Rank {
  std::shared_ptr<Group> group;
  int32_t index = 0, device = 0;
  uint64_t buffer_bytes = 0;  // taken at its first collective
  uint64_t captured = 0;      // collectives, in all
  Handle context = nullptr;   // of its first call
  std::set<std::string> linked;
  uint64_t reductions = 0;
  bool is_deterministic = false;
  std::shared_ptr<const Offer> latest;
  enum State { kIdle, kInUse, kLinking, kStuck, kDestroyed } state = kIdle;
};

struct Links {
  // The calls of the first device that the second has yet to make.
  std::map<std::pair<int32_t, int32_t>, std::deque<std::shared_ptr<Exchange>>> unanswered;
  std::set<int32_t> busy_devices;                    // on which a call is waiting
  std::map<uint64_t, std::shared_ptr<Group>> roots;  // that not all ranks have joined
  // These are by a process's address, and a number there.
  std::map<std::pair<std::string, uint64_t>, std::weak_ptr<Group>> groups;
  std::map<std::pair<std::string, uint64_t>, std::weak_ptr<Offer>> under_way;  // between processes
  bool is_deterministic = false;  // by HcclSetConfig, for the communicators to come
};
Links& links();

// For a message that is put together. These calls are few, so that costs little.
inline void require(bool condition, const std::string& message, int status) {
  if (!condition) refuse(message, status);
}
inline void require_unbroken(const Group& group) {
  require(group.failure.empty(), group.failure, group.failure_status);
}

// As call() and call_regardless(), but the runtime's statuses become HCCL's.
HcclResult hccl_call(const char* function, const std::function<void()>& body,
                     bool regardless = false);
std::shared_ptr<Rank> find_rank(HcclComm comm, const char* if_stale = "use_after_destroy");
// Records the violation, and wakes the group's ranks to fail.
void break_group(Group& group, const char* kind, const char* function, int status,
                 const std::string& message);
// Waits in a call until `is_done`. It throws if the group breaks, which it does after too long.
void wait_for_ranks(const char* function, Group& group, int32_t device,
                    const std::function<bool()>& is_done,
                    const std::function<std::string()>& who_is_missing);

// In the root's process, which alone admits ranks.
void join(const char* function, Group& group, uint32_t count, uint32_t rank, int32_t device);
// Pairs a call with its partners'. Of a call from another process, only this one's are paired.
std::shared_ptr<Exchange> announce(const std::shared_ptr<Offer>& own,
                                   std::shared_ptr<Exchange> captured_as = nullptr);

// Takes the buffers that the rank needs for this call, unless it has them.
void take_buffers(Rank& rank, const Request& request);
// Queues or captures a call whose arguments are valid.
void submit(const std::shared_ptr<Rank>& rank, Request request, aclrtStream stream);
// The data's part in the two tasks. `turn` chooses the order of a reduction.
void read_sent(Offer& offer);
void write_received(const Exchange& exchange, uint64_t turn);

}  // namespace emulator
