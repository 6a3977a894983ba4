// What happens, and what is said, when CANN fails.
#include <functional>

#include "tests/harness.h"

namespace {

constexpr int kInjected = 507899;

CustomCall EveryDescriptor() {
  return {
      "aclnnEveryTypeForTest",
      "a:tensor=in0 b:tensors=in0+in1 c:scalar=f32:1 d:scalars=i64:1+f64:2 e:ints=1 f:bools=1 "
      "g:i8=0 h:i32=0 i:i64=0 j:u64=0 k:bool=0 l:dtype=0 m:f32=0 n:f64=0 o:str= out:tensor=out0",
      {Array::F32({2}), Array::F32({3})},
      {Array::F32({})}};
}

// Runs `scenario` with its first CANN call failing, then its second, and so on to its last.
// It gets a function that plans the failure, and one that checks the message which follows.
using Hook = std::function<void()>;
using Verdict = std::function<void(const std::string&)>;
void FailEachCall(uint64_t at_least, const std::function<void(Hook, Verdict)>& scenario) {
  bool fired = true;
  uint64_t nth = 0;
  while (fired) {
    scenario([&] { jax_aclnn_emulator_fail_call(++nth, kInjected); },
             [&](const std::string& message) {
               fired = jax_aclnn_emulator_cancel_failures() == 0;
               if (!fired) return CHECK_EQ(message, "");
               CHECK_CONTAINS(message, "arguments: ", "injected failure", "fix: ");
               if (message.find("returned NULL") == message.npos) {
                 CHECK_CONTAINS(message, "ACL_ERROR_RT_DRV_INTERNAL_ERROR (507899)");
               }
               CHECK_EQ(Live("descriptors") + Live("executors"), 0);
             });
    CheckNothingIsLeft();
  }
  CHECK(nth > at_least);
}

void FailEachHostCall(bool deterministic) {
  FailEachCall(25, [&](Hook plan_failure, Verdict verdict) {
    CustomCall call = EveryDescriptor();
    call.attributes["deterministic"] = deterministic;
    plan_failure();
    verdict(call.RunFromHost());
    CHECK_EQ(Live("queued_tasks"), 0);
    call.results[0] = Array::F32({});
    CHECK_EQ(call.RunFromHost(), "");
    CHECK_EQ(call.results[0].floats(), Floats{1});
  });
}

}  // namespace

TEST(EachCallOfTheHostHandlerFails) { FailEachHostCall(false); }

TEST(EachCallFailsWithNoPoolUnderDeterminismBesideTorchNpu) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  jax_aclnn_emulator_set_device_count(2);
  aclInit(nullptr);
  CHECK_EQ(aclrtSetDevice(1), 0);
  FailEachHostCall(true);
}

TEST(EachCallOfTheFirstUseFails) {
  for (const char* function :
       {"aclInit", "aclrtGetDeviceCount", "aclrtGetSocName", "aclrtGetCurrentContext",
        "aclrtSetDevice", "aclrtCreateStreamWithConfig"}) {
    jax_aclnn_emulator_fail_next(function, kInjected);
    CHECK_CONTAINS(SumOfSquares().RunFromHost(), std::string(function) + " returned");
  }
  CHECK_EQ(SumOfSquares().RunFromHost(), "");
}

TEST(EachCallOfTheStreamHandlerFails) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  FailEachCall(15, [](Hook plan_failure, Verdict verdict) {
    Plugin plugin;
    // The last call finds one workspace finished with, and outgrows another.
    std::vector<CustomCall> calls = {Copy({1}, 512), Copy({2}, 1024), Copy({3}, 2048)};
    for (CustomCall& call : calls) plugin.Place(call);
    for (int i = 0; i < 2; ++i) CHECK_EQ(calls[i].RunOnStream(), "");
    plan_failure();
    verdict(calls[2].RunOnStream());
    CHECK_EQ(calls[2].RunOnStream(), "");
    plugin.Wait();
    for (CustomCall& call : calls) CHECK_EQ(call.results[0].floats(), call.operands[0].floats());
  });
}

TEST(AFailedReleaseStillReleasesTheRest) {
  CHECK_EQ(SumOfSquares().RunFromHost(), "");
  jax_aclnn_emulator_fail_next("aclrtDestroyStream", kInjected);
  jax_aclnn_emulator_fail_next("aclrtFree", kInjected);
  CheckNothingIsLeft();
  CHECK_EQ(jax_aclnn_emulator_cancel_failures(), 0u);
  CHECK_EQ(SumOfSquares().RunFromHost(), "");
}

TEST(ARefusalNamesEverythingAndNothingStale) {
  aclInit(nullptr);
  CHECK_EQ(SumOfSquares().RunFromHost(), "");
  // Failures that the handler gets over must leave no message behind.
  jax_aclnn_emulator_fail_next("aclrtMalloc", 207001);
  CustomCall earlier = Copy({1}, 1 << 20);
  earlier.attributes["deterministic"] = true;  // Reads an option that was never set.
  CHECK_EQ(earlier.RunFromHost(), "");
  CustomCall call = SumOfSquares();
  call.operands[1] = Array::F32({3});
  const std::string message = call.RunFromHost();
  CHECK_CONTAINS(message, "aclnnMseLoss: phase 1 (aclnnMseLossGetWorkspaceSize)",
                 "ACLNN_ERR_PARAM_INVALID (161002)",
                 "self=float32[2,2], target=float32[3], reduction=2, out=float32[]",
                 "Ascend910B1 (A2)", "broadcast", "fix: ");
  CHECK_EQ(message.find("[emulator]"), message.rfind("[emulator]"));
  jax_aclnn_emulator_fail_next("aclnnMseLoss", 123456);
  CHECK_CONTAINS(SumOfSquares().RunFromHost(), "phase 2 (aclnnMseLoss)", "(123456)");
}

TEST(AFaultIsNeverBlamedOnAnotherThreadsCall) {
  InThreads(4, [](int thread) {
    for (int i = 0; i < 100; ++i) {
      CustomCall call = Copy({thread == 0 ? -1.0f : i});
      CHECK_EQ(call.RunFromHost().empty(), thread != 0);
    }
  });
  CHECK_EQ(jax_aclnn_emulator_violation_count(), 100u);
  jax_aclnn_emulator_clear_records();
}

TEST(ADeviceFaultIsReportedByItsOwnCall) {
  CHECK_CONTAINS(Copy({-1}).RunFromHost(), "aclrtSynchronizeStream returned",
                 "ACL_ERROR_RT_AICORE_EXCEPTION (507015)", "asked to fault");
  CHECK_EQ(jax_aclnn_emulator_violation_count(), 1u);
  jax_aclnn_emulator_clear_records();
  CHECK_EQ(Copy({1}).RunFromHost(), "");
}

TEST(AChipThatLacksTheKernelIsNamedAndLongListsAreAbridged) {
  jax_aclnn_emulator_set_soc("Ascend310P3");
  std::string x = "x:tensors=in0", out = " out:tensors=out0";
  for (int i = 1; i < 24; ++i) x += "+in0", out += "+out" + std::to_string(i);
  CustomCall call("aclnnForeachAcos", x + out, {Array::F32({2})},
                  std::vector<Array>(24, Array::F32({2})));
  call.Text("chips") = "A2 A3 950";
  const std::string message = call.RunFromHost();
  CHECK_CONTAINS(message, "Ascend310P3 probably lacks aclnnForeachAcos", "A2 A3 950",
                 "jax_aclnn.backend(\"xla\")", "float32[2], ... 24 in all)");
  CHECK(message.size() < 800);

  CustomCall unlisted = SumOfSquares();
  unlisted.Text("chips") = "950";
  CHECK_EQ(unlisted.RunFromHost(), "");
}

TEST(Bfloat16IsRefusedUpFrontWhereTheChipLacksIt) {
  const std::pair<const char*, const char*> chips[] = {
      {"Ascend910A", "910"},        {"Ascend910B", "910"},     {"Ascend910ProB", "910"},
      {"Ascend910PremiumA", "910"}, {"Ascend310P3", "310P"},   {"Ascend310B4", "310B"},
      {"Ascend910B2C", "A2"},       {"Ascend910B4-1", "A2"},   {"Ascend910_9391", "A3"},
      {"Ascend950PR_9599", "950"},  {"Ascend910_9599", "950"}, {"Ascend1234", ""}};
  for (const auto& [soc, chip] : chips) {
    Release();
    jax_aclnn_emulator_set_soc(soc);
    const std::string label = chip;
    CHECK_CONTAINS(Describe(), "\"chip\":" + (label.empty() ? "null" : '"' + label + '"'));
    CustomCall call = Copy({1});
    call.operands[0] = Array(XLA_FFI_DataType_BF16, {1}, 2);
    if (label == "910" || label == "310P" || label == "310B") {
      CHECK_CONTAINS(call.RunFromHost(), soc + std::string(" has no bfloat16"),
                     "float16 or float32", "jax_aclnn.backend(\"xla\")");
      CHECK_EQ(Calls("aclrtMalloc"), 0);
    } else {
      CHECK_EQ(call.RunFromHost(), "");
    }
  }
}

TEST(AMissingKernelOrLibraryDisablesOnlyItself) {
  CustomCall missing("aclnnNoSuchKernel", "out:tensor=out0", {}, {Array::F32({})});
  CHECK_CONTAINS(missing.RunFromHost(), "aclnnNoSuchKernel: the kernel is not in",
                 "libcust_opapi.so", "libjax_aclnn_emulator.so", "Ascend910B1");
  setenv("ASCEND_HOME_PATH", "/nonexistent/\xff", 1);
  CustomCall no_cann = SumOfSquares();
  no_cann.Text("library") = "cann";
  CHECK_CONTAINS(no_cann.RunFromHost(), "CANN was not found", "/nonexistent/\\xff", "set_env.sh");
  CHECK_EQ(SumOfSquares().RunFromHost(), "");
}

TEST(NoExceptionReachesXla) {
  CustomCall call("aclnnThrowForTest", "standard:bool=1 out:tensor=out0", {}, {Array::F32({})});
  call.attributes["deterministic"] = true;
  CHECK_CONTAINS(call.RunFromHost(), "aclnnThrowForTest", "thrown by the kernel");
  call.SetArguments("standard:bool=0 out:tensor=out0");
  CHECK_CONTAINS(call.RunFromHost(), "exception of unknown type");
  CHECK_EQ(SumOfSquares().RunFromHost(), "");
  CHECK_CONTAINS(jax_aclnn_emulator_launches(), R"("process_deterministic":0)");
}
