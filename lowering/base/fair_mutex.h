#pragma once

#include <mutex>
#include <shared_mutex>

namespace jax_aclnn {

// A shared mutex whose writers cannot be starved by a steady flow of readers, as glibc's can.
class FairSharedMutex {
 public:
  void lock() {
    std::lock_guard queue(turnstile_);
    mutex_.lock();
  }
  void lock_shared() {
    std::lock_guard queue(turnstile_);
    mutex_.lock_shared();
  }
  void unlock() { mutex_.unlock(); }
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  std::mutex turnstile_;
  std::shared_mutex mutex_;
};

}  // namespace jax_aclnn
