// A forked child has CANN's state and ours, but none of their threads, and perhaps locks held.
#pragma once

#include <pthread.h>

#include "cann/error.h"

namespace jax_aclnn {

inline bool is_forked_child = false;

inline void WatchForForks() {
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
}

inline bool IsForkedChild() { return is_forked_child; }

inline void RefuseInForkedChild() {
  if (!IsForkedChild()) return;
  throw Error(Error::kRefused,
              "This process was forked from one that had started CANN, and so cannot use an NPU "
              "or the arrays on one",
              "Use multiprocessing's \"spawn\" or \"forkserver\" start method, or give the child "
              "only NumPy arrays.");
}

}  // namespace jax_aclnn
