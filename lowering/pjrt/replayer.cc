#include "pjrt/replayer.h"

#include <algorithm>
#include <cmath>

#include "pjrt/launcher.h"
#include "runtime/trace.h"

namespace jax_aclnn::pjrt {
namespace {

using Clock = std::chrono::steady_clock;

// As in the arena: 64 spare bytes, and a multiple of 512.
size_t Padded(size_t bytes) { return (bytes + 64 + 511) / 512 * 512; }

}  // namespace

Replayer::Replayer(const Instructions& program)
    : program_(program), is_enabled_(program.layout && program.layout->is_replayed) {
  if (!is_enabled_) return;
  is_result_.resize(program.home_count());
  for (const size_t home : program.layout->results) is_result_[home] = true;
}

bool Replayer::AllAgree(const Rank& rank, uint64_t value) const {
  return program_.groups.empty() || rank.team->Meet(rank.position, rank.team->everyone, value);
}

const Replayer::Captured* Replayer::Prepare(const Rank& rank, Stream& stream,
                                            const std::vector<Buffer>& homes) {
  if (!program_.layout->is_replayed || !AllAgree(rank, is_enabled_) || !is_enabled_) return nullptr;
  ++runs_;
  Binding best = history_.Observe(homes);
  const Captured* found = Find(rank, best, homes);
  if (AllAgree(rank, found ? found->run : 0) && found) return found;
  const bool repeats = history_.NoteMiss(best, homes);
  const bool is_due = repeats && workspace_bytes_[rank.is_deterministic] && CanAffordCapture();
  if (!AllAgree(rank, is_due) || !is_due) return nullptr;
  try {
    return Capture(rank, stream, std::move(best), homes);
  } catch (...) {
    is_enabled_ = false;
    captured_.clear();
    throw CurrentStatus("while capturing",
                        program_.name +
                            ", which from now on runs without replay. JAX_ACLNN_REPLAY=0 turns "
                            "replay off for all programs.");
  }
}

// A graph that copies much more than is needed now is passed over, so that a better one is made.
const Replayer::Captured* Replayer::Find(const Rank& rank, const Binding& best,
                                         const std::vector<Buffer>& homes) {
  captured_.remove_if([](const Captured& each) { return each.graph->is_dropped; });
  const auto found = std::find_if(captured_.begin(), captured_.end(), [&](const Captured& each) {
    return each.is_deterministic == rank.is_deterministic && each.binding.Fits(homes) &&
           each.binding.copied.size() <= best.copied.size() + AddressHistory::kFew;
  });
  if (found == captured_.end()) return nullptr;
  captured_.splice(captured_.begin(), captured_, found);
  return &*found;
}

// Replays pay for captures. Without them there is one more each time that the runs have doubled.
bool Replayer::CanAffordCapture() const {
  constexpr uint64_t kReplaysPerCapture = 16;
  return captures_ < kMostGraphs + replays_ / kReplaysPerCapture + std::ilogb(runs_);
}

const Replayer::Captured* Replayer::Capture(const Rank& rank, Stream& stream, Binding binding,
                                            const std::vector<Buffer>& homes) {
  Captured made{std::move(binding), rank.is_deterministic, rank.run, homes};
  const uint64_t workspace_bytes = *workspace_bytes_[made.is_deterministic];
  size_t bytes = workspace_bytes == 0 ? 0 : Padded(workspace_bytes), used = bytes;
  for (const size_t home : made.binding.copied) bytes += Padded(homes[home].bytes);
  const bool has_room = stream.MakeRoomForGraph(program_.layout->launches, bytes);
  if (!AllAgree(rank, has_room) || !has_room) return nullptr;

  char* const memory = static_cast<char*>(stream.GraphMemory(bytes));
  for (const size_t home : made.binding.copied) {
    made.homes[home].data = memory + used;
    used += Padded(homes[home].bytes);
  }
  // Should the capture get stuck in HCCL, its communicators must go, with none of their calls
  // queued.
  if (!program_.groups.empty()) stream.Synchronize();
  ++captures_;
  made.graph = stream.Capture(program_.layout->launches, {memory, workspace_bytes}, [&] {
    FollowLayout(program_, made.homes, rank, stream, &made.launches);
  });
  if (!AllAgree(rank, made.graph != nullptr) || !made.graph) return nullptr;
  made.graph->blocks = made.binding.frozen;
  if (captured_.size() == kMostGraphs) captured_.pop_back();
  return &captured_.emplace_front(std::move(made));
}

void Replayer::Replay(const Rank& rank, Stream& stream, const Captured& captured,
                      const std::vector<Buffer>& homes) {
  const auto start = Clock::now();
  const auto& donated = program_.donated;
  const auto enqueue = [&] {
    for (const size_t home : captured.binding.copied) {
      if (home >= program_.parameters.size()) continue;
      stream.EnqueueCopyOnDevice(captured.homes[home], homes[home]);
    }
    stream.Replay(*captured.graph);
    for (const size_t home : captured.binding.copied) {
      // An argument that is only passed through may be shared, and so must not be written.
      const bool is_ours = home >= program_.parameters.size() ||
                           std::binary_search(donated.begin(), donated.end(), home);
      if (is_result_[home] && is_ours)
        stream.EnqueueCopyOnDevice(homes[home], captured.homes[home]);
    }
  };
  Noting("while replaying", program_.name,
         [&] { program_.groups.empty() ? enqueue() : rank.team->Commit(enqueue); });
  ++replays_;
  if (IsTracing()) Trace(rank.device, captured, Clock::now() - start);
}

void Replayer::Trace(const Device& device, const Captured& captured,
                     std::chrono::nanoseconds time) const {
  const int64_t count = captured.launches.size();
  for (const auto& [original, workspace_bytes] : captured.launches) {
    Launch launch = *original;
    launch.deterministic |= captured.is_deterministic;
    RecordLaunch(launch, {device.runtime.loader.is_emulator(), device.id, workspace_bytes,
                          time / count, /*replayed=*/true});
  }
}

void Replayer::LaunchEach(const Rank& rank, Stream& stream, const std::vector<Buffer>& homes) {
  std::optional<uint64_t>& known = workspace_bytes_[rank.is_deterministic];
  known = std::max(known.value_or(0), FollowLayout(program_, homes, rank, stream));
}

}  // namespace jax_aclnn::pjrt
