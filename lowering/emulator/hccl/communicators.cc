// Making and destroying communicators.
#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "emulator/hccl/remote.h"
#include "emulator/hccl/sockets.h"

namespace emulator {
namespace {

constexpr char kRootMark[] = "emulated HCCL root";
uint64_t last_root = 0;

struct Root {
  char mark[sizeof kRootMark];
  uint64_t number;
  char address[64];
};

uint64_t bytes_of_a_buffer() {
  const char* text = std::getenv("HCCL_BUFFSIZE");
  const std::string megabytes = text && *text ? text : "200";
  const bool is_number =
      megabytes.size() < 10 && megabytes.find_first_not_of("0123456789") == megabytes.npos;
  require(is_number && std::stoull(megabytes) > 0, "HCCL_BUFFSIZE is no positive integer",
          HCCL_E_PARA);
  return std::stoull(megabytes) << 20;
}

void require_idle(int32_t device) {
  if (links().busy_devices.count(device)) {
    violate("concurrent_collectives", HCCL_E_INTERNAL,
            "another thread is inside HCCL on device " + std::to_string(device));
  }
}

HcclComm new_rank(const std::shared_ptr<Group>& group, int32_t index) {
  const auto rank = std::make_shared<Rank>();
  rank->group = group;
  rank->index = index;
  rank->device = group->devices[index];
  const char* mode = std::getenv("HCCL_DETERMINISTIC");
  rank->is_deterministic = mode ? strcasecmp(mode, "true") == 0 || strcasecmp(mode, "strict") == 0
                                : links().is_deterministic;
  const HcclComm handle = new_handle(Kind::kCommunicator);
  machine().communicators.emplace(handle, rank);
  return handle;
}

Root read_root(const HcclRootInfo& info) {
  Root root;
  std::memcpy(&root, info.internal, sizeof root);
  root.address[sizeof root.address - 1] = '\0';
  return root;
}

// Null once all have joined.
std::shared_ptr<Group> root_of(const HcclRootInfo& info) {
  const Root root = read_root(info);
  if (root.address != own_address()) {
    const auto group = group_at(root.address, root.number);
    return group->devices.empty() ? group : nullptr;
  }
  const auto found = links().roots.find(root.number);
  return found == links().roots.end() ? nullptr : found->second;
}

std::shared_ptr<Group> find_root(const HcclRootInfo& info) {
  if (std::memcmp(info.internal, kRootMark, sizeof kRootMark) != 0) {
    violate("unknown_handle", HCCL_E_PARA, "rootInfo did not come from HcclGetRootInfo");
  }
  if (const auto group = root_of(info)) return group;
  violate("use_after_destroy", HCCL_E_PARA, "rootInfo has already served a communicator");
}

}  // namespace

void join(const char* function, Group& group, uint32_t count, uint32_t rank, int32_t device) {
  std::vector<int32_t>& devices = group.devices;
  if (devices.empty()) devices.assign(count, kAbsent);
  const char* problem = nullptr;
  if (devices.size() != count) {
    problem = "the ranks disagree on nRanks";
  } else if (devices[rank] != kAbsent) {
    problem = "two callers have the same rank";
  } else if (std::count(devices.begin(), devices.end(), device)) {
    problem = "two ranks are on the same device";
  }
  if (problem) return break_group(group, "collective_mismatch", function, HCCL_E_PARA, problem);
  devices[rank] = device;
  machine().mutex.wake_all();
  if (std::count(devices.begin(), devices.end(), kAbsent)) return;
  tell_group(group);
  links().roots.erase(group.number);
}

Links& links() {
  if (!machine().links) machine().links = std::make_shared<Links>();
  return *machine().links;
}

// A rank holds one buffer to send from and one to receive into, and a MiB more. A reduce-scatter
// that the copy engines cannot compute takes a third as scratch memory.
void take_buffers(Rank& rank, const Request& request) {
  const bool needs_scratch =
      request.reduction && request.is_scattered &&
      (request.reduction == HCCL_REDUCE_PROD || request.sends[0].dtype == ACL_INT64);
  const uint64_t needed = (2 + needs_scratch) * bytes_of_a_buffer() + (1 << 20);
  if (needed <= rank.buffer_bytes) return;
  const uint64_t more = needed - rank.buffer_bytes;
  uint64_t& in_use = machine().memory_in_use[rank.device];
  require(may_allocate(rank.device) && in_use + more <= machine().memory_per_device,
          "out of device memory for the communicator's " + std::to_string(more) +
              " bytes of buffers on device " + std::to_string(rank.device),
          HCCL_E_OOM);
  in_use += more;
  rank.buffer_bytes = needed;
}

// Each has resources of its own. CANN 8.5 frees them only with the communicator.
uint64_t captured_collectives() {
  uint64_t count = 0;
  if (machine().release == Release::k8_5) {
    for (const auto& [handle, rank] : machine().communicators) count += rank->captured;
    return count;
  }
  for (const auto& [handle, graph] : machine().graphs) {
    for (const auto& [rank, captured] : graph->collectives) count += captured;
  }
  return count;
}

void drop_communicators() {
  constexpr char kReason[] = "the emulator was reset";
  for (const auto& entry : machine().communicators) entry.second->group->failure = kReason;
  for (const auto& entry : links().roots) entry.second->failure = kReason;
  machine().communicators.clear();
  machine().links = nullptr;
}

HcclResult hccl_call(const char* function, const std::function<void()>& body, bool regardless) {
  const auto translated = [&] {
    try {
      body();
    } catch (Error& error) {
      if (error.status > HCCL_E_OOM) error.status = HCCL_E_RUNTIME;
      throw;
    }
  };
  return static_cast<HcclResult>((regardless ? call_regardless : call)(function, translated));
}

std::shared_ptr<Rank> find_rank(HcclComm comm, const char* if_stale) {
  require_pointer(comm, "comm", HCCL_E_PTR);
  return find_live(machine().communicators, comm, Kind::kCommunicator, HCCL_E_PARA, if_stale);
}

void break_group(Group& group, const char* kind, const char* function, int status,
                 const std::string& message) {
  if (!group.failure.empty()) return;
  record_violation(kind, function, message);
  group.failure = message;
  group.failure_status = status;
  tell_group(group);
  machine().mutex.wake_all();
}

void wait_for_ranks(const char* function, Group& group, int32_t device,
                    const std::function<bool()>& is_done,
                    const std::function<std::string()>& who_is_missing) {
  const Clock::time_point start = Clock::now();
  links().busy_devices.insert(device);
  while (group.failure.empty() && !is_done()) {
    if (Clock::now() - start > machine().patience) {
      break_group(group, "missing_rank", function, HCCL_E_TIMEOUT, who_is_missing());
    } else {
      machine().mutex.pause();
    }
  }
  links().busy_devices.erase(device);
  require_unbroken(group);
}

}  // namespace emulator

using namespace emulator;

HcclResult HcclCommInitAll(uint32_t ndev, int32_t* devices, HcclComm* comms) {
  return hccl_call(__func__, [&] {
    current_context();
    require(ndev > 0, "ndev is 0", HCCL_E_PARA);
    require_pointer(comms, "comms", HCCL_E_PTR);
    require_pointer(devices, "devices", HCCL_E_PTR);
    const auto group = std::make_shared<Group>();
    group->devices.assign(devices, devices + ndev);
    require(std::set<int32_t>(devices, devices + ndev).size() == ndev, "a device is listed twice",
            HCCL_E_PARA);
    // HCCL makes each rank on a thread of its own. A failure there is reported as internal, and
    // its message stays on that thread.
    bytes_of_a_buffer();
    for (const int32_t device : group->devices) {
      require(device >= 0 && static_cast<uint32_t>(device) < machine().device_count &&
                  take_planned_failure("HcclCommInitRootInfo") == 0,
              "", HCCL_E_INTERNAL);
      require_idle(device);
    }
    for (uint32_t i = 0; i < ndev; ++i) comms[i] = new_rank(group, i);
  });
}

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo) {
  return hccl_call(__func__, [&] {
    current_context();
    require_pointer(rootInfo, "rootInfo", HCCL_E_PTR);
    Root root{{}, ++last_root, {}};
    std::memcpy(root.mark, kRootMark, sizeof kRootMark);
    own_address().copy(root.address, sizeof root.address - 1);
    links().roots.emplace(root.number, group_at(root.address, root.number));
    std::memset(rootInfo->internal, 0, sizeof rootInfo->internal);
    std::memcpy(rootInfo->internal, &root, sizeof root);
  });
}

HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                HcclComm* comm) {
  const char* const function = __func__;
  const Lock lock(machine().mutex);
  bool has_begun = false;
  const HcclResult result = hccl_call(function, [&] {
    has_begun = true;
    const int32_t device = current_device();
    require(rank < nRanks, "rank must be less than nRanks", HCCL_E_PARA);
    require(nRanks <= 65536, "so many ranks are not emulated", HCCL_E_NOT_SUPPORT);
    require_pointer(rootInfo, "rootInfo", HCCL_E_PTR);
    require_pointer(comm, "comm", HCCL_E_PTR);
    const std::shared_ptr<Group> group = find_root(*rootInfo);
    require_idle(device);
    bytes_of_a_buffer();
    group->root == own_address() ? join(function, *group, nRanks, rank, device)
                                 : tell_join(*group, nRanks, rank, device);
    // Another process learns of the ranks only when all have joined.
    const std::vector<int32_t>& devices = group->devices;
    const auto absent = [&] { return std::find(devices.begin(), devices.end(), kAbsent); };
    const auto who_is_missing = [&] {
      const std::string number = std::to_string(absent() - devices.begin());
      return (devices.empty() ? "a rank" : "rank " + number) + " never joined";
    };
    wait_for_ranks(
        function, *group, device, [&] { return !devices.empty() && absent() == devices.end(); },
        who_is_missing);
    *comm = new_rank(group, rank);
  });
  // After a planned failure the other ranks time out, which here takes no time.
  if (const auto group = has_begun || !rootInfo ? nullptr : root_of(*rootInfo)) {
    group->failure = "rank " + std::to_string(rank) + " never joined";
    group->failure_status = HCCL_E_TIMEOUT;
    tell_group(*group);
  }
  return result;
}

// It does nothing once the variable is set, whatever its value, and reaches only this device's
// ranks.
HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue) {
  return hccl_call(__func__, [&] {
    if (config != HCCL_DETERMINISTIC || std::getenv("HCCL_DETERMINISTIC")) return;
    const int32_t level = configValue.value;
    require(0 <= level && level <= 2, "the value must be 0, 1 or 2", HCCL_E_PARA);
    require(level < 2 || on(kA2), "only an A2 has the strict mode", HCCL_E_NOT_SUPPORT);
    links().is_deterministic = level > 0;
    for (const auto& [handle, rank] : machine().communicators) {
      if (rank->device == current_device()) rank->is_deterministic = level > 0;
    }
  });
}

// Another thread may call this, to free one that is stuck while linking. It frees no stream.
HcclResult HcclCommDestroy(HcclComm comm) {
  const char* const function = __func__;
  const auto destroy = [&] {
    const std::shared_ptr<Rank> rank = find_rank(comm, "double_destroy");
    if (rank->state == Rank::kInUse || rank->state == Rank::kLinking) {
      // HCCL gives way only once it counts the link as stuck. Here that is at the second attempt.
      if (rank->state == Rank::kLinking) rank->state = Rank::kStuck;
      refuse("the communicator is in use; try again later", HCCL_E_AGAIN);
    }
    for (const auto& [handle, graph] : machine().graphs) {
      if (graph->capturing || !graph->collectives.count(rank)) continue;
      record_violation("graph_outlives_communicator", function,
                       "this may hang, since a graph of its collectives has not been destroyed");
    }
    rank->state = Rank::kDestroyed;
    machine().memory_in_use[rank->device] -= rank->buffer_bytes;
    machine().communicators.erase(comm);
    for (auto& [devices, calls] : links().unanswered) {
      const bool is_to_it = is_remote(devices.first) && devices.second == rank->device;
      if (devices.first != rank->device && !is_to_it) continue;
      const auto is_its = [&](const auto& exchange) { return exchange->own->group == rank->group; };
      calls.erase(std::remove_if(calls.begin(), calls.end(), is_its), calls.end());
    }
    machine().mutex.wake_all();
    const auto stream = rank->latest ? rank->latest->stream.lock() : nullptr;
    if (stream && !rank->latest->has_finished && stream->aborts == rank->latest->aborts) {
      break_group(*rank->group, "missing_synchronisation", function, HCCL_E_INTERNAL,
                  std::string("a communicator was destroyed while its ") +
                      rank->latest->request->function + " was still queued");
    }
  };
  return hccl_call(function, destroy, true);
}

// HCCL reports only errors of the network here, and never that another rank has failed.
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult* asyncError) {
  return hccl_call(__func__, [&] {
    find_rank(comm);
    require_pointer(asyncError, "asyncError", HCCL_E_PTR);
    require(!on(k950), "this chip has no such query", HCCL_E_NOT_SUPPORT);
    *asyncError = HCCL_SUCCESS;
  });
}
