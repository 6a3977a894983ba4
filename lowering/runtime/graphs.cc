#include "runtime/graphs.h"

#include <algorithm>

namespace jax_aclnn {

bool Graphs::MakeRoom(size_t launches) {
  if (launches > kMostLaunches) return false;
  DestroyUnused();
  if (all_.size() >= 2 * kMostGraphs) return false;
  all_.sort([](const auto& a, const auto& b) { return a->last_task > b->last_task; });
  size_t count = 1;
  for (const auto& graph : all_) {
    if (graph->is_dropped) continue;
    launches += graph->launches;
    graph->is_dropped = ++count > kMostGraphs || launches > kMostLaunches;
  }
  DestroyUnused();
  return true;
}

std::shared_ptr<Graph> Graphs::Add(acl::Graph handle, size_t launches) {
  return all_.emplace_back(std::make_shared<Graph>(Graph{handle, launches}));
}

void Graphs::DropAll() {
  for (const auto& graph : all_) graph->is_dropped = true;
}

void Graphs::DropUsersOf(std::vector<void*> freed) {
  if (freed.empty()) return;
  std::sort(freed.begin(), freed.end());
  const auto is_freed = [&](void* block) {
    return std::binary_search(freed.begin(), freed.end(), block);
  };
  for (const auto& graph : all_) {
    graph->is_dropped |= std::any_of(graph->blocks.begin(), graph->blocks.end(), is_freed);
  }
}

void Graphs::DestroyUnused() {
  FirstFailure failure;
  all_.remove_if([&](const std::shared_ptr<Graph>& graph) {
    graph->is_dropped |= graph.use_count() == 1;
    if (!graph->is_dropped || graph->last_task > stream_.finished) return false;
    failure.Try([&] { JAX_ACLNN_CALL(api_, aclmdlRIDestroy, graph->handle); });
    return true;
  });
  failure.Rethrow();
}

}  // namespace jax_aclnn
