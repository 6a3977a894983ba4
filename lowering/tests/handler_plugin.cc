// The PJRT plugin, called as JAX calls it. A program written by hand stands in for the compiler.
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <map>
#include <memory>

#include "pjrt/api.h"
#include "pjrt/exports.h"
#include "tests/harness.h"

namespace {

namespace pjrt = jax_aclnn::pjrt;

struct Failure {
  std::string message;
};

template <typename Arguments>
pjrt::Status* CallSlot(Arguments& arguments, int slot = Arguments::kSlot) {
  struct Api {
    char head[40];
    pjrt::Status* (*slots[pjrt::kSlotCount])(void*);
  };
  arguments.head.struct_size = sizeof arguments;
  return static_cast<const Api*>(GetPjrtApi())->slots[slot](&arguments);
}

std::string TakeMessage(pjrt::Status* status) {
  if (!status) return "";
  pjrt::Error_Message asked{{}, status, nullptr, 0};
  CallSlot(asked);
  std::string message(asked.message, asked.message_size);
  pjrt::Error_Destroy destroy{{}, status};
  CallSlot(destroy);
  return message;
}

// Returns the arguments with what the plugin wrote into them.
template <typename Arguments>
Arguments Call(Arguments arguments) {
  if (pjrt::Status* status = CallSlot(arguments)) throw Failure{TakeMessage(status)};
  return arguments;
}

template <typename Destroy, typename Object>
std::shared_ptr<Object> Own(Object* object) {
  return {object, [](Object* owned) { Call(Destroy{{}, owned}); }};
}

void Await(pjrt::Event* event) {
  const auto owned = Own<pjrt::Event_Destroy>(event);
  const auto outcome = std::make_shared<std::promise<std::string>>();
  const pjrt::Callback report = [](pjrt::Status* status, void* argument) {
    const std::unique_ptr<std::remove_const_t<decltype(outcome)>> promise(
        static_cast<std::remove_const_t<decltype(outcome)>*>(argument));
    (*promise)->set_value(TakeMessage(status));
  };
  std::future<std::string> message = outcome->get_future();
  Call(pjrt::Event_OnReady{{}, event, report, new auto(outcome)});
  if (const std::string text = message.get(); !text.empty()) throw Failure{text};
}

enum Slots { kArgument, kConstant, kTemporary, kResult };

// In the format of pjrt/executable.cc and executor/program.cc.
struct Bytes {
  Bytes& Words(std::initializer_list<int64_t> words) {
    data.append(reinterpret_cast<const char*>(words.begin()), 8 * words.size());
    return *this;
  }
  Bytes& Text(const std::string& text) {
    Words({static_cast<int64_t>(text.size())}).data += text;
    return *this;
  }
  // Up to the groups, for a program from one vector of two floats to another.
  Bytes& Header(const char* name, std::initializer_list<int64_t> devices, int64_t number = 0) {
    Words({number, /*handlers*/ 0, static_cast<int64_t>(devices.size())}).Words(devices);
    Words({/*are replicas*/ 0}).Text("").Text("").Words({/*checksum*/ 0, 0, 0, 0}).Text("");
    Text("").Words({/*memory*/ 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, /*costs*/ 0}).Text("");
    return Words({1}).Text("float32").Words({1, 2, 1}).Text("float32").Words({1, 2}).Text(name);
  }
  // From the parameters to the results. Slots and allocations have the same numbers.
  Bytes& Memory(const Floats& factors, bool donates = false) {
    donates ? Words({1, 8, /*donated*/ 1, kArgument}) : Words({1, 8, /*donated*/ 0});
    Words({/*constants*/ 1, kConstant}).Text({reinterpret_cast<const char*>(factors.data()), 8});
    Words({2, 512}).Text("the arena").Words({8}).Text("the result").Words({1, kResult});
    return Words({/*results on the host*/ 0, /*allocations there*/ 0});
  }
  Bytes& Assign(int64_t slot, int64_t offset = 0, bool keeps_contents = false) {
    return Words({0, slot, 8, /*slices*/ 1, slot, offset, /*live*/ 0, keeps_contents});
  }
  Bytes& Multiply(int64_t from, int64_t to) {
    Words({/*launch*/ 2}).Text("aclnnMul").Words({3});
    Vector("self", from, false).Vector("other", kConstant, false).Vector("out", to, true);
    Words({/*deterministic*/ 0}).Text("").Text("train.py:12");
    return Words({/*synchronizes*/ 0, /*is reentrant*/ 1, /*takes images*/ 0, /*blocks*/ 0,
                  /*patches*/ 0})
        .Text("layer");
  }
  Bytes& Vector(const char* name, int64_t slot, bool is_output) {
    return Text(name).Words({/*a tensor*/ 6, slot, is_output, ACL_FLOAT, 1, 2, /*strides*/ 0, 0});
  }
  std::string data;
};

// Multiplies a copy of its argument by a constant three times, and then adds 1 on the host.
std::string EveryInstruction() {
  enum Registers { kCounter, kOne, kThree, kFetched };
  Bytes bytes;
  bytes.Header("program", {0}, 1).Words({/*groups*/ 0, /*slots*/ 4, /*registers*/ 4, 0, 1, 3, 0});
  bytes.Memory({2, 3}).Words({/*is replayable*/ 0, /*binaries*/ 0, /*instructions*/ 9});
  bytes.Words({/*share*/ 1, kTemporary, kArgument}).Assign(kTemporary, 0, true);
  bytes.Words({/*jump*/ 6, kCounter, kThree, 6}).Multiply(kTemporary, kTemporary);
  bytes.Words({/*compute*/ 4, kCounter, /*add*/ 1, kCounter, kOne, kOne, 32, 1});
  bytes.Words({/*jump*/ 6, kOne, kOne, 2, /*fetch*/ 5, kFetched, kTemporary, 1})
      .Text("train.py:13");
  bytes.Assign(kResult).Words({/*host operation*/ 7, 0, 1, kTemporary, 1, kResult});
  return bytes.Text("train.py:14").data;
}

// Multiplies by {2, 1} eight times, in the arena. It may be replayed.
std::string Planned(int64_t arena_offset = 0) {
  Bytes bytes;
  bytes.Header("planned", {0}).Words({/*groups*/ 0, /*slots*/ 4, /*registers*/ 0});
  bytes.Memory({2, 1}).Words({/*is replayable*/ 1, /*binaries*/ 0, /*instructions*/ 10});
  bytes.Assign(kTemporary, arena_offset).Assign(kResult);
  for (int i = 0; i < 8; ++i) {
    bytes.Multiply(i == 0 ? kArgument : kTemporary, i == 7 ? kResult : kTemporary);
  }
  return bytes.data;
}

// Four times over, multiplies by {2, 1} and sums over two devices. It may be replayed.
std::string Summed(int64_t first_device, int64_t second_device) {
  Bytes bytes;
  bytes.Header("summed", {first_device, second_device});
  bytes.Words({/*groups*/ 1, 2, 0, 1, /*slots*/ 4, /*registers*/ 0});
  bytes.Memory({2, 1}, /*donates=*/true)
      .Words({/*is replayable*/ 1, /*binaries*/ 0, /*instructions*/ 10});
  bytes.Assign(kTemporary).Assign(kResult);
  for (int i = 0; i < 4; ++i) {
    bytes.Multiply(i == 0 ? kArgument : kResult, kTemporary);
    bytes.Words({/*collective*/ 3}).Text("HcclAllReduce").Words({2});
    bytes.Vector("send", kTemporary, false).Vector("receive", kResult, true);
    bytes.Words({0}).Text("").Text("").Words({0, 0, 0, 0, /*all-reduce*/ 0, /*sum*/ 0});
    bytes.Words({/*groups*/ 2, 0, 0, /*targets*/ 2, -1, -1, /*sources*/ 2, -1, -1}).Text("");
    bytes.Words({/*overlaps*/ 0});
  }
  return bytes.data;
}

void CompileToItself(const char*, bool, const char* code, size_t size, const char*, size_t,
                     void* reply) {
  jax_aclnn_npu_reply(reply, 0, code, size);
}

void AddOne(int64_t, int64_t, void* const* arrays, void* reply) {
  for (int i : {0, 1}) static_cast<float*>(arrays[1])[i] = static_cast<float*>(arrays[0])[i] + 1;
  jax_aclnn_npu_reply(reply, 0, "", 0);
}

class Jax {
 public:
  using Buffer = std::shared_ptr<pjrt::Array>;
  using Executable = std::shared_ptr<pjrt::Executable>;

  Jax() {
    const int64_t version[] = {1, 0, 0};
    jax_aclnn_npu_connect(CompileToItself, AddOne, version, /*ships_arrays=*/true);
    const pjrt::NamedValue options[] = {{{}, "library", 7, pjrt::kString, "emulator", 8},
                                        {{}, "build", 5, pjrt::kString, "test", 4}};
    pjrt::Client_Create create{};
    create.create_options = options;
    create.num_options = 2;
    client_ = Own<pjrt::Client_Destroy>(Call(create).client);
  }
  ~Jax() { jax_aclnn_npu_drain(); }

  Executable Compile(std::string code) const {
    const pjrt::Program program{{}, code.data(), code.size(), "mlir", 4};
    const auto call = Call(pjrt::Client_Compile{{}, client_.get(), &program, "", 0, nullptr});
    return Own<pjrt::LoadedExecutable_Destroy>(call.executable);
  }

  Buffer Put(const Floats& values, int device = 0) const {
    const int64_t length = values.size();
    pjrt::Client_BufferFromHostBuffer call{};
    call.data = values.data();
    call.type = pjrt::kF32;
    call.dims = &length;
    call.num_dims = 1;
    call.memory = Memory(device);
    call = Call(call);
    Await(call.done_with_host_buffer);
    return Own<pjrt::Buffer_Destroy>(call.buffer);
  }

  static Buffer Run(const Executable& executable, const Buffer& argument) {
    pjrt::ExecuteOptions options{};
    pjrt::Array *input = argument.get(), *output = nullptr;
    pjrt::Array **inputs = &input, **outputs = &output;
    Call(pjrt::LoadedExecutable_Execute{
        {}, executable.get(), &options, &inputs, 1, 1, &outputs, nullptr, nullptr});
    return Own<pjrt::Buffer_Destroy>(output);
  }

  // Runs `Summed`, and checks the results of both devices.
  void CheckSum(const Executable& executable, int first_device, int second_device, float x) const {
    const Buffer arguments[] = {Put({x, 1}, first_device), Put({1, x}, second_device)};
    pjrt::ExecuteOptions options{};
    pjrt::Array *input[] = {arguments[0].get(), arguments[1].get()}, *output[2] = {};
    pjrt::Array **inputs[] = {&input[0], &input[1]}, **outputs[] = {&output[0], &output[1]};
    Call(pjrt::LoadedExecutable_Execute{
        {}, executable.get(), &options, inputs, 2, 1, outputs, nullptr, nullptr});
    for (const Buffer& result :
         {Own<pjrt::Buffer_Destroy>(output[0]), Own<pjrt::Buffer_Destroy>(output[1])}) {
      CHECK_EQ(Get(result), Floats{128 * (x + 1), 8 * (x + 1)});
    }
  }

  Buffer Move(const Buffer& buffer, int device) const {
    const auto call = Call(pjrt::Buffer_CopyToMemory{{}, buffer.get(), Memory(device), nullptr});
    return Own<pjrt::Buffer_Destroy>(call.dst_buffer);
  }

  static Floats Get(const Buffer& buffer) {
    Floats values(2);
    Await(Call(pjrt::Buffer_ToHostBuffer{{}, buffer.get(), nullptr, values.data(), 8, {}}).event);
    return values;
  }

  Floats Everything() const { return Get(Move(Run(Compile(EveryInstruction()), Put({1, 2})), 1)); }

 private:
  pjrt::MemorySpace* Memory(int device) const {
    const auto found = Call(pjrt::Client_LookupDevice{{}, client_.get(), device, nullptr});
    return Call(pjrt::Device_DefaultMemory{{}, found.device, nullptr}).memory;
  }

  std::shared_ptr<pjrt::Client> client_;
};

template <typename Body>
std::string MessageOf(Body body) {
  try {
    body();
  } catch (const Failure& failure) {
    return failure.message;
  }
  return "";
}

}  // namespace

TEST(EachCallOfThePluginFails) {
  jax_aclnn_emulator_set_device_count(2);
  int failures = 0;
  for (uint64_t nth = 1;; ++nth) {
    jax_aclnn_emulator_fail_call(nth, 507899);
    const std::string message = MessageOf([] { CHECK_EQ(Jax().Everything(), Floats{9, 55}); });
    if (jax_aclnn_emulator_cancel_failures() == 1) break;
    CHECK_CONTAINS(message, "injected failure", "fix: ");
    if (message.find("aclnnMul:") != message.npos) CHECK_CONTAINS(message, "train.py:12", "self=");
    ++failures;
    CHECK_EQ(Live("descriptors") + Live("executors"), 0);
    CHECK_EQ(Jax().Everything(), Floats{9, 55});
    CheckNothingIsLeft();
  }
  CHECK(failures > 40);
}

TEST(EightThreadsShareAProgramAndItsArgument) {
  jax_aclnn_emulator_set_device_count(2);
  const Jax jax;
  const Jax::Executable program = jax.Compile(EveryInstruction());
  const Jax::Buffer shared = jax.Put({1, 1});
  InThreads(8, [&](int thread) {
    for (int i = 0; i < 20; ++i) {
      CHECK_EQ(Jax::Get(Jax::Run(program, shared)), Floats{9, 28});
      const Jax::Buffer own = jax.Move(Jax::Run(program, jax.Put({0, 1.f * thread})), thread % 2);
      CHECK_EQ(Jax::Get(own), Floats{1, 27.f * thread + 1});
    }
  });
}

TEST(EachCallOfACaptureAndAReplayFails) {
  const auto run_thrice = [](const Jax& jax, const Jax::Executable& program) {
    std::vector<Jax::Buffer> results;
    for (float x : {1, 2, 3}) results.push_back(Jax::Run(program, jax.Put({x, x})));
    for (int i : {0, 1, 2}) CHECK_EQ(Jax::Get(results[i]), Floats{256.f * (i + 1), i + 1.f});
  };
  int survived = 0;
  for (uint64_t nth = 1;; ++nth) {
    {
      const Jax jax;
      const Jax::Executable program = jax.Compile(Planned());
      jax_aclnn_emulator_fail_call(nth, 507899);
      const std::string message = MessageOf([&] { run_thrice(jax, program); });
      if (jax_aclnn_emulator_cancel_failures() == 1) break;
      if (!message.empty()) CHECK_CONTAINS(message, "injected failure", "fix: ");
      survived += message.empty();
      CHECK_EQ(Live("descriptors") + Live("executors"), 0);
      run_thrice(jax, program);
    }
    CheckNothingIsLeft();
  }
  CHECK(survived > 50);  // Those of the capture and the first replay.
}

TEST(ThreadsCaptureWhileOthersWaitAndCopy) {
  const Jax jax;
  const Jax::Executable shared = jax.Compile(Planned());
  InThreads(8, [&](int thread) {
    for (int round = 0; round < 4; ++round) {
      const Jax::Executable own = jax.Compile(Planned());
      for (float i = 0; i < 4; ++i) {
        const Jax::Buffer result = Jax::Run(shared, Jax::Run(own, jax.Put({i, 1.f * thread})));
        CHECK_EQ(Jax::Get(result), Floats{65536 * i, 1.f * thread});
      }
    }
  });
  CHECK(Calls("aclmdlRICaptureBegin") > 32);
}

TEST(TheGraphThatWasReplayedLongestAgoMakesWay) {
  const Jax jax;
  const Jax::Buffer argument = jax.Put({1, 1});
  const auto replays = [&](const Jax::Executable& program) {
    const int64_t launches = Calls("aclnnMul");
    CHECK_EQ(Jax::Get(Jax::Run(program, argument)), Floats{256, 1});
    return Calls("aclnnMul") == launches;
  };
  std::vector<Jax::Executable> programs;
  for (int count = 1; count <= 65; ++count) {
    programs.push_back(jax.Compile(Planned()));
    CHECK(!replays(programs.back()) && !replays(programs.back()) && replays(programs.back()));
    CHECK(replays(programs[0]));
    CHECK_EQ(Live("graphs"), std::min(count, 64));
  }
  CHECK(replays(programs[2]) && !replays(programs[1]));
}

TEST(AGraphOutlivesItsProgramUntilItHasRun) {
  const Jax jax;
  Jax::Executable program = jax.Compile(Planned());
  const Jax::Buffer argument = jax.Put({1, 1});
  Jax::Run(program, argument);
  const Jax::Buffer result = Jax::Run(program, argument);
  program = nullptr;
  jax.Put({0, 0});
  CHECK_EQ(Live("graphs"), 1);
  CHECK_EQ(Calls("aclrtSynchronizeStream"), 0);
  CHECK_EQ(Jax::Get(result), Floats{256, 1});
  jax.Put({0, 0});
  CHECK_EQ(Live("graphs"), 0);
}

TEST(AChipThatCannotCaptureRunsEachLaunch) {
  const Jax jax;
  const Jax::Executable program = jax.Compile(Planned());
  jax_aclnn_emulator_fail_next("aclmdlRICaptureBegin", 207000);
  for (int i = 0; i < 4; ++i)
    CHECK_EQ(Jax::Get(Jax::Run(program, jax.Put({1, 1}))), Floats{256, 1});
  CHECK_EQ(Calls("aclmdlRICaptureBegin"), 1);
  CHECK_EQ(Calls("aclnnMul"), 32);
}

TEST(ASliceOutsideItsAllocationIsRefused) {
  const Jax jax;
  const auto run = [&](int64_t offset) { Jax::Run(jax.Compile(Planned(offset)), jax.Put({1, 1})); };
  CHECK_EQ(MessageOf([&] { run(448); }), "");
  CHECK_CONTAINS(MessageOf([&] { run(512); }), "do not match");
}

TEST(RunningAProgramOnlyEnqueuesIt) {
  Bytes bytes;
  bytes.Header("product", {0}).Words({/*groups*/ 0, /*slots*/ 4, /*registers*/ 0}).Memory({2, 3});
  bytes.Words({/*is replayable*/ 0, /*binaries*/ 0, /*instructions*/ 2}).Assign(kResult);
  const Jax jax;
  const Jax::Executable program = jax.Compile(bytes.Multiply(kArgument, kResult).data);
  const Jax::Buffer result = Jax::Run(program, Jax::Run(program, jax.Put({2, 3})));
  CHECK_EQ(Live("queued_tasks"), 3);
  CHECK_EQ(Calls("aclrtSynchronizeStream"), 0);
  CHECK_EQ(Calls("aclrtMalloc"), 5);               // Three arrays, the constant and the arena.
  CHECK_EQ(Calls("aclnnMulGetWorkspaceSize"), 3);  // Only the first run is rehearsed.
  CHECK_EQ(Jax::Get(result), Floats{8, 27});
}

TEST(ADeletedOrMisfittingArgumentIsRefused) {
  const Jax jax;
  const Jax::Executable program = jax.Compile(EveryInstruction());
  const Jax::Buffer deleted = jax.Put({1, 2});
  Call(pjrt::Buffer_Delete{{}, deleted.get()});
  CHECK_CONTAINS(MessageOf([&] { Jax::Run(program, deleted); }), "deleted or donated");
  CHECK_CONTAINS(MessageOf([&] { Jax::Get(deleted); }), "deleted or donated");
  CHECK_CONTAINS(MessageOf([&] { Jax::Run(program, jax.Put({1})); }), "compiled for [2]");
}

TEST(AProgramThatEndsEarlyIsRefused) {
  const Jax jax;
  for (const std::string& whole : {EveryInstruction(), Planned()}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      CHECK_CONTAINS(MessageOf([&] { jax.Compile(whole.substr(0, size)); }), "do not match");
    }
  }
}

TEST(NoSlotOfThePluginIsNull) {
  const auto* slots = static_cast<void* const*>(GetPjrtApi()) + 5;
  for (int slot = 0; slot < pjrt::kSlotCount; ++slot) CHECK(slots[slot] != nullptr);
  pjrt::Plugin_Initialize arguments{};
  CHECK_CONTAINS(TakeMessage(CallSlot(arguments, pjrt::kSlotCount - 1)), "does not support");
}

// A device that is lost stays so, and each attempt therefore has a process of its own.
TEST(EachCallOnTwoDevicesFails) {
  enum Outcome { kNoCallLeft = 10, kUnnoticed, kRaised, kLost };
  const auto attempt = [](uint64_t nth) {
    jax_aclnn_emulator_set_device_count(2);
    std::string message;
    {
      const Jax jax;
      const Jax::Executable program = jax.Compile(Summed(1, 0));
      const auto run_thrice = [&] {
        for (float x : {1, 2, 3}) jax.CheckSum(program, 1, 0, x);
      };
      jax_aclnn_emulator_fail_call(nth, 507899);
      message = MessageOf(run_thrice);
      jax_aclnn_npu_drain();
      if (jax_aclnn_emulator_cancel_failures() == 1) return kNoCallLeft;
      if (!message.empty()) CHECK_CONTAINS(message, "injected failure");
      if (const std::string next = MessageOf(run_thrice); !next.empty()) {
        CHECK_CONTAINS(next, "injected failure", "restart the process");
        CHECK_EQ(std::string(jax_aclnn_emulator_violations()), "[]");
        return kLost;
      }
    }
    CheckNothingIsLeft();
    return message.empty() ? kUnnoticed : kRaised;
  };
  std::map<int, int> counts;
  for (uint64_t nth = 1; counts[kNoCallLeft] == 0;) {
    // Several at once, since some only wait for a thread that is stuck.
    for (const uint64_t end = nth + 16; nth < end; ++nth) {
      if (fork() == 0) _exit(attempt(nth));
    }
    for (int status = 0; wait(&status) > 0; ++counts[WEXITSTATUS(status)]) {
      CHECK(WIFEXITED(status) && WEXITSTATUS(status) >= kNoCallLeft &&
            WEXITSTATUS(status) <= kLost);
    }
  }
  CHECK(counts[kUnnoticed] > 50 && counts[kRaised] > 100 && counts[kLost] >= 8);
}

TEST(ThreadsRunCollectivesOnOverlappingDevices) {
  jax_aclnn_emulator_set_device_count(3);
  const Jax jax;
  InThreads(6, [&](int thread) {
    const int first = thread % 3, second = (first + 1 + thread / 3) % 3;
    const Jax::Executable program = jax.Compile(Summed(first, second));
    for (float x = 0; x < 10; ++x) jax.CheckSum(program, first, second, x);
  });
  CHECK_EQ(Calls("HcclGetRootInfo"), 6);
}
