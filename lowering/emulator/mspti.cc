#include "emulator/mspti.h"

#include <cstring>
#include <utility>

namespace emulator {
namespace {

enum { kInvalidParameter = 1, kSecondSubscriber, kNoMoreRecords, kQueueEmpty = 5, kNoPreload };
enum { kKernelKind = 2, kCorrelationKind = 8, kCommunicationKind, kKindCount = 13 };

#pragma pack(push, 1)
struct alignas(8) KernelActivity {
  int kind;
  uint64_t start, end;
  uint32_t device, stream;
  uint64_t correlation;
  const char *type, *name;
};
struct alignas(8) CommunicationActivity {
  int kind, data_type;
  uint64_t count;
  uint32_t device, stream;
  uint64_t start, end;
  const char *algorithm, *name, *communicator;
  uint64_t correlation;
};
struct alignas(8) CorrelationActivity {
  int kind, external_kind;
  uint64_t external, correlation;
};
#pragma pack(pop)
static_assert(sizeof(KernelActivity) == 56);

using Request = void(uint8_t** buffer, size_t* size, size_t* most_records);
using Complete = void(uint8_t* buffer, size_t size, size_t valid_size);

struct Mspti {
  struct Buffer {
    uint8_t* bytes = nullptr;
    size_t size = 0, used = 0;
  };

  bool is_subscribed = false;
  bool is_enabled[kKindCount] = {};
  Request* request = nullptr;
  Complete* complete = nullptr;
  std::vector<Buffer> buffers;
  std::map<int, std::vector<uint64_t>> stacks;  // for the whole process, not for a thread
  uint64_t correlations = 0;
  // A device hands over its times whenever it likes. Here that is only when their kind is disabled.
  std::map<int, std::vector<std::string>> on_devices;
  std::set<std::string> names;
};

Mspti& mspti() {
  static Mspti& state = *new Mspti;
  return state;
}

template <class Activity>
std::string bytes_of(const Activity& activity) {
  return {reinterpret_cast<const char*>(&activity), sizeof activity};
}

// A buffer counts as full at four fifths. What does not fit is dropped.
void record(const std::string& activity) {
  Mspti& m = mspti();
  if (m.buffers.empty() || 5 * m.buffers.back().used >= 4 * m.buffers.back().size) {
    size_t most_records = 0;
    Mspti::Buffer& next = m.buffers.emplace_back();
    if (m.request) m.request(&next.bytes, &next.size, &most_records);
  }
  Mspti::Buffer& buffer = m.buffers.back();
  if (!buffer.bytes || activity.size() > buffer.size - buffer.used) return;
  buffer.used +=
      activity.copy(reinterpret_cast<char*>(buffer.bytes) + buffer.used, activity.size());
}

bool is_watched(int kind) { return mspti().is_subscribed && mspti().is_enabled[kind]; }

uint64_t correlate() {
  Mspti& m = mspti();
  ++m.correlations;
  for (const auto& [kind, stack] : m.stacks) {
    if (stack.empty() || !m.is_enabled[kCorrelationKind]) continue;
    record(bytes_of(CorrelationActivity{kCorrelationKind, kind, stack.back(), m.correlations}));
  }
  return m.correlations;
}

uint64_t now() {
  using namespace std::chrono;
  return duration_cast<nanoseconds>(system_clock::now().time_since_epoch()).count();
}

template <class Activity>
void finish(Activity activity) {
  activity.end = now();
  if (is_watched(activity.kind)) mspti().on_devices[+activity.kind].push_back(bytes_of(activity));
}

const char* emulated(const std::string& name) {
  return mspti().names.insert("emulated_" + name).first->c_str();
}

// MSPTI leaves no message.
void require_quietly(bool condition, int status) {
  if (!condition) refuse("", status);
}

}  // namespace

std::function<void()> timed_kernel(const char* kernel, const Stream& stream,
                                   std::function<void()> work) {
  if (!is_watched(kKernelKind)) return work;
  const KernelActivity launched{
      kKernelKind,     0, 0, uint32_t(stream.device), 0, correlate(), "KERNEL_AICORE",
      emulated(kernel)};
  return [launched, work = std::move(work)] {
    KernelActivity activity = launched;
    activity.start = now();
    work();
    finish(activity);
  };
}

std::pair<std::function<void()>, std::function<void()>> time_collective(const char* function,
                                                                        bool is_replayed,
                                                                        const Stream& stream) {
  if (is_replayed || !is_watched(kCommunicationKind)) return {[] {}, [] {}};
  const auto activity = std::make_shared<CommunicationActivity>(
      CommunicationActivity{kCommunicationKind, 0, 0, uint32_t(stream.device), 0, 0, 0, "",
                            emulated(function), "", correlate()});
  return {[activity] { activity->start = now(); }, [activity] { finish(*activity); }};
}

}  // namespace emulator

using namespace emulator;

extern "C" {
#pragma GCC visibility push(default)

int msptiSubscribe(void** subscriber, void*, void*) {
  return call(__func__, [&] {
    require_quietly(subscriber, kInvalidParameter);
    require_quietly(!std::exchange(mspti().is_subscribed, true), kSecondSubscriber);
    *subscriber = &mspti();
  });
}

// The devices' times that were never fetched are lost.
int msptiUnsubscribe(void* subscriber) {
  return call_regardless(__func__, [&] {
    require_quietly(!mspti().is_subscribed || subscriber == &mspti(), kInvalidParameter);
    mspti().is_subscribed = false;
    mspti().on_devices.clear();
  });
}

int msptiActivityRegisterCallbacks(Request* request, Complete* complete) {
  return call(__func__, [&] {
    require_quietly(request && complete, kInvalidParameter);
    mspti().request = request;
    mspti().complete = complete;
  });
}

// Kinds 4 to 7 come from hooks, which need LD_PRELOAD.
int msptiActivityEnable(int kind) {
  return call(__func__, [&] {
    require_quietly(0 < kind && kind < kKindCount, kInvalidParameter);
    require_quietly(kind < 4 || kind > 7, kNoPreload);
    mspti().is_enabled[kind] = true;
  });
}

int msptiActivityDisable(int kind) {
  return call_regardless(__func__, [&] {
    require_quietly(0 < kind && kind < kKindCount, kInvalidParameter);
    for (const std::string& each : std::exchange(mspti().on_devices[kind], {})) record(each);
    mspti().is_enabled[kind] = false;
  });
}

int msptiActivityFlushAll(uint32_t) {
  return call(__func__, [&] {
    for (const auto& [bytes, size, used] : std::exchange(mspti().buffers, {})) {
      if (mspti().complete) mspti().complete(bytes, size, used);
    }
  });
}

// It keeps its place in the thread, whatever the buffer, until it has reached an end.
int msptiActivityGetNextRecord(uint8_t* buffer, size_t valid_size, void** activity) {
  thread_local size_t position = 0;
  if (!buffer) return kInvalidParameter;
  if (position >= valid_size) {
    position = 0;
    return kNoMoreRecords;
  }
  int kind;
  std::memcpy(&kind, *activity = buffer + position, sizeof kind);
  position += kind == kKernelKind        ? sizeof(KernelActivity)
              : kind == kCorrelationKind ? sizeof(CorrelationActivity)
                                         : sizeof(CommunicationActivity);
  return 0;
}

int msptiActivityPushExternalCorrelationId(int kind, uint64_t id) {
  return call(__func__, [&] { mspti().stacks[kind].push_back(id); });
}

int msptiActivityPopExternalCorrelationId(int kind, uint64_t* last) {
  return call_regardless(__func__, [&] {
    std::vector<uint64_t>& stack = mspti().stacks[kind];
    require_quietly(last, kInvalidParameter);
    require_quietly(!stack.empty(), kQueueEmpty);
    *last = stack.back();
    stack.pop_back();
  });
}

#pragma GCC visibility pop
}
