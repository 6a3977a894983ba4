#include "executor/shipment.h"

#include "executor/handshake.h"
#include "executor/team_run.h"
#include "runtime/runtime.h"

namespace jax_aclnn::executor {
namespace {

void TakePart(Shipment& shipment, const Rank& rank) {
  Device& device = rank.device;
  const bool sends = rank.position == shipment.sender;
  PrepareCollectives(rank, /*is_deterministic=*/false);
  if (shipment.obstacle) throw *shipment.obstacle;
  if (!sends) {
    for (const size_t bytes : shipment.sizes) shipment.memory.push_back(device.Allocate(bytes));
  }
  ShakeHands(rank);
  // One at a time, since HCCL reorders a batch.
  for (const Allocation& array : shipment.memory) {
    if (array->bytes == 0) continue;
    hccl::Transfer transfer{sends ? hccl::kSend : hccl::kReceive, array->data, array->bytes,
                            hccl::kInt8, static_cast<uint32_t>(1 - rank.position)};
    device.stream.EnqueueTask([&](acl::Stream handle) {
      JAX_ACLNN_CALL_HCCL(device.runtime.communicators.hccl, HcclBatchSendRecv, &transfer, 1,
                          rank.communicators.back()[rank.position], handle);
    });
  }
  device.stream.Synchronize();
}

}  // namespace

std::vector<Allocation> Ship(const Placement& pair, Shipment shipment,
                             const std::function<bool()>& was_interrupted) {
  const std::string name = "device_put from npu:" + std::to_string(pair.ids[shipment.sender]) +
                           " to npu:" + std::to_string(pair.ids[1 - shipment.sender]);
  const auto shared = std::make_shared<Shipment>(std::move(shipment));
  RunOnEach(pair, pair.Jointly(name, {}), {}, was_interrupted, [shared](const Rank& rank) {
    TurnRange turns;
    rank.device.FinishWatching();
    rank.device.Use(turns, [&] { TakePart(*shared, rank); });
  });
  return std::move(shared->memory);
}

}  // namespace jax_aclnn::executor
