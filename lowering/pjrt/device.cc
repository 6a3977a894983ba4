#include "pjrt/device.h"

#include <shared_mutex>

#include "pjrt/table.h"
#include "runtime/fork.h"

namespace jax_aclnn::pjrt {
namespace {

void ReportMemory(Device_MemoryStats& stats) {
  ClearFrom(stats, stats.bytes_in_use);
  const MemoryStats found = stats.device->npu().memory_stats();
  stats.bytes_in_use = found.bytes_in_use;
  stats.peak_bytes_in_use = found.peak_bytes_in_use;
  stats.num_allocs = found.allocations;
  stats.largest_alloc_size = found.largest_allocation;
  stats.pool_bytes = found.pool_bytes;
  stats.bytes_limit = found.total_bytes;
  stats.peak_bytes_in_use_is_set = stats.num_allocs_is_set = stats.largest_alloc_size_is_set =
      stats.bytes_limit_is_set = stats.pool_bytes_is_set = true;
}

}  // namespace

Device::Device(Runtime& runtime, Ids ids, std::string soc)
    : runtime(runtime),
      ids(ids),
      soc(std::move(soc)),
      name("npu:" + std::to_string(ids.global)),
      description("NpuDevice(id=" + std::to_string(ids.global) +
                  (runtime.loader.is_emulator() ? ", emulated)" : ")")) {
  if (ids.slice >= 0) attributes.push_back(Named("slice_index", kInt64, ids.slice));
}

jax_aclnn::Device& Device::npu() {
  RefuseInForkedChild();
  if (!npu_) {
    if (!is_own()) {
      throw Status(kInvalidArgument,
                   name + " belongs to process " + std::to_string(ids.process) + '.');
    }
    std::shared_lock lock(runtime.in_use);
    npu_ = &runtime.OpenDevice(ids.hardware);
  }
  return *npu_;
}

void AddDeviceFunctions(Table& table) {
  table.Set(+[](DeviceDescription_Id& call) { call.id = call.device_description->ids.global; });
  table.Set(+[](DeviceDescription_ProcessIndex& call) {
    call.process_index = call.device_description->ids.process;
  });
  table.Set(+[](DeviceDescription_Attributes& call) {
    Lend(call.device_description->attributes, call.attributes, call.num_attributes);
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
  table.Set(+[](Device_IsAddressable& call) { call.is_addressable = call.device->is_own(); });
  table.Set(
      +[](Device_LocalHardwareId& call) { call.local_hardware_id = call.device->ids.hardware; });
  table.Set(+[](Device_AddressableMemories& call) {
    call.memories = call.device->memories;
    call.num_memories = std::size(call.device->memories);
  });
  table.Set(+[](Device_DefaultMemory& call) { call.memory = &call.device->memory; });
  table.Set(ReportMemory);
  table.Set(+[](Device_GetAttributes& call) {
    Lend(call.device->attributes, call.attributes, call.num_attributes);
    call.device_attributes = nullptr;
    call.attributes_deleter = [](void*) {};
  });

  table.Set(+[](Memory_Id& call) {
    call.id = 2 * call.memory->device->ids.global + call.memory->is_on_host;
  });
  table.Set(+[](Memory_Kind& call) {
    Lend(MemorySpace::KindOf(call.memory->is_on_host), call.kind, call.kind_size);
  });
  table.Set(+[](Memory_Kind_Id& call) { call.kind_id = call.memory->is_on_host; });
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
