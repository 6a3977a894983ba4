// A second stream of a device, for transfers that run beside the kernels of its first.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <vector>

#include "cann/error.h"

namespace jax_aclnn {

// It is ordered against `main` by events, as in torch_npu, and so joins a capture of that.
class SideStream {
 public:
  explicit SideStream(const acl::Api& api) : api_(api) {}

  void Open();
  // What `body` enqueues comes after all that `main` has now. `name` stands for it until Finish.
  void Start(acl::Stream main, size_t name, const std::function<void(acl::Stream)>& body);
  bool IsUnderWay(size_t name) const;
  // Makes `main` wait for that work, and so for all that started before it.
  void Finish(acl::Stream main, size_t name);
  bool is_busy() const { return !under_way_.empty(); }
  size_t latest() const { return under_way_.back().name; }
  // It must be idle, and can be opened again.
  void Close();

  // Any thread may read these.
  std::atomic<acl::Stream> handle{nullptr};
  std::atomic<uint64_t> last_task{0};  // Counted as the main stream's Progress does.

 private:
  struct Started {
    size_t name;
    acl::Event done;
  };

  void KeepIdleEvent();

  const acl::Api& api_;
  std::deque<Started> under_way_;
  // A wait is for the record before it, so an event may be recorded again at once.
  std::vector<acl::Event> idle_;
};

}  // namespace jax_aclnn
