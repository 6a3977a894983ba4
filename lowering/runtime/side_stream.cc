#include "runtime/side_stream.h"

#include <algorithm>

namespace jax_aclnn {

void SideStream::Open() {
  if (handle) return;
  acl::Stream made = nullptr;
  JAX_ACLNN_CALL(api_, aclrtCreateStreamWithConfig, &made, /*priority=*/0,
                 acl::kStreamFastLaunch | acl::kStreamFastSync);
  handle = made;
}

// Only an event with this flag can be captured.
void SideStream::KeepIdleEvent() {
  if (!idle_.empty()) return;
  acl::Event event = nullptr;
  JAX_ACLNN_CALL(api_, aclrtCreateEventExWithFlag, &event, acl::kEventSync);
  idle_.push_back(event);
}

void SideStream::Start(acl::Stream main, size_t name,
                       const std::function<void(acl::Stream)>& body) {
  KeepIdleEvent();
  const acl::Event event = idle_.back();
  JAX_ACLNN_CALL(api_, aclrtRecordEvent, event, main);
  JAX_ACLNN_CALL(api_, aclrtStreamWaitEvent, handle, event);
  under_way_.push_back({name, event});
  idle_.pop_back();
  // Even after a failure, or a capture could not end.
  Cleanup record([&] { JAX_ACLNN_CALL(api_, aclrtRecordEvent, event, handle); });
  body(handle);
}

bool SideStream::IsUnderWay(size_t name) const {
  return std::any_of(under_way_.begin(), under_way_.end(),
                     [&](const Started& each) { return each.name == name; });
}

void SideStream::Finish(acl::Stream main, size_t name) {
  for (bool is_last = false; !is_last; under_way_.pop_front()) {
    idle_.push_back(under_way_.front().done);
    is_last = under_way_.front().name == name;
  }
  JAX_ACLNN_CALL(api_, aclrtStreamWaitEvent, main, idle_.back());
}

void SideStream::Close() {
  FirstFailure failure;
  for (const acl::Event event : std::exchange(idle_, {})) {
    failure.Try([&] { JAX_ACLNN_CALL(api_, aclrtDestroyEvent, event); });
  }
  if (const acl::Stream open = handle.exchange(nullptr)) {
    failure.Try([&] { JAX_ACLNN_CALL(api_, aclrtDestroyStream, open); });
  }
  failure.Rethrow();
}

}  // namespace jax_aclnn
