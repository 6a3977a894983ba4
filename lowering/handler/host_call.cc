#include "handler/host_call.h"

#include "handler/context.h"
#include "handler/launch.h"

namespace jax_aclnn {
namespace {

int32_t ChooseDevice(int64_t requested, int32_t xla_ordinal, uint32_t device_count) {
  if (requested < 0) return static_cast<uint32_t>(xla_ordinal) % device_count;
  if (requested < device_count) return requested;
  throw Error(Error::kRefused,
              "device " + std::to_string(requested) + " was asked for, but CANN sees " +
                  std::to_string(device_count) + (device_count == 1 ? " NPU" : " NPUs"),
              "Choose a device below " + std::to_string(device_count) +
                  ". Those that ASCEND_RT_VISIBLE_DEVICES lets through are numbered from 0.");
}

uint64_t RunOnLane(Runtime& runtime, const Kernel& kernel, Call& call, Lane& lane) {
  const acl::Api& api = runtime.api();
  bool may_be_running = !lane.blocks.empty();
  const auto wait = [&] {
    JAX_ACLNN_CALL(api, aclrtSynchronizeStream, lane.stream);
    may_be_running = false;
  };
  Cleanup drop_memory([&] {
    if (may_be_running) wait();
    lane.blocks.clear();
  });
  const auto allocate = [&](uint64_t bytes) {
    return lane.blocks.emplace_back(runtime.pool.Take(lane.context, bytes)).get();
  };

  for (Buffer& operand : call.operands) {
    const size_t bytes = operand.viewed_bytes;
    if (bytes == 0) continue;
    operand.device_data = allocate(bytes);
    JAX_ACLNN_CALL(api, aclrtMemcpy, operand.device_data, bytes, operand.data, bytes,
                   acl::kHostToDevice);
  }
  for (Buffer& result : call.results) result.device_data = allocate(result.viewed_bytes);

  may_be_running = true;  // Even a launch that fails may have queued part of its work.
  const uint64_t workspace_bytes = Launch(api, kernel, call, lane.stream, allocate);
  wait();

  for (const Buffer& result : call.results) {
    const size_t bytes = result.viewed_bytes;
    if (bytes == 0) continue;
    JAX_ACLNN_CALL(api, aclrtMemcpy, result.data, bytes, result.device_data, bytes,
                   acl::kDeviceToHost);
  }
  return workspace_bytes;
}

}  // namespace

Lane HostLanes::Borrow(acl::Context context) {
  {
    std::lock_guard lock(mutex_);
    for (size_t i = idle_.size(); i-- > 0;) {
      if (idle_[i].context != context) continue;
      Lane lane = std::move(idle_[i]);
      idle_.erase(idle_.begin() + i);
      return lane;
    }
  }
  Lane lane{context, nullptr, {}};
  JAX_ACLNN_CALL(api_, aclrtCreateStream, &lane.stream);
  return lane;
}

void HostLanes::GiveBack(Lane lane) {
  std::lock_guard lock(mutex_);
  idle_.push_back(std::move(lane));
}

void HostLanes::Release(FirstFailure& failure) {
  std::lock_guard lock(mutex_);
  for (Lane& lane : std::exchange(idle_, {})) {
    failure.Try([&] {
      InContext(api_, lane.context, [&] {
        if (!lane.blocks.empty()) JAX_ACLNN_CALL(api_, aclrtSynchronizeStream, lane.stream);
        lane.blocks.clear();
        JAX_ACLNN_CALL(api_, aclrtDestroyStream, lane.stream);
      });
    });
    // Better lost than reused under work that may still be running.
    for (Pool::Block& block : lane.blocks) static_cast<void>(block.release());
  }
}

Outcome RunFromHost(Runtime& runtime, Call& call, int32_t xla_ordinal) {
  runtime.Initialize();
  const Kernel kernel = Prepare(runtime, call);
  const Machine& machine = runtime.machine();
  Outcome outcome;
  outcome.device = ChooseDevice(call.attributes.device, xla_ordinal, machine.device_count);
  const acl::Context context = runtime.DefaultContext(outcome.device);
  InContext(runtime.api(), context, [&] {
    Lane lane = runtime.lanes.Borrow(context);
    Cleanup give_back([&] {
      runtime.lanes.GiveBack(std::move(lane));
      runtime.pool.Trim(machine.pool_limit);
    });
    outcome.workspace_bytes = RunOnLane(runtime, kernel, call, lane);
  });
  return outcome;
}

}  // namespace jax_aclnn
