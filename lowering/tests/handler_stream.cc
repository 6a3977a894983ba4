// The stream handler, on a stand-in for an NPU plugin.
#include <random>

#include "tests/harness.h"

namespace {

void CheckNoCopyOrWait() {
  const std::string calls = jax_aclnn_emulator_call_counts();
  for (const char* forbidden : {"Memcpy", "Sync", "aclInit", "aclrtCreateStream"}) {
    CHECK_EQ(calls.find(forbidden) == calls.npos ? "" : calls, "");
  }
}

void CheckCopiesAll(Plugin& plugin, std::vector<CustomCall>& calls) {
  plugin.Wait();
  for (CustomCall& call : calls) CHECK_EQ(call.results[0].floats(), call.operands[0].floats());
}

}  // namespace

TEST(TheStreamHandlerOnlyEnqueues) {
  Plugin plugin;
  CustomCall call = SumOfSquares();
  call.attributes["device"] = int64_t{7};  // For the host handler only.
  plugin.Place(call);
  jax_aclnn_emulator_clear_records();
  for (int i = 0; i < 5; ++i) CHECK_EQ(call.RunOnStream(), "");
  CheckNoCopyOrWait();
  CHECK_EQ(Calls("aclrtMalloc"), 1);
  CHECK_EQ(Live("queued_tasks"), 5);
  CHECK_EQ(call.results[0].floats(), Floats{0});
  plugin.Wait();
  CHECK_EQ(call.results[0].floats(), Floats{30});
}

TEST(AnOutgrownWorkspaceOutlivesItsWork) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  Plugin plugin;
  std::vector<CustomCall> calls;
  for (int i = 0; i < 12; ++i) plugin.Place(calls.emplace_back(Copy({1.0f * i + 1}, 512 << i)));
  const int64_t plugin_allocations = Live("allocations");
  jax_aclnn_emulator_clear_records();
  for (CustomCall& call : calls) CHECK_EQ(call.RunOnStream(), "");
  CheckNoCopyOrWait();
  CheckCopiesAll(plugin, calls);

  // An event tells the handler how far the stream has got, a call later.
  for (int i = 0; i < 2; ++i) {
    CHECK_EQ(calls[0].RunOnStream(), "");
    plugin.Wait();
  }
  CHECK(Live("allocations") <= plugin_allocations + 1);
  CHECK(Live("events") <= 1);
}

TEST(ReleaseWaitsForTheWorkThatUsesAWorkspace) {
  Plugin plugin;
  std::vector<CustomCall> calls = {Copy({1}, 512), Copy({2}, 4096)};
  for (CustomCall& call : calls) {
    plugin.Place(call);
    CHECK_EQ(call.RunOnStream(), "");
  }
  Release();
  CHECK_EQ(Live("allocations"), 4);
  CheckCopiesAll(plugin, calls);
}

TEST(EachStreamHasItsOwnWorkspace) {
  Plugin first, second;
  CustomCall a = SumOfSquares(), b = SumOfSquares();
  first.Place(a);
  second.Place(b);
  const int64_t plugin_allocations = Live("allocations");
  CHECK_EQ(a.RunOnStream(), "");
  first.Wait();
  CHECK_EQ(b.RunOnStream(), "");
  CHECK_EQ(Live("allocations"), plugin_allocations + 2);
}

TEST(ThreadsWithNoDeviceShareStreamsOnTwoDevices) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  jax_aclnn_emulator_set_device_count(2);
  Plugin plugins[] = {Plugin(0), Plugin(1)};
  std::vector<CustomCall> calls[2];
  std::mt19937 random(1);
  for (int i = 0; i < 240; ++i) {
    plugins[i % 2].Place(calls[i % 2].emplace_back(Copy({1.0f + i}, random() % (1000 * i + 1))));
  }
  InThreads(6, [&](int thread) {
    for (int i = thread; i < 120; i += 6) {
      for (auto& of_device : calls) CHECK_EQ(of_device[i].RunOnStream(), "");
    }
  });
  for (int device : {0, 1}) CheckCopiesAll(plugins[device], calls[device]);
}

TEST(ThePluginsOwnContextIsUsed) {
  Plugin plugin(0, /*own_context=*/true);
  std::vector<CustomCall> calls = {Copy({5}, 512)};
  calls[0].attributes["deterministic"] = true;
  plugin.Place(calls[0]);
  CHECK_EQ(calls[0].RunOnStream(), "");
  CHECK_EQ(Calls("aclrtSetDevice"), 0);
  CHECK_CONTAINS(jax_aclnn_emulator_launches(), R"("context_deterministic":1)");
  CheckCopiesAll(plugin, calls);
}

TEST(TheStreamHandlerRefusesWhatItCannotDoInPlace) {
  Plugin plugin;
  CustomCall call("aclnnHardshrink", "self:tensor=in0 lambd:scalar=in1 out:tensor=out0",
                  {Array::F32({16}), Array::F32({})}, {Array::F32({16})});
  plugin.Place(call);
  CHECK_CONTAINS(call.RunOnStream(), "the scalar lambd is in device memory", "static_argnames");
  call.SetArguments("self:tensor=in0 many:scalars=f32:1+in1 out:tensor=out0");
  CHECK_CONTAINS(call.RunOnStream(), "the scalar many is in device memory");
  call.SetArguments("self:tensor=in0 lambd:scalar=f32:1 out:tensor=out0");
  call.operands[0].device = static_cast<char*>(call.operands[0].device) + 16;
  CHECK_CONTAINS(call.RunOnStream(), "not aligned to 32 bytes");
}
