#include "executor/handshake.h"

#include "runtime/runtime.h"
#include "runtime/trace.h"

namespace jax_aclnn::executor {
namespace {

constexpr uint64_t kDeclined = 0;
constexpr size_t kWordBytes = sizeof(uint64_t);

// The device's own word, and where it gathers those of all.
std::pair<Buffer, Buffer> Words(const Rank& rank) {
  const size_t bytes = kWordBytes * rank.joint->everyone.size();
  char* const data =
      static_cast<char*>(rank.job->Reserve(rank.device, Padded(kWordBytes) + bytes).data);
  return {{data, kWordBytes}, {data + Padded(kWordBytes), bytes}};
}

std::vector<uint64_t> Gather(const Rank& rank, uint64_t word) {
  const Untraced untraced;
  const Group& everyone = rank.joint->everyone;
  const std::pair<Buffer, Buffer> memory = Words(rank);
  Stream& stream = rank.device.stream;
  stream.CopyToDevice(memory.first, &word);
  stream.EnqueueTask([&](acl::Stream handle) {
    JAX_ACLNN_CALL_HCCL(rank.device.runtime.communicators.hccl, HcclAllGather, memory.first.data,
                        memory.second.data, 1, hccl::kInt64,
                        rank.communicators.back()[RankOf(rank.position, everyone)], handle);
  });
  std::vector<uint64_t> words(everyone.size());
  stream.CopyToHost(words.data(), memory.second);
  return words;
}

}  // namespace

void PrepareCollectives(const Rank& rank, bool is_deterministic) {
  Communicators& communicators = rank.device.runtime.communicators;
  communicators.SetDeterministic(is_deterministic);
  if (!rank.joint) return;
  // Otherwise the stream would go on after a fault, and send bad values to another process.
  rank.device.stream.StopAtFaults(communicators.hccl.api().aclrtSetStreamFailureMode,
                                  hccl::kStopOnFailure);
  Words(rank);  // So that even a device that turns out to be full can decline.
}

void ShakeHands(const Rank& rank) {
  rank.team->Meet(rank.position, rank.team->everyone, 0);
  if (!rank.joint) return;
  const uint64_t own = std::hash<std::string>()(rank.joint->fingerprint) | 1;  // Never kDeclined.
  std::vector<uint64_t> words;
  rank.team->Commit(Team::kDevices, [&] { words = Gather(rank, own); });
  const bool agreed = words == std::vector(words.size(), own);
  rank.joint->stage = agreed ? JointRun::kStarted : JointRun::kRefused;
  if (!agreed) throw Failure(kFailedPrecondition, "The processes did not agree to start.");
}

void Decline(const Rank& rank) {
  TurnRange turns;
  rank.team->Commit(Team::kDevices,
                    [&] { rank.device.Use(turns, [&] { Gather(rank, kDeclined); }); });
}

}  // namespace jax_aclnn::executor
