// The handler for an NPU plugin: enqueues on its stream and its buffers, and returns at once.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "handler/call.h"
#include "handler/pool.h"

namespace jax_aclnn {

class Runtime;

// One stream's workspace. The stream runs its launches in order, so they can all share it.
class Workspace {
 public:
  Workspace(const acl::Api& api, Pool& pool, acl::Context context, acl::Stream stream)
      : api_(api), pool_(pool), context_(context), stream_(stream) {}

  void* Reserve(uint64_t bytes);
  // Gives the pool the outgrown blocks that the stream has finished with. Never waits.
  void Reclaim();
  // Waits for the device, and frees everything.
  void Release(FirstFailure& failure);

  // Held from Reserve until the launch is enqueued, so that no event can get ahead of it.
  std::mutex mutex;

 private:
  struct Outgrown {
    Pool::Block block;
    acl::Event last_use;
  };

  const acl::Api& api_;
  Pool& pool_;
  const acl::Context context_;
  const acl::Stream stream_;
  Pool::Block block_;
  std::deque<Outgrown> outgrown_;
};

class StreamWorkspaces {
 public:
  StreamWorkspaces(const acl::Api& api, Pool& pool) : api_(api), pool_(pool) {}

  Workspace& Of(acl::Context context, acl::Stream stream);
  void Release(FirstFailure& failure);

 private:
  const acl::Api& api_;
  Pool& pool_;
  std::mutex mutex_;
  std::map<std::pair<acl::Context, acl::Stream>, Workspace> workspaces_;
};

Outcome RunOnStream(Runtime& runtime, Call& call, int32_t device, acl::Stream stream);

}  // namespace jax_aclnn
