// The peer of `python -m benchmarks.handler`: aclnnMseLoss as a handler written for nothing else.
// It makes the fewest CANN calls that can work, keeps its memory, and reads no attribute.
#include "emulator/acl.h"
#include "xla/ffi/api/ffi.h"

extern "C" {
aclnnStatus aclnnMseLossGetWorkspaceSize(const aclTensor*, const aclTensor*, int64_t, aclTensor*,
                                         uint64_t*, aclOpExecutor**);
aclnnStatus aclnnMseLoss(void*, uint64_t, aclOpExecutor*, aclrtStream);
}

namespace {

namespace ffi = xla::ffi;
using Vector = ffi::BufferR1<ffi::F32>;

constexpr size_t kCapacity = 4096;

struct Device {
  Device() {
    aclInit(nullptr);
    aclrtSetDevice(0);
    aclrtCreateStream(&stream);
    for (void*& block : blocks) aclrtMalloc(&block, kCapacity, ACL_MEM_MALLOC_HUGE_FIRST);
  }
  aclrtStream stream = nullptr;
  void* blocks[4] = {};  // self, target, out and the workspace
};

ffi::Error SquaredErrors(Vector self, Vector target, ffi::Result<Vector> out) {
  thread_local const Device device;
  const auto& blocks = device.blocks;
  const int64_t size = self.element_count(), stride = 1;
  const size_t bytes = self.size_bytes();

  int status =
      aclrtMemcpy(blocks[0], kCapacity, self.typed_data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE);
  status |=
      aclrtMemcpy(blocks[1], kCapacity, target.typed_data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE);
  aclTensor* tensors[3];
  for (int i = 0; i < 3; ++i) {
    tensors[i] =
        aclCreateTensor(&size, 1, ACL_FLOAT, &stride, 0, ACL_FORMAT_ND, &size, 1, blocks[i]);
  }
  uint64_t workspace_bytes = 0;
  aclOpExecutor* executor = nullptr;
  status |= aclnnMseLossGetWorkspaceSize(tensors[0], tensors[1], /*reduction=*/0, tensors[2],
                                         &workspace_bytes, &executor);
  status |= aclnnMseLoss(blocks[3], workspace_bytes, executor, device.stream);
  for (aclTensor* tensor : tensors) status |= aclDestroyTensor(tensor);
  status |= aclrtSynchronizeStream(device.stream);
  status |= aclrtMemcpy(out->typed_data(), bytes, blocks[2], bytes, ACL_MEMCPY_DEVICE_TO_HOST);
  return status ? ffi::Error::Internal("a CANN call failed") : ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(DirectCall, SquaredErrors,
                              ffi::Ffi::Bind().Arg<Vector>().Arg<Vector>().Ret<Vector>());
