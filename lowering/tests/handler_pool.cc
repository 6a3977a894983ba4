// The pool of device memory.
#include "tests/harness.h"

namespace {

constexpr int64_t kMiB = 1 << 20;

void RunWithWorkspace(uint64_t bytes) {
  CustomCall call = Copy({1, 2}, bytes);
  CHECK_EQ(call.RunFromHost(), "");
  CHECK_EQ(call.results[0].floats(), Floats{1, 2});
}

}  // namespace

TEST(ThePoolStaysWithinItsLimit) {
  setenv("JAX_ACLNN_POOL_MB", "2", 1);
  for (int64_t bytes = 1000; bytes < 4 * kMiB; bytes += bytes / 3) {
    RunWithWorkspace(bytes);
    CHECK(Live("device_bytes") > 0 && Live("device_bytes") <= 2 * kMiB);
    CHECK_CONTAINS(Describe(), "\"cached_bytes\":" + std::to_string(Live("device_bytes")) +
                                   ",\"limit_bytes\":2097152");
  }
}

TEST(ThePoolEvictsWhatIsOldestOrTooLarge) {
  setenv("JAX_ACLNN_POOL_MB", "1", 1);
  for (const int64_t kilobytes : {256, 320, 256, 512, 2048}) RunWithWorkspace(kilobytes * 1024);
  CHECK_EQ(Live("device_bytes"), (256 + 512) * 1024 + 2 * 512);
}

TEST(SimilarSizesShareABlock) {
  RunWithWorkspace(kMiB / 2 + 50000);
  const int64_t allocations = Calls("aclrtMalloc");
  RunWithWorkspace(kMiB / 2 + 1000);
  CHECK_EQ(Calls("aclrtMalloc"), allocations);
  CHECK_EQ(Live("device_bytes"), kMiB / 2 + kMiB / 16 + 2 * 512);
}

TEST(APoolOfZeroKeepsNothing) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  RunWithWorkspace(1000);
  CHECK_EQ(Live("allocations"), 0);
}

TEST(ABadPoolLimitIsAnErrorUntilItIsMended) {
  for (const char* value : {"lots", "-1", "1.5", "1 ", "99999999999999999999", "\xff"}) {
    setenv("JAX_ACLNN_POOL_MB", value, 1);
    CHECK_CONTAINS(SumOfSquares().RunFromHost(), "JAX_ACLNN_POOL_MB is", "whole number of MiB");
    CHECK_CONTAINS(Describe(), R"("error":"JAX_ACLNN_POOL_MB is)");
  }
  unsetenv("JAX_ACLNN_POOL_MB");
  RunWithWorkspace(0);
}

TEST(OutOfMemoryEmptiesThePoolAndTriesOnceMore) {
  jax_aclnn_emulator_set_memory(kMiB / 2 + 8192);
  RunWithWorkspace(kMiB / 4);
  RunWithWorkspace(kMiB / 2);
  CHECK_EQ(Calls("aclrtFree"), 1);
  RunWithWorkspace(kMiB / 2 + 512);  // Fits only if it is not rounded up to its size class.

  const int64_t attempts = Calls("aclrtMalloc");
  CustomCall call = Copy({1, 2}, 2 * kMiB);
  CHECK_CONTAINS(call.RunFromHost(), "aclrtMalloc of 2097152 bytes",
                 "ACL_ERROR_RT_MEMORY_ALLOCATION (207001)", "The NPU is out of memory");
  CHECK_EQ(call.code, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
  CHECK_EQ(Calls("aclrtMalloc"), attempts + 2);
  CHECK_EQ(Live("executors"), 0);
  RunWithWorkspace(kMiB / 2);
}

TEST(AnAbsurdWorkspaceIsOutOfMemory) {
  CHECK_CONTAINS(Copy({1}, UINT64_MAX - 1023).RunFromHost(), "The NPU is out of memory");
}

TEST(MemoryIsHeldUntilAWaitSucceeds) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  for (const bool by_release : {false, true}) {
    jax_aclnn_emulator_fail_next("aclrtSynchronizeStream", 507046);
    jax_aclnn_emulator_fail_next("aclrtSynchronizeStream", 507046);
    CHECK_CONTAINS(Copy({1}, 1000).RunFromHost(), "ACL_ERROR_RT_STREAM_SYNC_TIMEOUT");
    CHECK_EQ(Live("allocations"), 3);
    by_release ? Release() : RunWithWorkspace(1000);
    CHECK_EQ(Live("allocations"), 0);
  }
}
