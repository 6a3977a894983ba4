// The emulated machine's state. One lock guards all of it, device work included.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <thread>

#include "emulator/kernel.h"

namespace emulator {

// Thrown inside the emulator, and turned into a status at the C boundary.
struct Error {
  int status;
  std::string message;
  const char* violation = nullptr;  // the kind, when the caller broke the protocol
  bool follows_another = false;     // a task failed for a reason that needs no record
};
[[noreturn]] void violate(const char* kind, int status, const std::string& message);
void require_pointer(const void* pointer, const char* name, int status = kBadParameter);

// Handles are serial numbers, never reused, so a stale one is recognised every time.
using Handle = const void*;
enum class Kind {
  kTensor,
  kScalar,
  kIntArray,
  kBoolArray,
  kTensorList,
  kScalarList,
  kExecutor,
  kStream,
  kEvent,
  kContext,
  kGraph,
  kCommunicator,
};
void* new_handle(Kind kind);
bool has_kind(Handle handle, Kind kind);
// Reports a handle that is not live: as `if_stale` if it once was, else as unknown_handle.
[[noreturn]] void bad_handle(Handle handle, Kind kind, const char* if_stale, int status);

template <class Table>
auto& find_live(Table& table, Handle handle, Kind kind, int status,
                const char* if_stale = "use_after_destroy") {
  const auto found = table.find(handle);
  if (found == table.end() || !has_kind(handle, kind)) bad_handle(handle, kind, if_stale, status);
  return found->second;
}

struct Range {
  uintptr_t begin;
  uint64_t bytes;
  bool written;
  uintptr_t storage = 0;  // for a tensor, the pointer that it is a view of
  uintptr_t end() const { return begin + bytes; }
};
inline bool overlap(const Range& a, const Range& b) {
  return a.begin < b.end() && b.begin < a.end();
}

struct Stream;
struct Graph;
struct Rank;

// One run of a graph. It ends at its first fault.
struct Replay {
  std::shared_ptr<Graph> graph;
  bool has_failed = false;
};

struct Task {
  const char* function;
  std::vector<Range> ranges;
  std::function<void()> work;
  // For a task that depends on other streams. It may run their tasks, but never waits.
  std::function<bool()> is_ready = nullptr;
  // For a captured collective, in place of `work`: queues it anew for each replay.
  std::function<void(Stream&)> requeue = nullptr;
  std::shared_ptr<Replay> replay = nullptr;  // that it is a part of
  bool is_collective = false;
};

// For each of some streams, a number of its tasks.
using Positions = std::map<std::weak_ptr<Stream>, uint64_t, std::owner_less<>>;

struct Footprint {
  uint64_t position;  // the stream's `queued` just after it
  const char* function;
  std::vector<Range> ranges;
};

struct Stream : std::enable_shared_from_this<Stream> {
  Handle context = nullptr;
  int32_t device = 0;
  std::deque<Task> queue;
  uint64_t queued = 0, finished = 0;
  uint64_t polled_at = 0;    // `queued` when it last read as not ready
  uint64_t last_kernel = 0;  // `queued` just after its latest kernel
  Positions waits_for;       // what it has been told to wait for, even by way of another stream
  std::deque<Footprint> unsettled;  // its tasks that the host has not seen to finish
  uint64_t aborts = 0;
  bool is_advancing = false;
  std::optional<Error> fault;
  std::shared_ptr<Graph> capture;  // where new tasks go instead of the queue, if anywhere
};

struct Event {
  bool can_be_waited_on, can_be_captured;
  Positions follows = {};
  std::shared_ptr<Stream> stream = nullptr;
  uint64_t position = 0;
  bool polled = false;
  std::shared_ptr<Graph> captured_in = nullptr;
};

struct Context {
  int32_t device = 0;
  uint64_t references = 0;  // by aclrtSetDevice; a created context has none
  std::optional<int64_t> deterministic = {};
  bool stops_on_failure = false;
  std::optional<Error> failure = {};  // once it has stopped
};

struct Allocation {
  int32_t device;
  uint64_t bytes, charged;
  std::vector<unsigned char> contents;  // filled on first use
};

struct PinnedBlock {
  uint64_t bytes;
  std::unique_ptr<void, void (*)(void*)> memory;
};

struct Descriptor {
  Tensor tensor;
  uintptr_t storage = 0;
  Scalar scalar;
  std::vector<int64_t> numbers;
  std::vector<Handle> members;
  std::string key;  // what CANN's cache of plans knows of it, which is all but its address
};

struct Launch {
  const char* kernel = nullptr;
  int32_t device = 0;
  uint64_t workspace_bytes = 0;
  int64_t process_deterministic = 0, context_deterministic = 0;
  bool deterministic = false;  // what the kernel made of those options
};

struct Graph {
  void* handle = nullptr;
  Handle context = nullptr;
  int32_t device = 0;
  aclmdlRICaptureMode mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
  std::thread::id thread = std::this_thread::get_id();
  bool capturing = true, invalidated = false;
  bool is_abandoned = false;      // its stream was aborted during a replay, which goes on
  bool lost_host_memory = false;  // unlike a device address, a host address may be reused
  size_t streams = 0;             // how many of the device's it holds
  std::vector<Task> tasks;
  std::vector<Range> ranges;  // of all the tasks
  std::vector<Launch> launches;
  std::map<std::shared_ptr<Rank>, uint64_t> collectives;  // how many, by communicator
  Positions replayed_until;  // each stream's `queued` just after the latest replay there
  // Each stream that takes part has a stand-in, which keeps its order within the graph. The tasks
  // are listed as they were captured, which is one of the orders that a chip may run them in.
  const Stream* origin = nullptr;
  std::map<const Stream*, std::shared_ptr<Stream>> branches;
  std::map<const void*, std::pair<Stream*, uint64_t>> last_uses;  // of what only one may use
};

struct Executor {
  Launch launch;
  std::string_view phase1;
  std::string key;  // of its descriptors
  std::thread::id planned_by = std::this_thread::get_id();
  bool generated = false, missing = false, synchronizes = false;
  std::vector<std::pair<Handle, Kind>> descriptors;
  std::vector<Range> ranges;
  std::vector<std::function<void()>> steps;
};

struct CollectiveRecord {
  const char* function;
  int32_t device;
  std::vector<int32_t> devices;  // of the communicator, by rank
  const char* dtype;
  const char* reduction;
  uint64_t sent_bytes, received_bytes;
};

struct Violation {
  std::string kind, function, message;
};

struct PlannedFailure {
  std::string function;  // empty: any
  uint64_t calls_left;
  int status;
};

struct Records {
  std::map<std::string_view, uint64_t> counts;
  std::deque<const char*> calls;
  std::deque<Launch> launches;
  std::deque<CollectiveRecord> collectives;
  std::vector<Violation> violations;
  uint64_t violation_count = 0;
  uint64_t driver_queries = 0;
  std::set<size_t> plan_keys;  // hashed
};

constexpr Release kDefaultRelease = Release::k9_1;

// A recursive mutex that a thread gives up entirely while it waits for another rank.
class MachineMutex {
 public:
  void lock();
  void unlock();
  // Returns after wake_all() or a short while. Anything may have changed by then.
  void pause();
  void wake_all() { changed_.notify_all(); }

 private:
  std::recursive_mutex mutex_;
  std::condition_variable_any changed_;
  int depth_ = 0;
};

struct Links;

struct Machine {
  Machine() { configure_from_environment(); }
  void configure_from_environment();
  void set_soc(const std::string& name);
  void start_release(Release next);

  MachineMutex mutex;
  bool is_forked = false;  // since aclInit
  const char* soc;
  Chip chip;
  uint32_t device_count;
  uint64_t memory_per_device;
  std::chrono::milliseconds patience;  // with a rank that has not arrived
  uint64_t init_count = 0;
  Release release = kDefaultRelease;
  std::string environment_problem;
  bool lacks_operator_package = false;
  int64_t deterministic = 0;
  std::map<std::string, bool> deterministic_at_first_use;  // by kernel, before release 9.1

  std::map<Handle, Context> contexts;
  std::map<Handle, std::shared_ptr<Stream>> streams;  // a default stream has its context's handle
  std::map<Handle, Event> events;
  std::map<Handle, std::shared_ptr<Graph>> graphs;  // from the start of their capture
  std::map<uintptr_t, Allocation> allocations;
  std::map<int32_t, uint64_t> memory_in_use;
  std::map<uintptr_t, PinnedBlock> pinned;
  std::set<std::pair<int32_t, int32_t>> open_peers;  // a device, and one that it has opened
  std::vector<Range> abandoned;  // what aborted work that lives on may still touch
  std::map<Handle, Descriptor> descriptors;
  std::map<Handle, Executor> executors;
  std::map<Handle, std::shared_ptr<Rank>> communicators;
  std::shared_ptr<Links> links;

  std::vector<PlannedFailure> planned_failures;
  std::multiset<std::pair<std::string, int32_t>> planned_faults;  // by kernel and device
  std::map<int32_t, uint64_t> allocations_until_full;
  Records records;
  std::map<std::string, detail::Signature> signatures;
};
Machine& machine();
using Lock = std::lock_guard<MachineMutex>;

// Runs one CANN function: locks, logs, applies planned failures, and turns errors into a status.
int call(const char* function, const std::function<void()>& body);
// The same for a function that must free or wait even when it is made to fail.
int call_regardless(const char* function, const std::function<void()>& body);
void record_violation(const char* kind, const char* function, const std::string& message);
// The status of a failure that was planned for this call, or 0.
int take_planned_failure(const char* function);
std::vector<std::pair<const char*, uint64_t>> live_resources();
uint64_t report_leaks(const char* function);

// The calling thread's context. Throws if it has none.
Handle current_context();
int32_t current_device();

// A full queue makes the caller wait for its oldest task, which also bounds the emulator's memory.
constexpr size_t kQueueDepth = 2048;
bool has_streams_left(int32_t device, size_t wanted = 1);
// A stream of the current context; NULL is its default stream.
const std::shared_ptr<Stream>& find_stream(aclrtStream handle);
void enqueue(Stream& stream, Task task);
// Its two halves, for tasks that must be queued together. Only the first can wait.
void make_room(Stream& stream);
void push(Stream& stream, Task task);
// Runs tasks up to `position`. False if one of them needs a rank that has not arrived.
bool advance(Stream& stream, uint64_t position);
// The same, but it waits for that rank, and other threads use the machine meanwhile.
void run_until(Stream& stream, uint64_t position);
// Waits for all that is queued. Throws the stream's fault, and then forgets it.
void synchronize(Stream& stream);
// Records a violation for a write to memory that work which an abort could not stop may use.
void check_not_abandoned(const char* function, const Range& access);
// Forgets every communicator, and fails the calls that wait in one.
void drop_communicators();
// How many captured collectives HCCL holds resources for.
uint64_t captured_collectives();
// The queued task, if any, that conflicts with this access.
const Task* conflicting_task(const Range& access);
// The device whose task this thread is running, if any.
std::optional<int32_t> running_device();
// Records a violation if another thread is between the phases of a kernel that could be disturbed.
void check_no_other_thread_is_launching(const char* function, std::thread::id own,
                                        bool disturbs_any);
// From device work: throws the fault that a test has planned for this kernel, if any.
void fault_if_planned(const char* kernel);
// Checks and logs the kernels of the task that was just queued or captured.
void record_launches(const char* function, Stream& stream, const std::vector<Launch>& launches);

// The stream, or in a capture its stand-in.
Stream& timeline_of(Stream& stream);
// Counts a task that is being queued or captured, and records a violation if it races with another.
void note_task(Stream& stream, const Task& task);
// All that surely runs before the timeline's next task.
Positions positions_at(Stream& timeline);
void note_wait(Stream& timeline, const Positions& positions);
// The host has seen these tasks finish, so nothing that it queues later can race with them.
void settle(const Positions& positions);
// The task that was just captured must follow the last one that used `resource`.
void check_alone_in_capture(Stream& stream, const void* resource, const char* kind,
                            const char* function);
bool has_joined_all(Stream& origin);

void capture(Stream& stream, Task task);
void take_streams(Graph& graph, size_t count);
// These three invalidate the capture that forbids the action, and throw.
void forbid_in_capture(const Stream& stream, int status, const char* action);
void forbid_if_captured(const Event& event);
void check_synchronous_access(const char* function);
void note_freed_host_memory(const Range& block);

constexpr unsigned char kPoison = 0xFF;  // NaN in every floating dtype
constexpr uint64_t round_up(uint64_t n, uint64_t step) { return (n + step - 1) / step * step; }
uint64_t padded_size(uint64_t bytes);
bool is_device_address(uintptr_t address);
// The allocation that holds the whole range. Any other range is a violation with this status.
std::pair<const uintptr_t, Allocation>& find_allocation(uintptr_t address, uint64_t bytes,
                                                        int status);
unsigned char* device_bytes(uintptr_t address, uint64_t bytes, int status);
// The same from device work, which can reach only its own device.
unsigned char* task_bytes(uintptr_t address, uint64_t bytes);
// Counts an allocation on the device. False if a test has planned for it to fail.
bool may_allocate(int32_t device);
void free_allocation(uintptr_t address);
std::string hex(uintptr_t address);

// XLA's threads flush subnormals to zero; the emulator's arithmetic must not inherit that.
void with_default_float_mode(const std::function<void()>& body);

}  // namespace emulator
