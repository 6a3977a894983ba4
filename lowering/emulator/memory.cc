// Device and pinned host memory, and copies between them.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "emulator/machine.h"
#include "emulator/peers.h"

namespace emulator {
namespace {

// No host maps these addresses, so a dereference faults. They are never reused, so a freed one is
// recognised every time.
constexpr uintptr_t kFirstAddress = uintptr_t{0x50} << 48;
constexpr uintptr_t kLastAddress = uintptr_t{0x80} << 48;
constexpr uint64_t kPage = 4096;
constexpr uint64_t kHugePage = 2 << 20;
constexpr uint64_t kAlignment = 64;
uintptr_t next_page = kFirstAddress;

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <class Blocks>
auto* block_at(Blocks& blocks, uintptr_t address) {
  auto after = blocks.upper_bound(address);
  auto* block = after == blocks.begin() ? nullptr : &*--after;
  return block && address - block->first < block->second.bytes ? block : nullptr;
}

void require_bytes(size_t count) {
  if (count == 0) violate("zero_bytes", kBadParameter, "the size is 0");
}

void check_count(size_t count, size_t limit) {
  require_bytes(count);
  if (count > limit) violate("bad_argument", kBadParameter, "count exceeds the destination's size");
}

// Host memory that ACL did not allocate has to be taken on trust.
unsigned char* any_bytes(const void* pointer, size_t count) {
  const uintptr_t address = address_of(pointer);
  if (is_device_address(address)) return device_bytes(address, count, kBadRuntimeParameter);
  const auto* block = block_at(machine().pinned, address);
  if (block && count > block->second.bytes - (address - block->first)) {
    violate("out_of_bounds", kBadRuntimeParameter, "the range runs past its pinned block");
  }
  return reinterpret_cast<unsigned char*>(address);
}

void require_no_conflict(const Range& access) {
  if (const Task* task = conflicting_task(access)) {
    violate("missing_synchronisation", kBadRuntimeParameter,
            std::string(task->function) + " is still queued and uses " + hex(access.begin) +
                "; synchronise its stream first");
  }
}

void check_copy(void* dst, size_t limit, const void* src, size_t count, aclrtMemcpyKind kind) {
  current_context();
  check_count(count, limit);
  require_pointer(dst, "dst");
  require_pointer(src, "src");
  if (kind < ACL_MEMCPY_HOST_TO_HOST || kind > ACL_MEMCPY_DEFAULT) {
    violate("bad_argument", kBadParameter, "kind is no aclrtMemcpyKind");
  }
  any_bytes(dst, count);
  any_bytes(src, count);
}

void copy_now(void* dst, const void* src, size_t count) {
  require_no_conflict({address_of(dst), count, true});
  require_no_conflict({address_of(src), count, false});
  check_not_abandoned("aclrtMemcpy", {address_of(dst), count, true});
  std::memmove(any_bytes(dst, count), any_bytes(src, count), count);
}

// One end of a queued copy, as it is when the copy runs.
unsigned char* queued_bytes(uintptr_t address, size_t count) {
  if (!is_device_address(address)) return reinterpret_cast<unsigned char*>(address);
  const int32_t owner = find_allocation(address, count, kDeviceFault).second.device;
  return may_reach(*running_device(), owner) ? device_bytes(address, count, kDeviceFault)
                                             : task_bytes(address, count);
}

bool is_ordinary(const void* pointer) {
  const uintptr_t address = address_of(pointer);
  return !is_device_address(address) && !block_at(machine().pinned, address);
}

void check_memset(void* pointer, size_t limit, size_t count) {
  current_context();
  check_count(count, limit);
  if (is_ordinary(pointer)) violate("bad_address", kBadParameter, "ACL did not allocate this");
  any_bytes(pointer, count);
}

void free_device_memory(void* pointer) {
  current_context();
  require_pointer(pointer, "devPtr");
  const uintptr_t address = address_of(pointer);
  if (const auto live = machine().allocations.find(address); live != machine().allocations.end()) {
    check_not_abandoned("aclrtFree", {address, live->second.bytes, true});
    return free_allocation(address);
  }
  const bool was_live = is_device_address(address) && address < next_page &&
                        address % kPage == kAlignment && !block_at(machine().allocations, address);
  if (was_live) violate("double_destroy", kBadRuntimeParameter, hex(address) + " is already free");
  violate("bad_address", kBadRuntimeParameter, hex(address) + " did not come from aclrtMalloc");
}

}  // namespace

uint64_t padded_size(uint64_t bytes) {
  return round_up(bytes, 32) + (machine().chip == Chip::k950 ? 0 : 32);
}

bool is_device_address(uintptr_t address) {
  return address >= kFirstAddress && address < kLastAddress;
}

std::pair<const uintptr_t, Allocation>& find_allocation(uintptr_t address, uint64_t bytes,
                                                        int status) {
  if (!is_device_address(address)) {
    violate("bad_address", status, hex(address) + " is not device memory");
  }
  auto* block = block_at(machine().allocations, address);
  if (!block) violate("use_after_free", status, hex(address) + " was freed or never allocated");
  const uint64_t left = block->second.bytes - (address - block->first);
  if (bytes > left) {
    violate("out_of_bounds", status,
            "an access of " + std::to_string(bytes) + " bytes at " + hex(address) + ", where " +
                std::to_string(left) + " are allocated");
  }
  return *block;
}

unsigned char* device_bytes(uintptr_t address, uint64_t bytes, int status) {
  auto& [base, allocation] = find_allocation(address, bytes, status);
  if (allocation.contents.empty()) allocation.contents.assign(allocation.bytes, kPoison);
  return allocation.contents.data() + (address - base);
}

unsigned char* task_bytes(uintptr_t address, uint64_t bytes) {
  const std::optional<int32_t> device = running_device();
  require(device.has_value(), "tensor data can be touched only inside Plan::run", kInnerError);
  if (find_allocation(address, bytes, kDeviceFault).second.device != *device) {
    violate("wrong_device", kDeviceFault, hex(address) + " is on another device");
  }
  return device_bytes(address, bytes, kDeviceFault);
}

bool may_allocate(int32_t device) {
  const auto planned = machine().allocations_until_full.find(device);
  if (planned == machine().allocations_until_full.end()) return true;
  return planned->second > 0 && --planned->second > 0;
}

void free_allocation(uintptr_t address) {
  const Allocation& allocation = machine().allocations.at(address);
  machine().memory_in_use[allocation.device] -= allocation.charged;
  machine().allocations.erase(address);
}

}  // namespace emulator

using namespace emulator;

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy) {
  return call(__func__, [&] {
    Machine& m = machine();
    const int32_t device = current_device();
    require_pointer(devPtr, "devPtr");
    require_bytes(size);
    if (policy < ACL_MEM_MALLOC_HUGE_FIRST || policy > ACL_MEM_MALLOC_NORMAL_ONLY) {
      violate("bad_argument", kBadParameter, "policy is no aclrtMemMallocPolicy");
    }
    uint64_t& in_use = m.memory_in_use[device];
    // Above half a huge page, whole huge pages are taken. The padding counts towards that.
    uint64_t charged = padded_size(size);
    if (policy == ACL_MEM_MALLOC_HUGE_ONLY ||
        (policy == ACL_MEM_MALLOC_HUGE_FIRST && charged > kHugePage / 2)) {
      charged = round_up(charged, kHugePage);
    }
    if (!may_allocate(device) || size >= kLastAddress - next_page ||
        in_use + charged > m.memory_per_device) {
      refuse("out of device memory: " + std::to_string(size) + " bytes wanted, " +
                 std::to_string(in_use) + " of " + std::to_string(m.memory_per_device) + " in use",
             kOutOfMemory);
    }
    const uintptr_t address = next_page + kAlignment;
    m.allocations.emplace(address, Allocation{device, size, charged, {}});
    next_page += round_up(size, kPage) + kPage;
    in_use += charged;
    *devPtr = reinterpret_cast<void*>(address);
  });
}

// Does not wait, so queued work that uses the memory will fault.
aclError aclrtFree(void* devPtr) {
  return call_regardless(__func__, [&] { free_device_memory(devPtr); });
}

// It reports a stream's fault in place of freeing, and that stream then forgets the fault.
aclError aclrtFreeWithDevSync(void* devPtr) {
  return call(__func__, [&] {
    const int32_t device = current_device();
    for (const auto& entry : machine().streams) {
      if (entry.second->device != device) continue;
      forbid_in_capture(*entry.second, kStreamCaptured, "synchronising the device");
    }
    const auto streams = machine().streams;  // which may change while this waits
    for (const auto& entry : streams) {
      if (entry.second->device == device) synchronize(*entry.second);
    }
    free_device_memory(devPtr);
  });
}

aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t* free, size_t* total) {
  return call(__func__, [&] {
    const int32_t device = current_device();
    require_pointer(free, "free");
    require_pointer(total, "total");
    require(attr == ACL_HBM_MEM, "only ACL_HBM_MEM is emulated", kBadParameter);
    *total = machine().memory_per_device;
    *free = *total - std::min(*total, machine().memory_in_use[device]);
  });
}

aclError aclrtMallocHost(void** hostPtr, size_t size) {
  return call(__func__, [&] {
    const int32_t device = current_device();
    require_pointer(hostPtr, "hostPtr");
    require_bytes(size);
    require(may_allocate(device), "out of pinned memory", kOutOfMemory);
    PinnedBlock block{size, {nullptr, std::free}};
    void* memory = nullptr;
    if (posix_memalign(&memory, kAlignment, size) != 0) throw std::bad_alloc();
    block.memory.reset(std::memset(memory, kPoison, size));
    machine().pinned.emplace(address_of(memory), std::move(block));
    *hostPtr = memory;
  });
}

aclError aclrtFreeHost(void* hostPtr) {
  return call_regardless(__func__, [&] {
    current_context();
    const auto block = machine().pinned.find(address_of(hostPtr));
    if (block == machine().pinned.end()) {
      violate("bad_address", kBadRuntimeParameter, "not a live block from aclrtMallocHost");
    }
    // Refused, because the queued copy would write into the host's heap.
    require_no_conflict({block->first, block->second.bytes, true});
    note_freed_host_memory({block->first, block->second.bytes, true});
    machine().pinned.erase(block);
  });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                     aclrtMemcpyKind kind) {
  return call(__func__, [&] {
    check_copy(dst, destMax, src, count, kind);
    check_synchronous_access("aclrtMemcpy");
    copy_now(dst, src, count);
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return call(__func__, [&] {
    check_copy(dst, destMax, src, count, kind);
    Stream& queue = *find_stream(stream);
    const uintptr_t to = address_of(dst), from = address_of(src);
    const int direction = is_device_address(to) + 2 * is_device_address(from);
    if (direction == ACL_MEMCPY_HOST_TO_HOST) {
      violate("bad_argument", kUnsupported, "both ends are host memory");
    }
    if (kind != direction && kind != ACL_MEMCPY_DEFAULT) {
      violate("bad_argument", kBadRuntimeParameter, "kind does not match the pointers");
    }
    if (to % kAlignment || from % kAlignment) {
      violate("misaligned", kBadRuntimeParameter, "both addresses must be 64-byte aligned");
    }
    if (is_ordinary(dst) || is_ordinary(src)) {
      forbid_in_capture(queue, kCaptureModeForbids, "a copy of host memory that is not pinned");
      check_synchronous_access("aclrtMemcpyAsync");
      const Positions positions = positions_at(queue);
      run_until(queue, queue.queued);
      settle(positions);
      return copy_now(dst, src, count);
    }
    // A host that reads too early must not find an earlier call's answer there.
    if (!queue.capture && !is_device_address(to) && !conflicting_task({to, count, true})) {
      std::memset(dst, kPoison, count);
    }
    enqueue(queue, {"aclrtMemcpyAsync", {{to, count, true}, {from, count, false}}, [=] {
                      std::memmove(queued_bytes(to, count), queued_bytes(from, count), count);
                    }});
  });
}

aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  return call(__func__, [&] {
    check_memset(devPtr, maxCount, count);
    check_synchronous_access("aclrtMemset");
    require_no_conflict({address_of(devPtr), count, true});
    std::memset(any_bytes(devPtr, count), value, count);
  });
}

aclError aclrtMemsetAsync(void* devPtr, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream) {
  return call(__func__, [&] {
    check_memset(devPtr, maxCount, count);
    const uintptr_t to = address_of(devPtr);
    enqueue(*find_stream(stream), {"aclrtMemsetAsync", {{to, count, true}}, [=] {
                                     std::memset(queued_bytes(to, count), value, count);
                                   }});
  });
}
