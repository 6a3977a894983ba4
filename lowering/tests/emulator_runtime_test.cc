// The emulator's runtime catches each misuse of devices, memory and streams.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <mutex>
#include <thread>

#include "emulator_support.h"

namespace {

void DeviceMemoryFaultsOnTheHost() {
  void* memory = Upload({1});
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    close(STDERR_FILENO);
    _exit(*static_cast<volatile char*>(memory) & 0);
  }
  int status = 0;
  CHECK(waitpid(child, &status, 0) == child);
  // x86-64 raises either signal, depending on the register that holds the address. A sanitizer
  // turns the signal into an exit status.
  CHECK(WIFSIGNALED(status) ? WTERMSIG(status) == SIGSEGV || WTERMSIG(status) == SIGBUS
                            : WEXITSTATUS(status) != 0);
}

void InitialisationIsCounted() {
  CHECK(aclInit(nullptr) == 100002);
  uint64_t left = 0;
  OK(aclFinalizeReference(&left));
  CHECK(left > 0);
  OK(aclFinalize());
  CAUGHT(aclrtSetDevice(0), 100001, "not_initialised");
  OK(aclInit(nullptr));
  Allocate(8);
  CAUGHT(aclFinalize(), 100000, "leak");
}

void EachThreadNeedsADevice() {
  Job job;
  std::thread([&] {
    void* memory = nullptr;
    int32_t device = -1;
    CHECK(aclrtGetDevice(&device) == 107002);
    CAUGHT(aclrtMalloc(&memory, 8, ACL_MEM_MALLOC_HUGE_FIRST), 107002, "no_device");
    CAUGHT(job.Plan(), 107002, "no_device");
    CHECK(aclrtSetDevice(2) == 107001);
    OK(aclrtSetDevice(0));
    job.Queue();
  }).join();
  OK(aclrtSynchronizeStream(job.stream));
  CHECK(Peek(job.y) == 9);
}

void StreamsBelongToTheirContext() {
  Job job;
  aclrtContext own = nullptr, other = nullptr;
  OK(aclrtGetCurrentContext(&own));
  OK(aclrtCreateContext(&other, 0));
  OK(job.Plan());
  CAUGHT(job.Launch(), 107003, "wrong_context");
  CAUGHT(aclrtMemcpyAsync(job.x, 8, job.zeros, 8, ACL_MEMCPY_DEVICE_TO_DEVICE, job.stream), 107003,
         "wrong_context");
  OK(aclrtDestroyContext(other));
  CAUGHT(aclrtSetCurrentContext(other), 107002, "use_after_destroy");
  OK(aclrtSetCurrentContext(own));
  job.Queue();
}

void MemoryBelongsToItsDevice() {
  Job job;
  OK(aclrtSetDevice(1));
  OK(aclrtCreateStream(&job.stream));
  job.Queue();
  CAUGHT(aclrtSynchronizeStream(job.stream), 507015, "wrong_device");
  CAUGHT(aclrtResetDevice(1), 107000, "leak");
}

void AllocationsAreChecked() {
  void* memory = Allocate(4);
  CHECK(std::isnan(Peek(memory)));
  CHECK(reinterpret_cast<uintptr_t>(memory) % 128 == 64);
  void* other = nullptr;
  CAUGHT(aclrtMalloc(&other, 0, ACL_MEM_MALLOC_HUGE_FIRST), 100000, "zero_bytes");
  CAUGHT(aclrtMallocHost(&other, 0), 100000, "zero_bytes");
  CAUGHT(aclrtFree(nullptr), 100000, "bad_argument");
  CAUGHT(aclrtFree(&other), 107000, "bad_address");
  OK(aclrtFree(memory));
  CAUGHT(aclrtFree(memory), 107000, "double_destroy");
}

void CapacityCountsPadding() {
  jax_aclnn_emulator_set_memory(1024);
  void* memory = nullptr;
  CHECK(aclrtMalloc(&memory, 993, ACL_MEM_MALLOC_HUGE_FIRST) == 207001);
  CHECK(aclrtMalloc(&memory, SIZE_MAX, ACL_MEM_MALLOC_HUGE_FIRST) == 207001);
  OK(aclrtFree(Allocate(992)));
  jax_aclnn_emulator_set_soc("Ascend950PR_9599");
  Allocate(1024);
}

void CopiesAreChecked() {
  void* device = Allocate(128);
  alignas(64) char host[256] = {};
  constexpr auto kUp = ACL_MEMCPY_HOST_TO_DEVICE;
  CAUGHT(aclrtMemcpy(device, 128, host, 0, kUp), 100000, "zero_bytes");
  CAUGHT(aclrtMemcpyAsync(device, 128, host, 0, kUp, nullptr), 100000, "zero_bytes");
  CAUGHT(aclrtMemcpy(device, 4, host, 8, kUp), 100000, "bad_argument");
  CAUGHT(aclrtMemcpy(device, 256, host, 129, kUp), 107000, "out_of_bounds");
  CAUGHT(aclrtMemcpyAsync(device, 128, host + 32, 8, kUp, nullptr), 107000, "misaligned");
  CAUGHT(aclrtMemcpyAsync(host, 128, device, 8, kUp, nullptr), 107000, "bad_argument");
  CAUGHT(aclrtMemset(host, 8, 0, 8), 100000, "bad_address");
  OK(aclrtMemsetAsync(device, 128, 0, 4, nullptr));
  CHECK(std::isnan(Peek(device)));
  OK(aclrtSynchronizeStream(nullptr));
  CHECK(Peek(device) == 0);
}

void AMissingSynchronisationFails() {
  Job job;
  job.Queue();
  alignas(64) float loss = 0;
  CHECK(std::isnan(Peek(job.y)));
  CAUGHT(aclrtMemcpy(&loss, 4, job.y, 4, ACL_MEMCPY_DEVICE_TO_HOST), 107000,
         "missing_synchronisation");
  CAUGHT(aclrtMemcpy(job.x, 4, &loss, 4, ACL_MEMCPY_HOST_TO_DEVICE), 107000,
         "missing_synchronisation");
  // An asynchronous copy to ordinary memory drains the stream.
  OK(aclrtMemcpyAsync(&loss, 4, job.y, 4, ACL_MEMCPY_DEVICE_TO_HOST, job.stream));
  CHECK(loss == 9);
  job.Queue();
  CAUGHT(aclrtDestroyStream(job.stream), 107000, "missing_synchronisation");
  CAUGHT(aclrtDestroyStream(job.stream), 107000, "double_destroy");
}

void PinnedCopiesAreDeferred() {
  Job job;
  void* pinned = nullptr;
  OK(aclrtMallocHost(&pinned, 4));
  float& loss = *static_cast<float*>(pinned) = 9;
  job.Queue();
  OK(aclrtMemcpyAsync(pinned, 4, job.y, 4, ACL_MEMCPY_DEVICE_TO_HOST, job.stream));
  CHECK(std::isnan(loss));
  CAUGHT(aclrtFreeHost(pinned), 107000, "missing_synchronisation");
  OK(aclrtSynchronizeStream(job.stream));
  CHECK(loss == 9);
  OK(aclrtFreeHost(pinned));
}

void AnEarlyFreeFaults() {
  for (void* Job::* memory : {&Job::x, &Job::y, &Job::workspace}) {
    Job job;
    job.Queue();
    OK(aclrtFree(job.*memory));
    CAUGHT(aclrtSynchronizeStream(job.stream), 507015, "use_after_free");
    OK(aclrtSynchronizeStream(job.stream));
  }
  Job job;
  job.Queue();
  OK(aclrtFreeWithDevSync(job.x));
  CHECK(Peek(job.y) == 9);
}

void EventsOrderStreams() {
  Job job;
  aclrtStream second = nullptr;
  aclrtEvent event = nullptr, unflagged = nullptr;
  OK(aclrtCreateStream(&second));
  OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
  OK(aclrtCreateEventExWithFlag(&unflagged, 0x2));
  CAUGHT(aclrtStreamWaitEvent(second, unflagged), 107000, "bad_argument");
  job.Queue();
  OK(aclrtRecordEvent(event, job.stream));
  OK(aclrtSynchronizeStream(second));
  CHECK(std::isnan(Peek(job.y)));
  OK(aclrtStreamWaitEvent(second, event));
  OK(aclrtDestroyEvent(event));
  OK(aclrtSynchronizeStream(second));
  CHECK(Peek(job.y) == 9);
  CAUGHT(aclrtDestroyEvent(event), 107000, "double_destroy");
}

void PollingCompletesOnTheSecondTry() {
  Job job;
  aclrtEvent event = nullptr;
  OK(aclrtCreateEvent(&event));
  job.Queue();
  OK(aclrtRecordEvent(event, job.stream));
  for (int expected : {0, 1}) {
    aclrtEventRecordedStatus status{};
    OK(aclrtQueryEventStatus(event, &status));
    CHECK(status == expected && std::isnan(Peek(job.y)) == !expected);
  }
  job.Queue();
  for (int expected : {1, 0}) {
    aclrtStreamStatus status{};
    OK(aclrtStreamQuery(job.stream, &status));
    CHECK(status == expected);
  }
}

void ErrorTextIsReadOnce() {
  CHECK(aclrtSetDevice(7) != 0 && aclrtSetDevice(8) != 0);
  std::thread([] { CHECK(aclGetRecentErrMsg() == nullptr); }).join();
  const char* text = aclGetRecentErrMsg();
  CHECK(Contains(text, "device 7") && Contains(text, "device 8"));
  jax_aclnn_emulator_clear_records();
  CHECK(aclGetRecentErrMsg() == nullptr);
  CHECK(jax_aclnn_emulator_driver_queries() == 1);
}

void PlannedFailuresFireOnce() {
  jax_aclnn_emulator_fail_call(2, 507046);
  void* memory = Allocate(8);
  CHECK(aclrtFree(memory) == 507046 && Contains(aclGetRecentErrMsg(), "injected"));
  CHECK(jax_aclnn_emulator_live("allocations") == 0);
  for (int status : {207001, 100000}) jax_aclnn_emulator_fail_next("aclrtMalloc", status);
  for (int status : {207001, 100000, 0}) {
    CHECK(aclrtMalloc(&memory, 8, ACL_MEM_MALLOC_HUGE_FIRST) == status);
  }
  CHECK(jax_aclnn_emulator_call_count("aclrtMalloc") == 4);
  jax_aclnn_emulator_fail_next("aclCreateTensor", 1);
  CHECK(Describe(memory, {2}) == nullptr);
  CHECK(jax_aclnn_emulator_cancel_failures() == 0);
}

void ThreadsShareTheMachine() {
  std::vector<std::thread> threads;
  std::mutex launching;
  jax_aclnn_emulator_set_device_count(8);
  for (int id = 0; id < 8; ++id) {
    threads.emplace_back([id, &launching] {
      OK(aclrtSetDevice(id));
      for (int i = 0; i < 50; ++i) {
        Job job(static_cast<float>(id + i));
        std::unique_lock lock(launching);
        job.Queue();
        lock.unlock();
        OK(aclrtSynchronizeStream(job.stream));
        CHECK(Peek(job.y) == static_cast<float>((id + i) * (id + i)));
        job.Release();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(jax_aclnn_emulator_call_count("aclnnMseLoss") == 400);
  CHECK(jax_aclnn_emulator_check_leaks() == 0);
}

}  // namespace

int main() {
  return RunTests({DeviceMemoryFaultsOnTheHost, InitialisationIsCounted, EachThreadNeedsADevice,
                   StreamsBelongToTheirContext, MemoryBelongsToItsDevice, AllocationsAreChecked,
                   CapacityCountsPadding, CopiesAreChecked, AMissingSynchronisationFails,
                   PinnedCopiesAreDeferred, AnEarlyFreeFaults, EventsOrderStreams,
                   PollingCompletesOnTheSecondTry, ErrorTextIsReadOnce, PlannedFailuresFireOnce,
                   ThreadsShareTheMachine});
}
