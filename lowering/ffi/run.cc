#include "ffi/run.h"

namespace jax_aclnn {

Outcome RunFromHost(Runtime& runtime, const Call& call, int32_t xla_ordinal) {
  Outcome outcome;
  outcome.device = call.attributes.device >= 0
                       ? call.attributes.device
                       : static_cast<uint32_t>(xla_ordinal) % runtime.machine().device_count;
  Stream& stream = runtime.OpenDevice(outcome.device).stream;
  const auto copy_launch_and_copy_back = [&] {
    // After a failure too, so that no fault of this call is left for the next one to report.
    Cleanup wait([&] { stream.Synchronize(); });
    std::vector<Memory> memory;
    std::vector<Buffer> buffers;
    memory.reserve(call.arrays.size());
    buffers.reserve(call.arrays.size());
    for (const Array& array : call.arrays) {
      memory.push_back(stream.Allocate(array.viewed_bytes));
      buffers.push_back({memory.back().get(), array.viewed_bytes});
    }
    for (size_t i = 0; i < call.operand_count; ++i) {
      stream.CopyToDevice(buffers[i], call.arrays[i].data);
      // XLA gives a result the memory of an operand when the kernel updates that in place.
      for (size_t result = call.operand_count; result < buffers.size(); ++result) {
        if (call.arrays[result].data != call.arrays[i].data) continue;
        stream.CopyToDevice(buffers[result], call.arrays[i].data);
      }
    }
    outcome.workspace_bytes = stream.Enqueue(call.launch, buffers);
    for (size_t i = call.operand_count; i < buffers.size(); ++i) {
      stream.CopyToHost(call.arrays[i].data, buffers[i]);
    }
  };
  stream.Use(std::ref(copy_launch_and_copy_back));
  return outcome;
}

Outcome RunOnStream(Runtime& runtime, const Call& call, int32_t device, acl::Stream handle) {
  std::vector<Buffer> buffers;
  for (const Array& array : call.arrays) {
    buffers.push_back({array.viewed_bytes ? array.data : nullptr, array.viewed_bytes});
  }
  Outcome outcome;
  outcome.device = device;
  Stream& stream = runtime.BorrowStream(device, handle);
  stream.Use([&] { outcome.workspace_bytes = stream.Enqueue(call.launch, buffers); });
  return outcome;
}

}  // namespace jax_aclnn
