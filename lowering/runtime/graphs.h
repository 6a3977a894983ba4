// The graphs that were captured on one stream. Each holds some of the device's 1,984 streams, which
// the whole process shares, so only so many are kept.
#pragma once

#include <list>
#include <memory>

#include "runtime/stream.h"

namespace jax_aclnn {

struct GraphSize {
  // A graph takes another stream for about every 2,000 tasks, and a launch may be several. HCCL
  // adds streams of its own, of which users have counted up to 15 for a communicator.
  size_t streams() const { return 1 + launches / 500 + 15 * communicators + sides; }

  size_t launches, communicators = 0, sides = 0;
  bool is_stretch = false;  // One step of a loop may be many of those, so only their streams count.
};

// Any thread may let go of one at any time. It is destroyed later, when no replay is running.
struct Graph {
  Graph(GraphSize size, std::vector<void*> frozen) : size(size), frozen(std::move(frozen)) {}

  const GraphSize size;
  const std::vector<void*> frozen;  // The arrays whose addresses it uses.
  acl::Graph handle = nullptr;
  std::atomic<uint64_t> last_task{0};   // Its latest replay, counted as Progress does.
  std::atomic<bool> is_dropped{false};  // If so, it must not be replayed again.
};

// Only the thread that uses the stream may call it, except for the last function.
class Graphs {
 public:
  static constexpr size_t kMostGraphs = 64, kMostStreams = 512;

  Graphs(SharedByStreams& shared, Stream& stream) : shared_(shared), stream_(stream) {}

  // Drops those that were replayed longest ago, until one more fits. False if it never will, or
  // if too many that were dropped may still be running.
  bool MakeRoom(GraphSize size);
  // As Stream::Capture.
  std::shared_ptr<Graph> Capture(GraphSize size, std::vector<void*> frozen,
                                 const std::function<void()>& body);
  void Replay(Graph& graph);
  void DropAll(const Graph* except = nullptr);
  // Drops those whose memory went back to CANN, even if the same address comes back later. Then
  // destroys those that were dropped or let go of, and are not running. It never waits.
  void Tidy();
  // They must go before their communicators, or destroying those may hang. None may be running.
  void DestroyThoseWithCollectives();

 private:
  void DestroyUnused();

  SharedByStreams& shared_;
  Stream& stream_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Graph>> all_;
};

}  // namespace jax_aclnn
