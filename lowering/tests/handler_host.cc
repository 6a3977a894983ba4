// The host handler: results, devices, threads, determinism, traces and life beside torch_npu.
#include <atomic>
#include <filesystem>
#include <random>

#include "tests/harness.h"

namespace {

void CheckSumOfSquares(CustomCall call = SumOfSquares()) {
  CHECK_EQ(call.RunFromHost(), "");
  CHECK_EQ(call.results[0].floats(), Floats{30});
}

int64_t Occurrences(const std::string& text, const std::string& part) {
  int64_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != text.npos; ++at) ++count;
  return count;
}

constexpr char kBothOn[] = R"("process_deterministic":1,"context_deterministic":1)";
constexpr char kBothOff[] = R"("process_deterministic":0,"context_deterministic":0)";

}  // namespace

TEST(TheSteadyStateAllocatesNothingAndWaitsOnce) {
  CheckSumOfSquares();
  jax_aclnn_emulator_clear_records();
  for (int i = 0; i < 10; ++i) CheckSumOfSquares();
  CHECK_EQ(Calls("aclrtSynchronizeStream"), 10);
  CHECK_EQ(Calls("aclrtMemcpy"), 30);
  CHECK_EQ(jax_aclnn_emulator_driver_queries(), 0u);
  for (const char* function : {"aclrtMalloc", "aclrtFree", "aclrtCreateStream", "aclrtSetDevice",
                               "aclInit", "aclrtSetSysParamOpt", "aclrtCtxSetSysParamOpt"}) {
    CHECK_EQ(Calls(function), 0);
  }
}

TEST(EmptyResultsSkipTheLaunchAndEmptyMembersPass) {
  CustomCall nothing = Copy({});
  nothing.operands[0].dims = {0, 0};
  nothing.SetArguments("self:tensor=in0(1;1) workspace:u64=0 out:tensor=out0");
  CHECK_EQ(nothing.RunFromHost(), "");
  CHECK_EQ(Calls(nullptr), 0);

  CustomCall some("aclnnForeachAcos", "x:tensors=in0+in1 out:tensors=out0+out1",
                  {Array::F32({0}), Array::F32({1}, {1})}, {Array::F32({0}), Array::F32({1}, {9})});
  CHECK_EQ(some.RunFromHost(), "");
  CHECK_EQ(some.results[1].floats(), Floats{0});
}

TEST(TheDeviceIsTheAttributeOrTheOrdinal) {
  jax_aclnn_emulator_set_device_count(3);
  const auto check_device = [](int64_t attribute, int32_t ordinal, int expected) {
    CustomCall call = SumOfSquares();
    call.attributes["device"] = attribute;
    call.ordinal = ordinal;
    CHECK_EQ(jax_aclnn_emulator_violation_count(), 0u);
    jax_aclnn_emulator_clear_records();
    CheckSumOfSquares(call);
    CHECK_CONTAINS(jax_aclnn_emulator_launches(), "\"device\":" + std::to_string(expected));
  };
  check_device(2, 0, 2);
  check_device(0, 2, 0);
  check_device(-1, 1, 1);
  check_device(-1, 5, 2);
  CustomCall call = SumOfSquares();
  call.attributes["device"] = int64_t{3};
  CHECK_CONTAINS(call.RunFromHost(), "device 3", "3 NPUs", "JAX_ACLNN_EMULATOR_DEVICES");
}

TEST(ReleaseForgetsTheMachine) {
  jax_aclnn_emulator_set_device_count(0);
  CHECK_CONTAINS(SumOfSquares().RunFromHost(), "CANN sees no NPU", "JAX_ACLNN_EMULATOR_DEVICES");
  jax_aclnn_emulator_set_device_count(1);
  CheckSumOfSquares();
  CheckNothingIsLeft();
  jax_aclnn_emulator_set_soc("Ascend310P3");
  jax_aclnn_emulator_set_device_count(2);
  CHECK_CONTAINS(Describe(), R"("soc":"Ascend310P3","chip":"310P","bfloat16":false,"devices":2)");
  CheckSumOfSquares();
}

TEST(ManyThreadsShareDevicesWithChangingShapes) {
  setenv("JAX_ACLNN_POOL_MB", "1", 1);
  jax_aclnn_emulator_set_device_count(2);
  InThreads(8, [](int thread) {
    std::mt19937 random(thread);
    for (int i = 0; i < 150; ++i) {
      const Floats values(1 + random() % 400, thread * 1000 + i);
      CustomCall call = Copy(values, random() % 200000);
      call.ordinal = random() % 4;
      CHECK_EQ(call.RunFromHost(), "");
      CHECK_EQ(call.results[0].floats(), values);
    }
  });
  CHECK_EQ(Calls("aclrtSetDevice"), 2);
  CHECK_EQ(Calls("aclInit"), 1);
  CHECK_EQ(Live("streams"), 2);
  CHECK(Live("device_bytes") <= 1 << 20);
}

TEST(ReleaseDescribeAndTracesAreSafeDuringCalls) {
  std::atomic<int> running{3};
  InThreads(4, [&](int thread) {
    if (thread > 0) {
      for (int i = 0; i < 100; ++i) CheckSumOfSquares();
      --running;
      return;
    }
    do {
      const uint64_t trace = jax_aclnn_trace_begin();
      Release();
      CHECK_CONTAINS(Describe(), R"("error":null)");
      CHECK(jax_aclnn_trace_end(trace)[0] == '{');
    } while (running > 0);
  });
  CHECK_EQ(Calls("aclnnMseLoss"), 300);
}

TEST(DeterminismHoldsForItsOwnLaunchesOnly) {
  jax_aclnn_emulator_set_device_count(2);
  InThreads(6, [](int thread) {
    const bool deterministic = thread < 2;
    for (int i = 0; i < 50; ++i) {
      CustomCall call = deterministic ? SumOfSquares() : Copy({1});
      call.attributes["deterministic"] = deterministic;
      call.ordinal = i;
      CHECK_EQ(call.RunFromHost(), "");
    }
  });
  const std::string launches = jax_aclnn_emulator_launches();
  CHECK_EQ(Occurrences(launches, std::string(R"("workspace_bytes":512,)") + kBothOn), 100);
  CHECK_EQ(Occurrences(launches, std::string(R"("workspace_bytes":0,)") + kBothOff), 200);
}

TEST(DeterminismThatWasOnStaysOn) {
  CheckSumOfSquares();
  CHECK_EQ(aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1), 0);
  CustomCall call = SumOfSquares();
  call.attributes["deterministic"] = true;
  CheckSumOfSquares(call);
  CheckSumOfSquares();
  CHECK_CONTAINS(jax_aclnn_emulator_launches(), kBothOn,
                 R"("process_deterministic":1,"context_deterministic":0}])");
}

TEST(OnCann85DeterminismIsRefusedOnceItIsTooLate) {
  jax_aclnn_emulator_set_release("8.5.0");
  CheckSumOfSquares();
  CustomCall call = Copy({1});  // Another entry point may use the same device kernels.
  call.attributes["deterministic"] = true;
  CHECK_CONTAINS(call.RunFromHost(), "CANN 8.5", "first operator inside");
  Release();
  CHECK_CONTAINS(call.RunFromHost(), "CANN 8.5");
  CHECK_EQ(Calls("aclnnCopyForTestGetWorkspaceSize"), 0);
}

TEST(TorchNpuKeepsItsContextItsWorkAndItsInitialisation) {
  jax_aclnn_emulator_set_device_count(2);
  Plugin torch(1, /*own_context=*/true);
  const aclrtContext torch_context = CurrentContext();
  void* memory = nullptr;
  CHECK_EQ(aclrtMalloc(&memory, 4, ACL_MEM_MALLOC_HUGE_FIRST), 0);
  CHECK_EQ(aclrtMemsetAsync(memory, 4, 7, 4, nullptr), 0);

  for (const int32_t ordinal : {0, 1, 0}) {
    CustomCall call = SumOfSquares();
    call.ordinal = ordinal;
    CheckSumOfSquares(call);
    CHECK_EQ(CurrentContext(), torch_context);
    jax_aclnn_emulator_fail_next("aclnnMseLoss", 561000);
    CHECK_CONTAINS(call.RunFromHost(), "561000");
    CHECK_EQ(CurrentContext(), torch_context);
  }
  Release();
  CHECK_EQ(CurrentContext(), torch_context);
  CHECK_EQ(Live("queued_tasks"), 1);
  CHECK_EQ(Calls("aclFinalize") + Calls("aclFinalizeReference") + Calls("aclrtResetDevice"), 0);
  CHECK_EQ(aclrtSynchronizeStream(nullptr), 0);
  CHECK_EQ(aclrtFree(memory), 0);
}

TEST(CannIsFoundFromTheEnvironmentAndAFailedLoadIsRetried) {
  const std::filesystem::path root = "imitation_cann";
  std::filesystem::remove_all(root);
  setenv("ASCEND_HOME_PATH", root.c_str(), 1);
  unsetenv("ASCEND_CUSTOM_OPP_PATH");
  CustomCall call = SumOfSquares();
  call.Text("library") = "cann";
  std::filesystem::create_directories(root / "lib64");
  std::filesystem::create_directories(root / "opp_latest");
  for (const auto& [error, remedy] : {std::pair("CANN was not found", "libacl_rt.so"),
                                      {"libnnopbase.so could not be loaded", "libnnopbase.so"},
                                      {"no kernel library could be opened", "libopapi_nn.so"}}) {
    CHECK_CONTAINS(call.RunFromHost(), error);
    std::filesystem::create_symlink(EMULATOR_PATH, root / "lib64" / remedy);
  }
  CheckSumOfSquares(call);
  call.attributes["device"] = int64_t{1};
  CHECK_CONTAINS(call.RunFromHost(), "1 NPU", "ASCEND_RT_VISIBLE_DEVICES");
  jax_aclnn_release("cann");
  jax_aclnn_emulator_set_device_count(0);
  CHECK_CONTAINS(call.RunFromHost(), "CANN sees no NPU", "npu-smi");
}

TEST(TracesOverlapAndHoldOnlyWhatRan) {
  CheckSumOfSquares();
  const uint64_t first = jax_aclnn_trace_begin();
  CheckSumOfSquares();
  const uint64_t second = jax_aclnn_trace_begin();
  CHECK_EQ(Copy({}).RunFromHost(), "");
  jax_aclnn_emulator_fail_next("aclnnCopyForTest", 561000);
  CHECK_CONTAINS(Copy({1}).RunFromHost(), "561000");
  const std::string early = jax_aclnn_trace_end(first);
  CustomCall list("aclnnForeachAcos", "x:tensors=in0+in0(1;) out:tensors=out0+out1",
                  {Array::F32({2})}, {Array::F32({2}), Array::F32({})});
  CHECK_EQ(list.RunFromHost(), "");
  const std::string late = jax_aclnn_trace_end(second);

  CHECK_EQ(Occurrences(early, "kernel"), 1);
  CHECK_CONTAINS(early, R"([{"kernel":"aclnnMseLoss","library":"emulator","device":0,)",
                 R"("outputs":[{"name":"out","dtype":"float32","shape":[]}],"workspace_bytes":512)",
                 R"("deterministic":false,"replayed":false}])");
  CHECK_EQ(Occurrences(late, "kernel"), 1);
  CHECK_CONTAINS(late, R"("inputs":[{"name":"x[0]","dtype":"float32","shape":[2]},)"
                       R"({"name":"x[1]","dtype":"float32","shape":[]}])");
  CHECK(std::string(jax_aclnn_trace_end(second)).find("kernel") == std::string::npos);
}
