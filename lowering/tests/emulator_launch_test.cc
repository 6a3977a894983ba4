// The emulator catches each misuse of descriptors, executors and workspaces.
#include <cmath>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "emulator_support.h"

namespace {

void DescriptorsAreChecked() {
  Job job;
  CAUGHT(Describe(Offset(job.x, 4), {1}), nullptr, "misaligned");
  CAUGHT(aclCreateTensor(nullptr, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, job.x),
         nullptr, "bad_argument");
  CAUGHT(aclCreateScalar(job.x, ACL_FLOAT), nullptr, "bad_address");
  CAUGHT(aclDestroyTensor(reinterpret_cast<aclTensor*>(&job)), 161002, "unknown_handle");
  CAUGHT(aclDestroyScalar(reinterpret_cast<aclScalar*>(job.self)), 161002, "unknown_handle");
  OK(aclDestroyTensor(nullptr));
  OK(job.Plan());
  OK(aclDestroyTensor(job.self));
  CAUGHT(job.Launch(), 161002, "use_after_destroy");
  CAUGHT(aclDestroyTensor(job.self), 161002, "double_destroy");
  job.self = reinterpret_cast<aclTensor*>(&job);
  CAUGHT(job.Plan(), 161002, "unknown_handle");
  job.self = nullptr;
  CHECK(job.Plan() == 161001);
}

void ListsOwnTheirMembers() {
  aclTensor* tensor = Describe(nullptr, {0});
  aclTensorList *first = aclCreateTensorList(&tensor, 1), *second = aclCreateTensorList(&tensor, 1);
  OK(aclDestroyTensorList(first));
  CAUGHT(aclDestroyTensor(tensor), 161002, "double_destroy");
  CAUGHT(aclDestroyTensorList(second), 161002, "double_destroy");
  float value = 1;
  aclScalar* scalar = aclCreateScalar(&value, ACL_FLOAT);
  OK(aclDestroyScalarList(aclCreateScalarList(&scalar, 1)));
  CAUGHT(aclDestroyScalar(scalar), 161002, "double_destroy");
  CHECK(jax_aclnn_emulator_live("descriptors") == 0);
}

void DescriptorsNeedNotOutliveTheWork() {
  Job job;
  job.Queue();
  for (aclTensor* tensor : {job.self, job.target, job.out}) OK(aclDestroyTensor(tensor));
  OK(aclrtSynchronizeStream(job.stream));
  CHECK(Peek(job.y) == 9);
}

void StridesAndOffsetsCountElements() {
  Job job;
  const int64_t length = 2, stride = 2, storage = 4, too_small = 3;
  void* memory = Upload({100, 3, 100, 4});
  CAUGHT(aclCreateTensor(&length, 1, ACL_FLOAT, &stride, 1, ACL_FORMAT_ND, &too_small, 1, memory),
         nullptr, "bad_argument");
  job.self = aclCreateTensor(&length, 1, ACL_FLOAT, &stride, 1, ACL_FORMAT_ND, &storage, 1, memory);
  job.Queue();
  OK(aclrtSynchronizeStream(job.stream));
  CHECK(Peek(job.y) == 25);
}

void AnExecutorRunsOnce() {
  Job job;
  job.Queue();
  CAUGHT(job.Launch(), 561000, "executor_reuse");
  CAUGHT(aclDestroyAclOpExecutor(job.executor), 561000, "double_destroy");
  CAUGHT(aclDestroyAclOpExecutor(nullptr), 561103, "bad_argument");
  OK(job.Plan());
  OK(aclDestroyAclOpExecutor(job.executor));
  CAUGHT(job.Launch(), 561000, "executor_reuse");
  OK(job.Plan());
  CAUGHT(aclnnForeachAcos(job.workspace, 512, job.executor, job.stream), 161002, "bad_argument");
  OK(job.Plan());
  jax_aclnn_emulator_fail_next("aclnnMseLoss", 361001);
  CHECK(job.Launch() == 361001);
  CHECK(jax_aclnn_emulator_live("executors") == 0);
}

void WorkspacesAreChecked() {
  Job job;
  const auto launch = [&](void* workspace, uint64_t size) {
    OK(job.Plan());
    CHECK(job.workspace_size == 512);
    return aclnnMseLoss(workspace, size, job.executor, job.stream);
  };
  alignas(64) static char host[512];
  void* large = Allocate(2048);
  CAUGHT(launch(nullptr, 512), 161001, "short_workspace");
  CAUGHT(launch(large, 511), 161002, "short_workspace");
  CAUGHT(launch(Allocate(511), 512), 161002, "short_workspace");
  CAUGHT(launch(Offset(large, 32), 512), 161002, "misaligned");
  CAUGHT(launch(host, 512), 161002, "bad_address");
  job.out = Describe(Offset(large, 480), {});
  CAUGHT(launch(large, 512), 161002, "overlap");
  job.out = Describe(Offset(large, 512), {});
  CAUGHT(launch(large, 512), 161002, "missing_padding");
  job.out = Describe(Offset(large, 544), {});
  OK(launch(large, 512));
  CHECK(jax_aclnn_emulator_live("executors") == 0);
}

void AGeneratedExecutorSurvivesABadWorkspace() {
  Job job;
  OK(aclnnForeachAcosGetWorkspaceSize(aclCreateTensorList(&job.target, 1),
                                      aclCreateTensorList(&job.self, 1), &job.workspace_size,
                                      &job.executor));
  CAUGHT(aclnnForeachAcos(job.workspace, 1, job.executor, job.stream), 161002, "short_workspace");
  CHECK(jax_aclnn_emulator_live("executors") == 1);
  OK(aclnnForeachAcos(job.workspace, job.workspace_size, job.executor, job.stream));
  CHECK(jax_aclnn_emulator_live("executors") == 0);
}

void ABadTensorFaultsAtSynchronisation() {
  alignas(64) float host[2] = {};
  Job job;
  job.self = Describe(Allocate(7), {2});
  job.Queue();
  CAUGHT(aclrtSynchronizeStream(job.stream), 507015, "out_of_bounds");
  job.self = Describe(host, {2});
  job.Queue();
  CAUGHT(aclrtSynchronizeStream(job.stream), 507015, "bad_address");
}

void EachKindOfLeakIsReported() {
  Job job;
  void* pinned = nullptr;
  aclrtEvent event = nullptr;
  OK(job.Plan());
  OK(aclrtMallocHost(&pinned, 8));
  OK(aclrtCreateEvent(&event));
  CHECK(jax_aclnn_emulator_check_leaks() == 11);
  for (const char* leak : {"\"allocations still held: 4", "host_allocations still held: 1",
                           "descriptors still held: 3", "executors still held: 1",
                           "streams still held: 1", "events still held: 1"}) {
    CHECK(Contains(jax_aclnn_emulator_violations(), leak));
  }
  jax_aclnn_emulator_clear_records();
}

void LaunchesRecordDeterminismAsOfPhaseOne() {
  Job job;
  int64_t value = 0;
  CHECK(aclrtCtxGetSysParamOpt(ACL_OPT_DETERMINISTIC, &value) != 0);
  OK(aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
  OK(job.Plan());
  OK(aclrtCtxSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
  OK(job.Launch());
  CHECK(Contains(jax_aclnn_emulator_launches(),
                 "\"process_deterministic\":1,\"context_deterministic\":0"));
  job.Queue();
  CHECK(Contains(jax_aclnn_emulator_launches(), "\"context_deterministic\":1"));
}

// For a violation that fails no call.
void CheckRecorded(const std::string& kind) {
  CHECK(jax_aclnn_emulator_violation_count() == 1);
  CHECK(Contains(jax_aclnn_emulator_violations(), kind));
  jax_aclnn_emulator_clear_records();
}

void LaunchesOfTwoThreadsMustNotOverlap() {
  Job job;
  OK(job.Plan());
  std::thread([] {
    OK(aclrtSetDevice(1));
    Job().Queue();
  }).join();
  CheckRecorded("overlapping_launches");
  OK(job.Launch());
}

void KernelsOnTwoStreamsOfADeviceMustBeOrdered() {
  Job first, second;
  first.Queue();
  second.Queue();
  CheckRecorded("concurrent_kernels");
  OK(aclrtSynchronizeStream(second.stream));
  aclrtEvent event = nullptr;
  OK(aclrtCreateEvent(&event));
  OK(aclrtRecordEvent(event, first.stream));
  OK(aclrtStreamWaitEvent(second.stream, event));
  second.Queue();
  CHECK(jax_aclnn_emulator_violation_count() == 0);
  first.Queue();
  CheckRecorded("concurrent_kernels");
}

void Release85KeepsTheModeOfAKernelsFirstUse() {
  CHECK(jax_aclnn_emulator_set_release("8.3.0") != 0);
  for (const auto& [release, minor_version] : {std::pair("8.5.0", 16), {"9.0.0", 17}}) {
    OK(jax_aclnn_emulator_set_release(release));
    int32_t major = 0, minor = 0, patch = 0;
    OK(aclrtGetVersion(&major, &minor, &patch));
    CHECK(major == 1 && minor == minor_version);
    Job job;
    job.Queue();
    OK(aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
    OK(aclrtCtxSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
    job.Queue();
    OK(aclrtSynchronizeStream(job.stream));
    CHECK(Contains(jax_aclnn_emulator_launches(), "\"deterministic\":true") == (minor == 17));
  }
}

void SetFlushToZero(bool on) {
#if defined(__x86_64__)
  constexpr unsigned kBits = 0x8040;
  _mm_setcsr((_mm_getcsr() & ~kBits) | (on ? kBits : 0));
#else
  constexpr uint64_t kBit = 1 << 24;
  uint64_t fpcr;
  asm volatile("mrs %0, fpcr" : "=r"(fpcr));
  asm volatile("msr fpcr, %0" : : "r"((fpcr & ~kBit) | (on ? kBit : 0)));
#endif
}

void ArithmeticIgnoresTheCallersFlushToZero() {
  Job job(0x1p-70f);
  SetFlushToZero(true);
  job.Queue();
  OK(aclrtSynchronizeStream(job.stream));
  volatile float tiny = 0x1p-70f;
  volatile float flushed = tiny * tiny;
  SetFlushToZero(false);
  CHECK(flushed == 0);
  CHECK(Peek(job.y) == 0x1p-140f);
}

}  // namespace

int main() {
  return RunTests({DescriptorsAreChecked, ListsOwnTheirMembers, DescriptorsNeedNotOutliveTheWork,
                   StridesAndOffsetsCountElements, AnExecutorRunsOnce, WorkspacesAreChecked,
                   AGeneratedExecutorSurvivesABadWorkspace, ABadTensorFaultsAtSynchronisation,
                   EachKindOfLeakIsReported, LaunchesRecordDeterminismAsOfPhaseOne,
                   LaunchesOfTwoThreadsMustNotOverlap, KernelsOnTwoStreamsOfADeviceMustBeOrdered,
                   Release85KeepsTheModeOfAKernelsFirstUse,
                   ArithmeticIgnoresTheCallersFlushToZero});
}
