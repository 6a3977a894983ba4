#include "pjrt/client.h"

#include <cstdio>
#include <shared_mutex>

#include "pjrt/exports.h"
#include "pjrt/python.h"
#include "pjrt/table.h"
#include "runtime/fork.h"

namespace jax_aclnn::pjrt {
namespace {

// A device is made once, however many clients JAX makes.
struct AllDevices {
  std::mutex mutex;
  std::map<std::tuple<Runtime*, int, std::string>, Device> made;
  std::vector<Device*> latest;
};

AllDevices& all_devices() {
  static AllDevices& devices = *new AllDevices;
  return devices;
}

std::string_view StringOption(const Client_Create& call, std::string_view name) {
  for (size_t i = 0; i < call.num_options; ++i) {
    const NamedValue& option = call.create_options[i];
    if (option.type == kString && std::string_view(option.name, option.name_size) == name) {
      return {static_cast<const char*>(option.string_value), option.value_size};
    }
  }
  throw Status(kInvalidArgument, "The npu platform needs the option " + std::string(name) + '.');
}

}  // namespace

Client::Client(std::string_view library, std::string_view build) : library(library) {
  Runtime& runtime = Runtime::Get(library);
  std::shared_lock in_use(runtime.in_use);
  runtime.Initialize();
  const Machine& machine = runtime.machine();
  runtime.KeepIdleMemory();
  version = "build " + std::string(build) + " of ";
  version += runtime.loader.is_emulator() ? "jax_aclnn on its emulator" : "jax_aclnn on CANN";
  std::lock_guard lock(all_devices().mutex);
  for (int id = 0; id < static_cast<int>(machine.device_count); ++id) {
    auto& made = all_devices().made;
    Device& device =
        made.try_emplace({&runtime, id, machine.soc}, runtime, Device::Ids{id, id, id}, machine.soc)
            .first->second;
    devices.push_back(&device);
    memories.push_back(&device.memory);
  }
  all_devices().latest = devices;
}

std::vector<Device*> LatestDevices() {
  std::lock_guard lock(all_devices().mutex);
  return all_devices().latest;
}

Device& Client::Lookup(int64_t id, int Device::Ids::* kind) const {
  for (Device* device : devices) {
    if (device->ids.*kind == id) return *device;
  }
  throw Status(kInvalidArgument, "There is no NPU " + std::to_string(id) + '.');
}

void AddClientFunctions(Table& table) {
  table.Set(+[](Plugin_Initialize&) {});
  table.Set(+[](Plugin_Attributes& call) {
    // Without this JAX writes an old version of StableHLO, which lacks operations that it uses.
    static constexpr std::string_view kName = "stablehlo_current_version";
    static const NamedValue version = {{sizeof version, nullptr},
                                       kName.data(),
                                       kName.size(),
                                       kInt64List,
                                       python::StablehloVersion().data(),
                                       3};
    call.attributes = &version;
    call.num_attributes = 1;
  });

  table.Set(+[](Client_Create& call) {
    call.client = new Client(StringOption(call, "library"), StringOption(call, "build"));
  });
  table.Set(+[](Client_Destroy& call) { delete call.client; });
  table.Set(+[](Client_PlatformName& call) {
    Lend(std::string_view("npu"), call.platform_name, call.platform_name_size);
  });
  table.Set(+[](Client_PlatformVersion& call) {
    Lend(call.client->version, call.platform_version, call.platform_version_size);
  });
  table.Set(+[](Client_ProcessIndex& call) { call.process_index = 0; });
  table.Set(
      +[](Client_Devices& call) { Lend(call.client->devices, call.devices, call.num_devices); });
  table.Set(+[](Client_AddressableDevices& call) {
    Lend(call.client->devices, call.addressable_devices, call.num_addressable_devices);
  });
  table.Set(+[](Client_AddressableMemories& call) {
    Lend(call.client->memories, call.addressable_memories, call.num_addressable_memories);
  });
  table.Set(+[](Client_LookupDevice& call) { call.device = &call.client->Lookup(call.id); });
  table.Set(+[](Client_LookupAddressableDevice& call) {
    // Whatever the field's name, jaxlib passes the local number.
    call.addressable_device = &call.client->Lookup(call.local_hardware_id, &Device::Ids::local);
  });
}

}  // namespace jax_aclnn::pjrt

void jax_aclnn_npu_drain(void) {
  auto& devices = jax_aclnn::pjrt::all_devices();
  std::lock_guard lock(devices.mutex);
  for (auto& [key, device] : devices.made) device.waiter.Drain();
}

void jax_aclnn_npu_shut_down(void) {
  if (jax_aclnn::IsForkedChild()) return;
  jax_aclnn_npu_drain();
  for (const char* library : {"cann", "emulator"}) {
    try {
      if (auto* runtime = jax_aclnn::Runtime::IfLoaded(library)) runtime->ShutDown();
    } catch (...) {
      const std::string message = jax_aclnn::pjrt::CurrentStatus().message;
      std::fprintf(stderr, "jax_aclnn: while shutting down: %s\n", message.c_str());
    }
  }
}
