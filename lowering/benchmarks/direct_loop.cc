// The peer of the npu platform's executor in `python -m benchmarks.handler`: a chain of matrix
// products as a loop written for nothing else. It checks no view and keeps its memory.
#include "emulator/acl.h"

extern "C" {
aclnnStatus aclnnMmGetWorkspaceSize(const aclTensor*, const aclTensor*, aclTensor*, int8_t,
                                    uint64_t*, aclOpExecutor**);
aclnnStatus aclnnMm(void*, uint64_t, aclOpExecutor*, aclrtStream);
}

namespace {

struct Device {
  Device() {
    aclrtSetDevice(0);
    aclrtCreateStream(&stream);
    for (void*& block : blocks) aclrtMalloc(&block, 4096, ACL_MEM_MALLOC_HUGE_FIRST);
  }
  aclrtStream stream = nullptr;
  void* blocks[4] = {};  // two that take turns as self and out, mat2 and the workspace
};

const Device& TheDevice() {
  static const Device device;
  return device;
}

}  // namespace

// Both return 0 if every call succeeded.

extern "C" int EnqueueProducts(int count) {
  const auto& [stream, blocks] = TheDevice();
  const int64_t shape[] = {2, 2}, strides[] = {2, 1};
  int status = 0;
  for (int step = 0; step < count; ++step) {
    void* const data[] = {blocks[step % 2], blocks[2], blocks[1 - step % 2]};
    aclTensor* tensors[3];
    for (int i = 0; i < 3; ++i) {
      tensors[i] =
          aclCreateTensor(shape, 2, ACL_FLOAT, strides, 0, ACL_FORMAT_ND, shape, 2, data[i]);
    }
    uint64_t workspace_bytes = 0;
    aclOpExecutor* executor = nullptr;
    status |= aclnnMmGetWorkspaceSize(tensors[0], tensors[1], tensors[2], /*cubeMathType=*/0,
                                      &workspace_bytes, &executor);
    status |= aclnnMm(blocks[3], workspace_bytes, executor, stream);
    for (aclTensor* tensor : tensors) status |= aclDestroyTensor(tensor);
  }
  return status;
}

extern "C" int WaitForProducts() { return aclrtSynchronizeStream(TheDevice().stream); }
