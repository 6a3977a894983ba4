#include "pjrt/client.h"

#include <cstdio>
#include <shared_mutex>

#include "base/text.h"
#include "pjrt/exports.h"
#include "pjrt/python.h"
#include "pjrt/store.h"
#include "pjrt/table.h"
#include "runtime/fork.h"

namespace jax_aclnn::pjrt {
namespace {

// A device is made once, however many clients JAX makes.
struct AllDevices {
  std::mutex mutex;
  std::map<std::tuple<Runtime*, int, int, std::string>, Device> made;
  std::vector<Device*> latest;
  std::vector<executor::Job*> jobs;
};

AllDevices& all_devices() {
  static AllDevices& devices = *new AllDevices;
  return devices;
}

const NamedValue* FindOption(const Client_Create& call, std::string_view name, ValueType type) {
  for (size_t i = 0; i < call.num_options; ++i) {
    const NamedValue& option = call.create_options[i];
    if (option.type == type && std::string_view(option.name, option.name_size) == name)
      return &option;
  }
  return nullptr;
}

std::string_view StringOption(const Client_Create& call, std::string_view name) {
  const NamedValue* option = FindOption(call, name, kString);
  if (option) return {static_cast<const char*>(option->string_value), option->value_size};
  throw Status(kInvalidArgument, "The npu platform needs the option " + std::string(name) + '.');
}

std::vector<int64_t> ListOption(const Client_Create& call, std::string_view name) {
  const NamedValue* option = FindOption(call, name, kInt64List);
  if (!option) return {};
  const auto* first = static_cast<const int64_t*>(option->string_value);
  return {first, first + option->value_size};
}

// See jax_aclnn/_npu/plugin/job.py for these options.
executor::Job* StartJob(const Client_Create& call) {
  const std::vector<int64_t> numbers = ListOption(call, "job");
  if (numbers.empty()) return nullptr;
  std::vector<std::string> hosts;
  ForEachPiece(StringOption(call, "hosts"), ' ', [&](auto host) { hosts.emplace_back(host); });
  return new executor::Job(numbers.at(0), hosts, std::chrono::seconds(numbers.at(1)),
                           StoreOf(call));
}

std::vector<Device::Ids> NumberDevices(const Client_Create& call, int process, int visible_count) {
  std::vector<Device::Ids> all;
  const std::vector<int64_t> listed = ListOption(call, "devices");
  for (int id = 0; listed.empty() && id < visible_count; ++id) all.push_back({id, id, id});
  for (int id = 0, local = 0; 3 * id < static_cast<int>(listed.size()); ++id) {
    const int owner = listed[3 * id], hardware = listed.at(3 * id + 1);
    const bool is_own = owner == process;
    all.push_back(
        {id, is_own ? local++ : -1, is_own ? hardware : -1, owner, listed.at(3 * id + 2)});
  }
  return all;
}

}  // namespace

Client::Client(const Client_Create& call) : library(StringOption(call, "library")) {
  Runtime& runtime = Runtime::Get(library);
  std::shared_lock in_use(runtime.in_use);
  runtime.Initialize();
  const Machine& machine = runtime.machine();
  runtime.KeepIdleMemory();
  version = "build " + std::string(StringOption(call, "build")) + " of ";
  version += runtime.loader.is_emulator() ? "jax_aclnn on its emulator" : "jax_aclnn on CANN";
  std::lock_guard lock(all_devices().mutex);
  if ((job = StartJob(call))) all_devices().jobs.push_back(job);
  for (const Device::Ids ids : NumberDevices(call, job ? job->process : 0, machine.device_count)) {
    const auto key = std::tuple(&runtime, ids.global, ids.hardware, machine.soc);
    Device& device = all_devices().made.try_emplace(key, runtime, ids, machine.soc).first->second;
    devices.push_back(&device);
    if (!device.is_own()) continue;
    own_devices.push_back(&device);
    memories.insert(memories.end(), std::begin(device.memories), std::end(device.memories));
  }
  all_devices().latest = own_devices;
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

executor::Placement Client::Place(const std::vector<Device*>& members) const {
  executor::Placement placement;
  placement.job = job;
  for (Device* device : members) {
    placement.devices.push_back(device->is_own() ? &device->npu() : nullptr);
    placement.ids.push_back(device->ids.global);
    placement.processes.push_back(device->ids.process);
  }
  return placement;
}

void AddClientFunctions(Table& table) {
  table.Set(+[](Plugin_Initialize&) {});
  table.Set(+[](Plugin_Attributes& call) {
    static const std::array attributes = {
        // Without this JAX writes an old version of StableHLO, which lacks operations that it uses.
        Named("stablehlo_current_version", kInt64List, python::StablehloVersion().data(), 3),
        Named("supports_cross_host_transfers", kBool, python::ShipsArrays())};
    Lend(attributes, call.attributes, call.num_attributes);
  });

  table.Set(+[](Client_Create& call) { call.client = new Client(call); });
  table.Set(+[](Client_Destroy& call) { delete call.client; });
  table.Set(+[](Client_PlatformName& call) {
    Lend(std::string_view("npu"), call.platform_name, call.platform_name_size);
  });
  table.Set(+[](Client_PlatformVersion& call) {
    Lend(call.client->version, call.platform_version, call.platform_version_size);
  });
  table.Set(+[](Client_ProcessIndex& call) {
    call.process_index = call.client->job ? call.client->job->process : 0;
  });
  // JAX tells of a dead process only after its own timeout, by when the job has found out.
  table.Set(+[](Client_UpdateGlobalProcessInfo&) {});
  table.Set(
      +[](Client_Devices& call) { Lend(call.client->devices, call.devices, call.num_devices); });
  table.Set(+[](Client_AddressableDevices& call) {
    Lend(call.client->own_devices, call.addressable_devices, call.num_addressable_devices);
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
  for (auto* job : jax_aclnn::pjrt::all_devices().jobs) job->Leave();
}
