#include "handler/stream_call.h"

#include <algorithm>

#include "handler/context.h"
#include "handler/launch.h"

namespace jax_aclnn {
namespace {

void RefuseScalarsInBuffers(const Call& call) {
  const auto in_buffer = [](const Scalar& scalar) { return scalar.buffer != nullptr; };
  for (const Parameter& parameter : call.parameters) {
    const auto* one = std::get_if<Scalar>(&parameter.value);
    const auto* list = std::get_if<std::vector<Scalar>>(&parameter.value);
    if ((one && in_buffer(*one)) || (list && std::any_of(list->begin(), list->end(), in_buffer))) {
      throw Error(Error::kRefused,
                  "the scalar " + std::string(parameter.name) +
                      " is in device memory, and CANN needs it on the host. On the npu platform "
                      "the handler never copies to the host or waits",
                  "Pass it as a Python number (static_argnames under jit), or run this operator "
                  "under jax_aclnn.backend(\"xla\").");
    }
  }
}

void UseInPlace(std::vector<Buffer>& buffers) {
  for (Buffer& buffer : buffers) {
    if (buffer.viewed_bytes == 0) continue;
    // CANN does not check this, and a kernel would compute on the wrong bytes.
    if (reinterpret_cast<uintptr_t>(buffer.data) % acl::kTensorAlignment != 0) {
      throw Error(Error::kRefused, "the plugin gave a buffer that is not aligned to 32 bytes",
                  "Run this operator under jax_aclnn.backend(\"xla\").");
    }
    buffer.device_data = buffer.data;
  }
}

// The plugin may have made its stream in a context of its own, so one that it left current wins.
acl::Context StreamContext(Runtime& runtime, int32_t device) {
  if (const acl::Context current = CurrentContext(runtime.api())) {
    int32_t current_device = -1;
    JAX_ACLNN_CALL(runtime.api(), aclrtGetDevice, &current_device);
    if (current_device == device) return current;
  }
  return runtime.DefaultContext(device);
}

}  // namespace

void* Workspace::Reserve(uint64_t bytes) {
  if (Pool::Capacity(block_) >= bytes) return block_.get();
  if (block_) {
    acl::Event event = nullptr;
    JAX_ACLNN_CALL(api_, aclrtCreateEvent, &event);
    Cleanup unused_event([&] {
      if (event) api_.aclrtDestroyEvent(event);
    });
    JAX_ACLNN_CALL(api_, aclrtRecordEvent, event, stream_);
    outgrown_.push_back({std::move(block_), std::exchange(event, nullptr)});
  }
  block_ = pool_.Take(context_, bytes);
  return block_.get();
}

void Workspace::Reclaim() {
  while (!outgrown_.empty()) {
    const acl::Event event = outgrown_.front().last_use;
    int status = 0;
    JAX_ACLNN_CALL(api_, aclrtQueryEventStatus, event, &status);
    if (status != acl::kEventComplete) return;
    outgrown_.pop_front();
    JAX_ACLNN_CALL(api_, aclrtDestroyEvent, event);
  }
}

void Workspace::Release(FirstFailure& failure) {
  const auto attempt = [&](auto step) { failure.Try([&] { InContext(api_, context_, step); }); };
  // The wait is on the device, because the plugin may have destroyed the stream by now.
  const auto wait_and_free = [&](void* data) {
    attempt([&] {
      if (!api_.aclrtFreeWithDevSync) {
        throw Error(Error::kRefused, "freeing a stream's workspace needs CANN 8.5 or later");
      }
      JAX_ACLNN_CALL(api_, aclrtFreeWithDevSync, data);
    });
  };
  if (block_) wait_and_free(block_.release());
  for (Outgrown& outgrown : std::exchange(outgrown_, {})) {
    wait_and_free(outgrown.block.release());
    attempt([&] { JAX_ACLNN_CALL(api_, aclrtDestroyEvent, outgrown.last_use); });
  }
}

Workspace& StreamWorkspaces::Of(acl::Context context, acl::Stream stream) {
  std::lock_guard lock(mutex_);
  return workspaces_.try_emplace({context, stream}, api_, pool_, context, stream).first->second;
}

void StreamWorkspaces::Release(FirstFailure& failure) {
  std::lock_guard lock(mutex_);
  for (auto& entry : workspaces_) entry.second.Release(failure);
  workspaces_.clear();
}

Outcome RunOnStream(Runtime& runtime, Call& call, int32_t device, acl::Stream stream) {
  RefuseScalarsInBuffers(call);
  UseInPlace(call.operands);
  UseInPlace(call.results);
  const Kernel kernel = Prepare(runtime, call);
  const acl::Context context = StreamContext(runtime, device);
  Outcome outcome{device, 0};
  InContext(runtime.api(), context, [&] {
    Workspace& workspace = runtime.workspaces.Of(context, stream);
    std::lock_guard lock(workspace.mutex);
    workspace.Reclaim();
    Cleanup trim([&] { runtime.pool.Trim(runtime.machine().pool_limit); });
    outcome.workspace_bytes = Launch(runtime.api(), kernel, call, stream,
                                     [&](uint64_t bytes) { return workspace.Reserve(bytes); });
  });
  return outcome;
}

}  // namespace jax_aclnn
