// The runtime on its own: records that are built once, views, results in place, and memory.
#include <thread>

#include "emulator/control.h"
#include "runtime/explain.h"
#include "runtime/runtime.h"
#include "tests/check.h"

using namespace jax_aclnn;

namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int64_t>;

int64_t Calls(const char* function) { return jax_aclnn_emulator_call_count(function); }
int64_t Live(const char* kind) { return jax_aclnn_emulator_live(kind); }

Runtime& Emulator() {
  Runtime& runtime = Runtime::Get("emulator");
  runtime.Initialize();
  return runtime;
}

Stream& TheStream() { return Emulator().DeviceStream(0); }

Tensor In(size_t buffer, Ints shape, Ints strides = {}, int64_t offset = 0) {
  return {buffer, Tensor::kRead, &kFloat32, shape, strides, offset};
}

Tensor Out(size_t buffer, Ints shape, Ints strides = {}, int64_t offset = 0) {
  return {buffer, Tensor::kWrite, &kFloat32, shape, strides, offset};
}

Launch Prepared(Launch launch) {
  Emulator().Prepare(launch);
  return launch;
}

Launch Copy(Tensor from, Tensor to, uint64_t workspace = 0) {
  return Prepared({"aclnnCopyForTest", {{"self", from}, {"workspace", workspace}, {"out", to}}});
}

// Halves the negative elements.
Launch LeakyRelu(Tensor from, Tensor to) {
  const float slope = 0.5;
  return Prepared(
      {"aclnnLeakyRelu", {{"self", from}, {"slope", Scalar(kFloat32, &slope)}, {"out", to}}});
}

// These three are for use inside Stream::Use.
struct DeviceArray {
  explicit DeviceArray(size_t count)
      : memory(TheStream().Allocate(count * sizeof(float))),
        buffer{memory.get(), count * sizeof(float)} {}
  Memory memory;
  Buffer buffer;
};

DeviceArray Upload(const Floats& values) {
  DeviceArray array(values.size());
  TheStream().CopyToDevice(array.buffer, values.data());
  return array;
}

Floats Download(const DeviceArray& array) {
  Floats values(array.buffer.bytes / sizeof(float));
  TheStream().CopyToHost(values.data(), array.buffer);
  return values;
}

// What the last buffer holds after the launch.
Floats Run(const Launch& launch, const std::vector<Floats>& contents) {
  Floats result;
  TheStream().Use([&] {
    std::vector<DeviceArray> arrays;
    std::vector<Buffer> buffers;
    for (const Floats& values : contents)
      buffers.push_back(arrays.emplace_back(Upload(values)).buffer);
    TheStream().Enqueue(launch, buffers);
    result = Download(arrays.back());
  });
  return result;
}

std::string Refusal(const Launch& launch) {
  try {
    Run(launch, {Floats(6), Floats(6)});
  } catch (const Error& error) {
    return Explain(error, launch, "", true);
  }
  return "";
}

}  // namespace

void CheckNothingIsLeft() {
  Emulator().Release();
  jax_aclnn_emulator_check_leaks();
  CHECK_EQ(std::string(jax_aclnn_emulator_violations()), "[]");
}

TEST(AnInputMayBeTransposedSlicedSteppedOrBroadcast) {
  const auto view = [](Tensor from) {
    int64_t count = 1;
    for (const int64_t size : from.shape) count *= size;
    return Run(Copy(from, Out(1, from.shape)), {{0, 1, 2, 3, 4, 5}, Floats(count)});
  };
  CHECK_EQ(view(In(0, {3, 2}, {1, 3})), Floats{0, 3, 1, 4, 2, 5});
  CHECK_EQ(view(In(0, {3}, {}, 3)), Floats{3, 4, 5});
  CHECK_EQ(view(In(0, {2, 2}, {3, 1}, 1)), Floats{1, 2, 4, 5});
  CHECK_EQ(view(In(0, {3}, {2}, 1)), Floats{1, 3, 5});
  CHECK_EQ(view(In(0, {2, 2}, {0, 5})), Floats{0, 5, 0, 5});
  CHECK_EQ(view(In(0, {}, {}, 5)), Floats{5});
}

TEST(AnOutputViewLeavesTheRestOfItsBufferAlone) {
  const std::vector<Floats> contents = {{1, 2}, Floats(6, 9)};
  CHECK_EQ(Run(Copy(In(0, {2}), Out(1, {2}, {3}, 1)), contents), Floats{9, 1, 9, 9, 2, 9});
  CHECK_EQ(Run(Copy(In(0, {2}), Out(1, {2}, {}, 4)), contents), Floats{9, 9, 9, 9, 1, 2});
}

TEST(AResultInPlaceSharesItsInputsDescriptor) {
  CHECK_EQ(Run(LeakyRelu(In(0, {3}), Out(0, {3})), {{-2, 3, -8}}), Floats{-1, 3, -4});
  CHECK_EQ(Calls("aclCreateTensor"), 1);
  CHECK_EQ(Run(LeakyRelu(In(0, {2}, {2}, 1), Out(0, {2}, {2}, 1)), {{-2, -2, -2, -2}}),
           Floats{-2, -1, -2, -1});
  CHECK_EQ(Calls("aclCreateTensor"), 2);
  // Two different views of one buffer are not in place.
  CHECK_EQ(Run(LeakyRelu(In(0, {1}), Out(0, {1}, {}, 16)), {Floats(17, -2)}).back(), -1);
  CHECK_EQ(Calls("aclCreateTensor"), 4);
}

TEST(ABadViewNeverReachesTheKernel) {
  const std::pair<Tensor, const char*> cases[] = {
      {In(0, {7}), "outside its buffer"},
      {In(0, {2, 3}, {}, 1), "outside its buffer"},
      {In(0, {3}, {3}), "outside its buffer"},
      {In(0, {3}, {INT64_MAX}), "outside its buffer"},
      {In(0, {1LL << 40, 1LL << 40}), "outside its buffer"},
      {In(0, {2}, {-1}, 1), "negative"},
      {In(0, {2}, {}, -1), "negative"},
      {In(0, {2, 3}, {1}), "one stride for each axis"},
      {In(2, {1}), "a buffer that was not given"},
      {Out(0, {2}, {0}), "written through a stride of 0"}};
  for (const auto& [tensor, problem] : cases) {
    CHECK_CONTAINS(Refusal(Copy(tensor, Out(1, {6}))), "aclnnCopyForTest: the tensor self",
                   problem);
  }
  CHECK_CONTAINS(Refusal(LeakyRelu(In(0, {3}, {3}, 1), Out(1, {3}))),
                 "self=float32[3] with strides [3] at offset 1, slope=0.5, out=float32[3]");
  CHECK_EQ(Calls("aclCreateTensor"), 0);
}

TEST(DroppedMemoryIsReusedInStreamOrderWithoutAWait) {
  const Launch copy = Copy(In(0, {2}), Out(1, {2}), 4096);
  TheStream().Use([&] {
    DeviceArray x = Upload({3, 4});
    jax_aclnn_emulator_clear_records();
    for (int i = 0; i < 2000; ++i) {
      DeviceArray next(2);
      TheStream().Enqueue(copy, {x.buffer, next.buffer});
      x = std::move(next);
    }
    CHECK_EQ(Live("queued_tasks"), 2000);
    CHECK_EQ(Calls("aclrtMalloc"), 2);  // One more array, and the workspace.
    CHECK_EQ(Calls("aclrtSynchronizeStream") + Calls("aclrtCreateEvent"), 0);
    CHECK_EQ(Download(x), Floats{3, 4});
  });
}

TEST(AnUploadIntoReusedMemoryWaitsForItsLastReader) {
  TheStream().Use([&] {
    DeviceArray x = Upload({1}), y(1);
    TheStream().Enqueue(Copy(In(0, {1}), Out(1, {1})), {x.buffer, y.buffer});
    x.memory.reset();
    CHECK_EQ(Upload({2}).buffer.data, x.buffer.data);
    CHECK_EQ(Download(y), Floats{1});
  });
}

TEST(MemoryIsNotFreedUnderALaunchButIsFreedWithoutAWait) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  std::optional<DeviceArray> y;
  TheStream().Use([&] {
    const DeviceArray x = Upload({7});
    TheStream().Enqueue(Copy(In(0, {1}), Out(1, {1})), {x.buffer, y.emplace(1).buffer});
  });
  CHECK_EQ(Live("allocations"), 2);
  for (int poll = 0; poll < 2; ++poll) TheStream().Use([] {});
  CHECK_EQ(Live("allocations"), 1);
  CHECK_EQ(Calls("aclrtSynchronizeStream") + Live("events"), 0);
  TheStream().Use([&] { CHECK_EQ(Download(*y), Floats{7}); });
}

TEST(AFullDeviceWaitsForDroppedMemory) {
  jax_aclnn_emulator_set_memory(1 << 20);
  TheStream().Use([&] {
    DeviceArray x = Upload(Floats(150'000, 5)), y(1);
    TheStream().Enqueue(Copy(In(0, {1}), Out(1, {1})), {x.buffer, y.buffer});
    x.memory.reset();
    const DeviceArray larger(200'000);
    CHECK_EQ(Calls("aclrtFreeWithDevSync"), 1);
    CHECK_EQ(Download(y), Floats{5});
  });
}

TEST(HeldMemoryOutlivesAReleaseAndAnyThreadMayDropIt) {
  std::optional<DeviceArray> x;
  TheStream().Use([&] { x = Upload({1, 2}); });
  Emulator().Release();
  TheStream().Use([&] { CHECK_EQ(Download(*x), Floats{1, 2}); });
  const int64_t calls = Calls(nullptr);
  std::thread([&] { x.reset(); }).join();
  CHECK_EQ(Calls(nullptr), calls);
  CHECK_EQ(Emulator().idle_bytes(), 512u);
}

TEST(ThreadsShareOneRecord) {
  const Launch launch = LeakyRelu(In(0, {2}, {2}), Out(1, {2}));
  std::vector<std::thread> threads;
  for (const float value : {1, 2, 3, 4}) {
    threads.emplace_back([&, value] {
      for (int i = 0; i < 50; ++i) {
        CHECK_EQ(Run(launch, {{value, 0, -value}, {0, 0}}), Floats{value, -value / 2});
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK_EQ(Live("streams"), 1);
}

TEST(ACaptureIsGivenUpIfAKernelWantsMoreWorkspace) {
  Stream& stream = TheStream();
  stream.Use([&] {
    const DeviceArray from = Upload({1, 2}), to = Upload({0, 0});
    const auto capture = [&](uint64_t wanted) {
      CHECK(stream.MakeRoomForGraph(1, 512));
      return stream.Capture(1, {stream.GraphMemory(512), 512}, [&] {
        stream.Enqueue(Copy(In(0, {2}), Out(1, {2}), wanted), {from.buffer, to.buffer});
      });
    };
    CHECK(capture(513) == nullptr);
    CHECK_EQ(Live("executors"), 0);
    const std::shared_ptr<Graph> graph = capture(512);
    CHECK_EQ(Download(to), Floats{0, 0});
    stream.Replay(*graph);
    CHECK_EQ(Download(to), Floats{1, 2});
  });
}

TEST(GraphsAreBoundedByTheirLaunchesAndByThoseStillRunning) {
  Stream& stream = TheStream();
  stream.Use([&] {
    const auto replay_new = [&](size_t launches) {
      CHECK(stream.MakeRoomForGraph(launches, 0));
      const std::shared_ptr<Graph> graph = stream.Capture(launches, {}, [] {});
      stream.Replay(*graph);
      return graph;
    };
    CHECK(!stream.MakeRoomForGraph(Graphs::kMostLaunches + 1, 0));
    const auto large = replay_new(Graphs::kMostLaunches - 1), small = replay_new(1);
    CHECK(!large->is_dropped);
    replay_new(1);
    CHECK(large->is_dropped && !small->is_dropped);
    while (Live("graphs") < int64_t{2 * Graphs::kMostGraphs}) replay_new(1);
    CHECK(!stream.MakeRoomForGraph(1, 0));
    stream.Synchronize();
    CHECK(stream.MakeRoomForGraph(1, 0));
    CHECK_EQ(Live("graphs"), 1);
  });
}

TEST(AGraphIsDroppedWithTheMemoryThatItFroze) {
  setenv("JAX_ACLNN_POOL_MB", "0", 1);
  Stream& stream = TheStream();
  std::shared_ptr<Graph> graphs[2];
  Memory blocks[2];
  stream.Use([&] {
    for (int i : {0, 1}) {
      blocks[i] = stream.Allocate(8);
      graphs[i] = stream.Capture(1, {}, [] {});
      graphs[i]->blocks = {blocks[i].get()};
    }
  });
  stream.Use([&] { blocks[0].reset(); });
  stream.Use([] {});
  CHECK(graphs[0]->is_dropped && !graphs[1]->is_dropped);
  CHECK_EQ(Live("graphs"), 1);
}

TEST(AWorkspaceTakesWhatTheArenaAndTheGraphsCanSpare) {
  constexpr size_t kMiB = size_t{1} << 20;
  jax_aclnn_emulator_set_memory(9 * kMiB);
  Stream& stream = TheStream();
  const auto fits = [&](size_t arena_bytes, uint64_t workspace_bytes) {
    try {
      stream.Use([&] {
        const DeviceArray from = Upload({1, 2}), to = Upload({0, 0});
        stream.HoldArena(arena_bytes);
        stream.Enqueue(Copy(In(0, {2}), Out(1, {2}), workspace_bytes), {from.buffer, to.buffer});
        CHECK_EQ(Download(to), Floats{1, 2});
      });
    } catch (const Error& error) {
      CHECK_EQ(error.status, acl::kOutOfMemory);
      return false;
    }
    return true;
  };
  stream.Use([&] { stream.GraphMemory(3 * kMiB); });
  CHECK(fits(5 * kMiB, 3 * kMiB));
  CHECK(fits(kMiB, 4 * kMiB));
  CHECK(!fits(kMiB, 6 * kMiB));
  CHECK(fits(kMiB, 6 * kMiB));
  CHECK(!fits(5 * kMiB, 6 * kMiB));
}
