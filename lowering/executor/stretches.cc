#include "executor/stretches.h"

#include <algorithm>
#include <cmath>

#include "executor/replayer.h"
#include "runtime/trace.h"

namespace jax_aclnn::executor {
namespace {

// A graph goes when so many runs have passed it over, as they do if its arrays have moved.
constexpr uint64_t kRunsKept = 4;
constexpr size_t kMissesKept = 4096;
constexpr uint64_t kReplaysPerCapture = 4;

template <typename Item>
size_t HashOf(const std::vector<Item>& items) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)});
}

}  // namespace

size_t StretchReplayer::Hash::operator()(const Stretch& stretch) const {
  return HashOf(stretch.launches) ^ HashOf(stretch.addresses) ^ HashOf(stretch.numbers);
}

void StretchReplayer::NotePlaces(const std::vector<Buffer>& allocations) {
  was_new_.resize(allocations.size());
  for (size_t i = 0; i < allocations.size(); ++i) {
    const auto is_same = [&](const auto& earlier) {
      return earlier[i].data == allocations[i].data;
    };
    (was_new_[i] <<= 1)[0] = std::none_of(places_.begin(), places_.end(), is_same);
  }
  if (places_.size() == kRunsKept) places_.pop_front();
  places_.push_back(allocations);
}

// A state that is not donated takes turns in up to three places.
bool StretchReplayer::Wanders(size_t allocation) const { return was_new_[allocation].count() > 3; }

bool StretchReplayer::BeginRun(const std::vector<Buffer>& allocations) {
  if (!program_.has_stretches) return false;
  ++runs_;
  if (program_.is_all_stretches) NotePlaces(allocations);
  for (auto each = captured_.begin(); each != captured_.end();) {
    const bool is_kept = may_replay_ && runs_ - each->second.last_run <= kRunsKept;
    each = is_kept ? std::next(each) : captured_.erase(each);
  }
  device_.graphs.Tidy();
  return may_replay_;
}

bool StretchReplayer::Replay(const Stretch& stretch, const Enqueue& enqueue) {
  Captured* const captured = may_replay_ ? FindOrCapture(stretch, enqueue) : nullptr;
  if (!captured) return false;
  const auto start = std::chrono::steady_clock::now();
  std::optional<Failure> failure;
  Noting("while replaying", program_.name, [&] {
    failure = TryToStart(device_, *captured->graph, captured->graph->last_task == 0);
    if (failure) device_.stream.Synchronize();  // Which fails too, if the trouble was the stream's.
  });
  if (failure) {
    GiveUpReplay(program_, may_replay_, *failure);
    return false;
  }
  ++replays_;
  captured->last_run = runs_;
  if (IsTracing()) TraceReplay(device_, captured->launches, stretch.is_deterministic, start);
  return true;
}

StretchReplayer::Captured* StretchReplayer::FindOrCapture(const Stretch& stretch,
                                                          const Enqueue& enqueue) {
  if (const auto found = captured_.find(stretch); found != captured_.end()) {
    if (!found->second.graph->is_dropped) return &found->second;
    captured_.erase(found);
  }
  GraphSize size{stretch.launches.size()};
  size.is_stretch = true;
  if (!IsDue(stretch) || !device_.graphs.MakeRoom(size)) return nullptr;
  ++captures_;
  Captured made;
  try {
    made.graph = device_.graphs.Capture(size, stretch.addresses, [&] { enqueue(&made.launches); });
  } catch (...) {
    GiveUpReplay(program_, may_replay_, CurrentFailure("while capturing on", device_.name));
    return nullptr;
  }
  return &(captured_[stretch] = std::move(made));
}

// Beyond the first captures, replays pay for more. So does time, lest they be used up for good.
bool StretchReplayer::IsDue(const Stretch& stretch) {
  if (missed_.size() == kMissesKept) missed_.clear();
  const bool repeats = !missed_.insert(Hash()(stretch)).second;
  const uint64_t allowed = kMostGraphs + replays_ / kReplaysPerCapture + std::ilogb(++misses_);
  return repeats && captures_ < allowed && captured_.size() < kMostGraphs &&
         device_.MayKeepScratch(0) && !device_.runtime.is_shut_down();
}

}  // namespace jax_aclnn::executor
