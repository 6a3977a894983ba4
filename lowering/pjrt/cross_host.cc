// PJRT's extension for a device_put to the devices of another process.
//
// Every process goes through the shards in the same order, so each call may wait for its partner.
#include "executor/shipment.h"
#include "pjrt/array.h"
#include "pjrt/client.h"
#include "pjrt/python.h"
#include "pjrt/table.h"

namespace jax_aclnn::pjrt {
namespace {

// The extension's header needs much of XLA, so tools/check_pjrt_header.py cannot check these.
struct SendBuffers {
  Head head;
  Client* client;
  size_t num_buffers;
  Array** buffers;
  const int32_t* dst_global_device_ids;
  const int64_t* transfer_keys;
  Event** send_events;
};
struct ReceiveBuffers {
  Head head;
  Client* client;
  size_t num_shapes;
  const size_t* ranks;
  const int64_t** dims;
  const ElementType* element_types;
  Buffer_MemoryLayout** layouts;
  Device* device;
  const int32_t* src_global_device_ids;
  const int64_t* transfer_keys;
  Array** buffers;
};
struct Extension {
  Extension_Base base;
  void* older_functions[2];  // jaxlib calls them only if ours answer "unimplemented".
  Status* (*receive)(void* arguments);
  Status* (*send)(void* arguments);
};

// jaxlib makes a call for each pair of devices.
Device& Partner(const Client& client, const int32_t* ids, size_t count) {
  if (count > 0 && std::all_of(ids, ids + count, [&](int32_t id) { return id == ids[0]; })) {
    return client.Lookup(ids[0]);
  }
  throw Status(kInvalidArgument, "A copy between processes must be between two devices.");
}

std::vector<Allocation> Ship(const Client& client, Device& from, Device& to,
                             const std::vector<ArrayType>& types, executor::Shipment shipment) {
  // In this order both directions share a communicator.
  shipment.sender = from.ids.global > to.ids.global;
  executor::Placement pair =
      client.Place(shipment.sender == 0 ? std::vector{&from, &to} : std::vector{&to, &from});
  pair.fingerprint = from.name;
  for (const ArrayType& type : types) {
    shipment.sizes.push_back(type.bytes());
    pair.fingerprint += type.Describe();
  }
  return executor::Ship(pair, std::move(shipment), python::WasInterrupted);
}

Allocation ReadyOnDevice(const Array& array) {
  array.ready.Await();
  if (!array.type.is_on_host) return array.memory();
  return ReadyOnDevice(*std::unique_ptr<Array>(array.CopyTo(array.device().memory)));
}

void Send(SendBuffers& call) {
  Device& to = Partner(*call.client, call.dst_global_device_ids, call.num_buffers);
  Device& from = call.buffers[0]->device();
  std::vector<ArrayType> types;
  executor::Shipment shipment{};
  for (size_t i = 0; i < call.num_buffers; ++i) {
    types.push_back(call.buffers[i]->type);
    const std::unique_ptr<Status> failure(
        Attempt([&] { shipment.memory.push_back(ReadyOnDevice(*call.buffers[i])); }));
    if (failure) shipment.obstacle.emplace(executor::Code(failure->code), failure->message);
  }
  Ship(*call.client, from, to, types, std::move(shipment));
  for (size_t i = 0; i < call.num_buffers; ++i) call.send_events[i] = new Event{&from};
}

void Receive(ReceiveBuffers& call) {
  Device& from = Partner(*call.client, call.src_global_device_ids, call.num_shapes);
  std::vector<ArrayType> types;
  for (size_t i = 0; i < call.num_shapes; ++i) {
    types.push_back({call.element_types[i], {call.dims[i], call.dims[i] + call.ranks[i]}});
  }
  const std::vector<Allocation> memory = Ship(*call.client, from, *call.device, types, {});
  for (size_t i = 0; i < call.num_shapes; ++i) {
    call.buffers[i] = new Array(types[i], memory[i], {call.device});
  }
}

}  // namespace

Extension_Base* CrossHostExtension(Extension_Base* next) {
  if (!python::ShipsArrays()) return next;  // An older jaxlib goes by its mere presence.
  static Extension extension{
      {sizeof extension, kCrossHostTransfers, next}, {}, Guarded(Receive), Guarded(Send)};
  return &extension.base;
}

}  // namespace jax_aclnn::pjrt
