// The graphs that were captured on one stream. Each holds some of the device's 1,984 streams, which
// the whole process shares, so only so many are kept.
#pragma once

#include <list>
#include <memory>

#include "runtime/pool.h"

namespace jax_aclnn {

// Any thread may let go of one at any time. It is destroyed later, when no replay is running.
struct Graph {
  acl::Graph handle;
  size_t launches;
  std::vector<void*> blocks = {};  // The arrays whose addresses it has frozen.
  uint64_t last_task = 0;          // Its latest replay, counted as Progress does.
  bool is_dropped = false;         // If so, it must not be replayed again.
};

// Only the thread that uses the stream may call it.
class Graphs {
 public:
  static constexpr size_t kMostGraphs = 64;
  // A graph takes another stream for about every 2,000 tasks, and a launch may be several.
  static constexpr size_t kMostLaunches = 200'000;

  Graphs(const acl::Api& api, const Progress& stream) : api_(api), stream_(stream) {}

  // Drops those that were replayed longest ago, until one more fits. False if it never will, or
  // if too many that were dropped may still be running.
  bool MakeRoom(size_t launches);
  std::shared_ptr<Graph> Add(acl::Graph handle, size_t launches);
  void DropAll();
  // CANN wants a graph's memory to stay allocated, even if the same address comes back later.
  void DropUsersOf(std::vector<void*> freed);
  // Destroys those that were dropped or let go of, and are not running. It never waits.
  void DestroyUnused();

 private:
  const acl::Api& api_;
  const Progress& stream_;
  std::list<std::shared_ptr<Graph>> all_;
};

}  // namespace jax_aclnn
