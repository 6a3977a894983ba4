#include "pjrt/device.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <shared_mutex>

#include "pjrt/table.h"

namespace jax_aclnn::pjrt {

Device::Device(Runtime& runtime, int id, std::string soc)
    : runtime(runtime),
      id(id),
      soc(std::move(soc)),
      name("npu:" + std::to_string(id)),
      description("NpuDevice(id=" + std::to_string(id) +
                  (runtime.loader.is_emulator() ? ", emulated)" : ")")) {}

Stream& Device::stream() {
  if (!stream_) stream_ = &runtime.DeviceStream(id);
  return *stream_;
}

void Device::Use(TurnRange& turns, const std::function<void(Stream&)>& body) {
  std::shared_lock lock(runtime.in_use);
  runtime.machine();  // Reads the pool's limit again after a release.
  Stream& own = stream();
  own.Use([&] {
    if (turns.last == 0) turns.first = own.turn();
    turns.last = own.turn();
    body(own);
  });
}

Device::InUse::InUse(Device& device, size_t bytes) : device_(device), bytes_(bytes) {
  std::lock_guard lock(device.statistics_mutex_);
  device.bytes_in_use_ += bytes;
  device.peak_bytes_ = std::max(device.peak_bytes_, device.bytes_in_use_);
  device.largest_allocation_ = std::max<int64_t>(device.largest_allocation_, bytes);
  device.allocations_ += bytes > 0;
}

Device::InUse::~InUse() {
  std::lock_guard lock(device_.statistics_mutex_);
  device_.bytes_in_use_ -= bytes_;
}

Allocation Device::Allocate(size_t bytes) {
  struct Counted : Buffer {
    Counted(Device& device, Memory taken, size_t size)
        : Buffer{taken.get(), size}, in_use(device, size), memory(std::move(taken)) {}
    InUse in_use;
    Memory memory;
  };
  return std::make_shared<Counted>(*this, stream().Allocate(bytes), bytes);
}

bool Device::HaveFinished(TurnRange turns) {
  return turns.last == 0 || stream().turns().HaveFinished(turns);
}

void Device::Await(TurnRange turns) {
  if (HaveFinished(turns)) return CheckNoFault(turns);
  std::shared_lock lock(runtime.in_use);
  stream().Await(turns);
}

void Device::CheckNoFault(TurnRange turns) {
  if (turns.last == 0) return;
  if (const auto fault = stream().turns().FaultIn(turns)) throw *fault;
}

void Device::CopyFinishedToHost(void* to, const Buffer& from) {
  stream().CopyFinishedToHost(to, from);
}

void Device::Abort(const Error& reason) {
  stream().Abort(runtime.communicators.hccl.api().aclrtStreamAbort, reason);
}

void Device::ReportMemory(Device_MemoryStats& stats) {
  // jaxlib leaves the outputs uninitialised, and a newer one has more of them than we declare.
  constexpr size_t kFirstOutput = offsetof(Device_MemoryStats, bytes_in_use);
  std::memset(reinterpret_cast<char*>(&stats) + kFirstOutput, 0,
              stats.head.struct_size - kFirstOutput);
  std::shared_lock in_use(runtime.in_use);
  stats.bytes_limit = stream().DeviceMemoryBytes();
  const int64_t idle_bytes = stream().idle_bytes();
  std::lock_guard lock(statistics_mutex_);
  stats.bytes_in_use = bytes_in_use_;
  stats.peak_bytes_in_use = peak_bytes_;
  stats.num_allocs = allocations_;
  stats.largest_alloc_size = largest_allocation_;
  stats.pool_bytes = bytes_in_use_ + idle_bytes;
  stats.peak_bytes_in_use_is_set = stats.num_allocs_is_set = stats.largest_alloc_size_is_set =
      stats.bytes_limit_is_set = stats.pool_bytes_is_set = true;
}

void AddDeviceFunctions(Table& table) {
  table.Set(+[](DeviceDescription_Id& call) { call.id = call.device_description->id; });
  table.Set(+[](DeviceDescription_ProcessIndex& call) { call.process_index = 0; });
  table.Set(+[](DeviceDescription_Attributes& call) {
    call.attributes = nullptr;
    call.num_attributes = 0;
  });
  table.Set(+[](DeviceDescription_Kind& call) {
    Lend(call.device_description->soc, call.device_kind, call.device_kind_size);
  });
  table.Set(+[](DeviceDescription_DebugString& call) {
    Lend(call.device_description->name, call.debug_string, call.debug_string_size);
  });
  table.Set(+[](DeviceDescription_ToString& call) {
    Lend(call.device_description->description, call.to_string, call.to_string_size);
  });

  table.Set(+[](Device_GetDescription& call) { call.device_description = call.device; });
  table.Set(+[](Device_IsAddressable& call) { call.is_addressable = true; });
  table.Set(+[](Device_LocalHardwareId& call) { call.local_hardware_id = call.device->id; });
  table.Set(+[](Device_AddressableMemories& call) {
    call.memories = &call.device->memories;
    call.num_memories = 1;
  });
  table.Set(+[](Device_DefaultMemory& call) { call.memory = &call.device->memory; });
  table.Set(+[](Device_MemoryStats& call) { call.device->ReportMemory(call); });
  table.Set(+[](Device_GetAttributes& call) {
    call.attributes = nullptr;
    call.num_attributes = 0;
    call.device_attributes = nullptr;
    call.attributes_deleter = [](void*) {};
  });

  table.Set(+[](Memory_Id& call) { call.id = call.memory->device->id; });
  table.Set(+[](Memory_Kind& call) { Lend(MemorySpace::kKind, call.kind, call.kind_size); });
  table.Set(+[](Memory_Kind_Id& call) { call.kind_id = 0; });
  table.Set(+[](Memory_DebugString& call) {
    Lend(call.memory->device->name, call.debug_string, call.debug_string_size);
  });
  table.Set(+[](Memory_ToString& call) {
    Lend(call.memory->device->name, call.to_string, call.to_string_size);
  });
  table.Set(+[](Memory_AddressableByDevices& call) {
    call.devices = &call.memory->device;
    call.num_devices = 1;
  });
}

}  // namespace jax_aclnn::pjrt
