// The handler for XLA's CPU backend: copies to an NPU, launches, waits and copies back.
#pragma once

#include <mutex>
#include <vector>

#include "handler/call.h"
#include "handler/pool.h"

namespace jax_aclnn {

class Runtime;

// A stream of ours, with the memory that work on it may still be using.
struct Lane {
  acl::Context context;
  acl::Stream stream;
  std::vector<Pool::Block> blocks;  // Dropped only after a wait on the stream has succeeded.
};

// Each call borrows a lane, so there are only as many as there were calls at once.
class HostLanes {
 public:
  explicit HostLanes(const acl::Api& api) : api_(api) {}

  // `context` must be current.
  Lane Borrow(acl::Context context);
  void GiveBack(Lane lane);
  void Release(FirstFailure& failure);

 private:
  const acl::Api& api_;
  std::mutex mutex_;
  std::vector<Lane> idle_;
};

Outcome RunFromHost(Runtime& runtime, Call& call, int32_t xla_ordinal);

}  // namespace jax_aclnn
