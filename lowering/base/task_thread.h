// A thread that runs tasks in order, such as the waits that would hold up one of JAX's.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace jax_aclnn {

// It is never destroyed, because its thread never ends.
class TaskThread {
 public:
  // Tasks run in order, and must not throw.
  void Post(std::function<void()> task) {
    std::lock_guard lock(mutex_);
    if (!started_) std::thread([this] { Serve(); }).detach();
    started_ = true;
    tasks_.push_back(std::move(task));
    changed_.notify_all();
  }

  bool IsIdle() {
    std::lock_guard lock(mutex_);
    return tasks_.empty();
  }

  void Drain() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return tasks_.empty(); });
  }

 private:
  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      std::function<void()> task = std::move(tasks_.front());
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
      tasks_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  // The first stays until it is done.
  bool started_ = false;
};

}  // namespace jax_aclnn
