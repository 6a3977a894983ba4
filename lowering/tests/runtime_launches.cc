// The runtime on its own: records that are built once, views, results in place, and memory.
#include <thread>

#include "emulator/acl.h"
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

Device& TheDevice() { return Emulator().OpenDevice(0); }
Stream& TheStream() { return TheDevice().stream; }

void UseDevice(const std::function<void()>& body) {
  TurnRange turns;
  TheDevice().Use(turns, body);
}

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

template <typename Action>
int StatusOf(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.status;
  }
  return 0;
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
    CHECK_EQ(Calls("aclrtSynchronizeStream"), 1);
    CHECK_EQ(Download(y), Floats{5});
  });
}

TEST(AFaultThatAFullDeviceWaitsForIsHeldAgainstItsTurn) {
  jax_aclnn_emulator_set_memory(1 << 20);
  jax_aclnn_emulator_fault_next("aclnnCopyForTest", 0);
  TurnRange faulty;
  TheDevice().Use(faulty, [&] {
    const DeviceArray x = Upload(Floats(150'000, 5)), y(1);
    TheStream().Enqueue(Copy(In(0, {1}), Out(1, {1})), {x.buffer, y.buffer});
  });
  CHECK_EQ(StatusOf([] { UseDevice([] { DeviceArray(200'000); }); }), 507015);
  CHECK_EQ(StatusOf([&] { TheDevice().Await(faulty); }), 507015);
  UseDevice([] { DeviceArray(200'000); });
}

TEST(AKernelThatWaitsForTheStreamDoesNotSwallowAnEarlierFault) {
  Launch waits = Prepared({"aclnnWaitForTest", {{"out", Out(0, {1})}}});
  waits.synchronizes = true;
  jax_aclnn_emulator_fault_next("aclnnCopyForTest", 0);
  TurnRange faulty;
  std::optional<DeviceArray> x, y;
  TheDevice().Use(faulty, [&] {
    TheStream().Enqueue(Copy(In(0, {1}), Out(1, {1})), {x.emplace(1).buffer, y.emplace(1).buffer});
  });
  const auto launch = [&] { UseDevice([&] { TheStream().Enqueue(waits, {x->buffer}); }); };
  CHECK_EQ(StatusOf(launch), 507015);
  CHECK_EQ(StatusOf([&] { TheDevice().Await(faulty); }), 507015);
  CHECK_EQ(StatusOf(launch), 0);
}

TEST(BesideTorchNpuAFaultIsForGoodAndTheErrorSaysSo) {
  TheStream().Use([] {
    TheStream().EnqueueTask([](acl::Stream stream) { aclrtSetStreamFailureMode(stream, 1); });
  });
  jax_aclnn_emulator_fault_next("aclnnCopyForTest", 0);
  for (int call = 0; call < 2; ++call) {
    CHECK_CONTAINS(Refusal(Copy(In(0, {1}), Out(1, {1}))), "507015", "restart the process");
  }
  CHECK_EQ(Calls("aclrtCreateStreamWithConfig"), 1);
  std::fflush(nullptr);
  std::_Exit(0);  // Nothing can be released.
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

TEST(ACaptureFailsIfAKernelWantsMoreWorkspace) {
  Device& device = TheDevice();
  UseDevice([&] {
    const DeviceArray from = Upload({1, 2}), to = Upload({0, 0}), workspace(128);
    std::shared_ptr<Graph> graph;
    const auto capture = [&](uint64_t wanted) {
      graph = device.graphs.Capture({1}, {}, [&] {
        device.stream.Enqueue(Copy(In(0, {2}), Out(1, {2}), wanted), {from.buffer, to.buffer},
                              workspace.buffer);
      });
    };
    StatusOf([&] { capture(513); });
    CHECK(graph == nullptr && Live("executors") == 0);
    capture(512);
    CHECK_EQ(Download(to), Floats{0, 0});
    device.graphs.Replay(*graph);
    CHECK_EQ(Download(to), Floats{1, 2});
  });
}

TEST(GraphsAreBoundedByTheirStreamsAndByThoseStillRunning) {
  Graphs& graphs = TheDevice().graphs;
  UseDevice([&] {
    const auto replay_new = [&](GraphSize size) {
      CHECK(graphs.MakeRoom(size));
      const std::shared_ptr<Graph> graph = graphs.Capture(size, {}, [] {});
      graphs.Replay(*graph);
      return graph;
    };
    CHECK(!graphs.MakeRoom({256'000}) && !graphs.MakeRoom({1, 35}));
    const auto large = replay_new({247'500, 1}), small = replay_new({1});
    CHECK(!large->is_dropped);
    replay_new({1});
    CHECK(large->is_dropped && !small->is_dropped);
    while (Live("graphs") < int64_t{2 * Graphs::kMostGraphs}) replay_new({1});
    CHECK(!graphs.MakeRoom({1}));
    TheStream().Synchronize();
    CHECK(graphs.MakeRoom({1}));
    CHECK_EQ(Live("graphs"), 1);
  });
}

TEST(AGraphIsDroppedWithTheSegmentThatItFroze) {
  setenv("JAX_ACLNN_POOL_MB", "8", 1);
  std::shared_ptr<Graph> graphs[2];
  Memory first, second, small;
  UseDevice([&] {
    first = TheStream().Allocate(1 << 20), second = TheStream().Allocate(1 << 20);
    small = TheStream().Allocate(8);
    graphs[0] = TheDevice().graphs.Capture({1}, {second.get()}, [] {});
    graphs[1] = TheDevice().graphs.Capture({1}, {small.get()}, [] {});
  });
  CHECK_EQ(Live("allocations"), 2);
  for (Memory* block : {&second, &first}) {
    CHECK(!graphs[0]->is_dropped);
    block->reset();
    UseDevice([] { TheStream().TrimPool(0); });
  }
  CHECK(graphs[0]->is_dropped && !graphs[1]->is_dropped);
  CHECK_EQ(Live("graphs"), 1);
}

TEST(ScratchMakesWayUnlessARunHoldsIt) {
  constexpr size_t kMiB = size_t{1} << 20;
  jax_aclnn_emulator_set_memory(100 * kMiB);
  Device& device = TheDevice();
  UseDevice([&] {
    device.TakeScratch(Device::kReplaySlots, 30 * kMiB);
    const Allocation arena = device.TakeScratch(Device::kArena, 50 * kMiB);
    CHECK(device.TakeScratch(Device::kArena, kMiB)->data != arena->data);
    CHECK_EQ(StatusOf([&] { device.TakeScratch(Device::kWorkspace, 40 * kMiB); }), 0);
    CHECK_EQ(StatusOf([&] { device.Allocate(60 * kMiB); }), acl::kOutOfMemory);
  });
  UseDevice([&] { device.Allocate(90 * kMiB); });
}

TEST(ASmallArrayTakesWhatASegmentHasLeftOnlyOnAFullDevice) {
  jax_aclnn_emulator_set_memory((18 << 20) + 1024);
  UseDevice([] {
    const DeviceArray large(1 << 18), first(1);
    CHECK_EQ(Live("allocations"), 2);
    const DeviceArray second(1000);
    CHECK_EQ(Live("allocations"), 2);
  });
}

TEST(PinnedBlocksOfOneSizeMakeWayForAnother) {
  const std::vector<char> data(Staging::kLargestBlock);
  UseDevice([&] {
    const Memory memory = TheStream().Allocate(data.size());
    const auto upload = [&](size_t bytes) {
      TheDevice().staging.Upload({memory.get(), bytes}, data.data());
    };
    for (int i = 0; i < 5; ++i) upload(data.size());
    CHECK(Calls("aclrtMallocHost") == 4 && Calls("aclrtMemcpy") == 1);
    upload(data.size());
    upload(8);
    CHECK(Calls("aclrtMallocHost") == 5 && Calls("aclrtFreeHost") == 1);
  });
}

// The first device's queue is full behind a collective, so its phase 2 cannot return.
TEST(ADeviceWhoseQueueIsFullHoldsUpNoReentrantLaunchOnAnother) {
  jax_aclnn_emulator_set_device_count(2);
  jax_aclnn_emulator_set_patience(20'000);
  Launch launch = LeakyRelu(In(0, {1}), Out(0, {1}));
  launch.is_reentrant = true;
  Hccl& hccl = Emulator().communicators.hccl;
  hccl::RootInfo root;
  TheStream().Use([&] { JAX_ACLNN_CALL_HCCL(hccl, HcclGetRootInfo, &root); });
  const auto take_part = [&](int rank) {
    Stream& stream = Emulator().OpenDevice(rank).stream;
    stream.Use([&] {
      hccl::Communicator communicator;
      JAX_ACLNN_CALL_HCCL(hccl, HcclCommInitRootInfo, 2, &root, rank, &communicator);
      const Memory x = stream.Allocate(4);
      const auto sum = [&](acl::Stream on) {
        JAX_ACLNN_CALL_HCCL(hccl, HcclAllReduce, x.get(), x.get(), 1, hccl::kFloat, hccl::kSum,
                            communicator, on);
      };
      stream.EnqueueTask(sum);
      stream.Synchronize();
      if (rank == 0) stream.EnqueueTask(sum);
      while (rank == 1 && Calls("aclnnLeakyRelu") < 2048) std::this_thread::yield();
      for (int i = 0; i < (rank == 0 ? 2048 : 1); ++i) stream.Enqueue(launch, {{x.get(), 4}});
      if (rank == 1) stream.EnqueueTask(sum);
      stream.Synchronize();
      JAX_ACLNN_CALL_HCCL(hccl, HcclCommDestroy, communicator);
    });
  };
  std::thread other(take_part, 1);
  take_part(0);
  other.join();
}
