#include "runtime/graphs.h"

#include <algorithm>

#include "cann/context.h"

namespace jax_aclnn {

bool Graphs::MakeRoom(GraphSize size) {
  std::lock_guard lock(mutex_);
  DestroyUnused();
  const size_t counted = std::count_if(all_.begin(), all_.end(), [](const auto& graph) {
    return !graph->size.is_stretch || graph->is_dropped;
  });
  if (size.streams() > kMostStreams || counted >= 2 * kMostGraphs) return false;
  all_.sort([](const auto& a, const auto& b) { return a->last_task > b->last_task; });
  size_t count = !size.is_stretch, streams = size.streams();
  for (const auto& graph : all_) {
    if (graph->is_dropped) continue;
    streams += graph->size.streams();
    graph->is_dropped =
        (!graph->size.is_stretch && ++count > kMostGraphs) || streams > kMostStreams;
  }
  DestroyUnused();
  return true;
}

std::shared_ptr<Graph> Graphs::Capture(GraphSize size, std::vector<void*> frozen,
                                       const std::function<void()>& body) {
  const auto graph = std::make_shared<Graph>(size, std::move(frozen));
  Cleanup keep([&] {
    std::lock_guard lock(mutex_);
    if (graph->handle) all_.push_back(graph);
  });
  stream_.Capture(graph->handle, body);
  return graph;
}

void Graphs::Replay(Graph& graph) {
  graph.last_task = stream_.progress().enqueued + 1;
  stream_.EnqueueTask([&](acl::Stream handle) {
    JAX_ACLNN_CALL(shared_.api, aclmdlRIExecuteAsync, graph.handle, handle);
  });
}

void Graphs::DropAll(const Graph* except) {
  std::lock_guard lock(mutex_);
  for (const auto& graph : all_) {
    if (graph.get() != except) graph->is_dropped = true;
  }
}

void Graphs::Tidy() {
  std::map<void*, size_t, std::greater<>> freed;
  for (const Buffer& segment : shared_.pool.TakeFreed(stream_.progress())) {
    freed[segment.data] = std::max(freed[segment.data], segment.bytes);
  }
  const auto is_freed = [&](void* data) {
    const auto segment = freed.lower_bound(data);
    return segment != freed.end() && data < static_cast<char*>(segment->first) + segment->second;
  };
  std::lock_guard lock(mutex_);
  for (const auto& graph : all_) {
    if (freed.empty()) break;
    if (std::any_of(graph->frozen.begin(), graph->frozen.end(), is_freed)) graph->is_dropped = true;
  }
  DestroyUnused();
}

void Graphs::DestroyThoseWithCollectives() {
  std::lock_guard lock(mutex_);
  for (const auto& graph : all_) {
    if (graph->size.communicators > 0) graph->is_dropped = true;
  }
  InContext(shared_.api, stream_.progress().context, [&] { DestroyUnused(); });
}

void Graphs::DestroyUnused() {
  FirstFailure failure;
  all_.remove_if([&](const std::shared_ptr<Graph>& graph) {
    if (graph.use_count() == 1) graph->is_dropped = true;
    if (!graph->is_dropped || graph->last_task > stream_.progress().finished) return false;
    failure.Try([&] { JAX_ACLNN_CALL(shared_.api, aclmdlRIDestroy, graph->handle); });
    return true;
  });
  failure.Rethrow();
}

}  // namespace jax_aclnn
