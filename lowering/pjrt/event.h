// Something that JAX can wait for.
#pragma once

#include <future>
#include <optional>

#include "pjrt/device.h"

namespace jax_aclnn::pjrt {

// The work that produces a value. It is a plain description, so making or copying one is free.
struct Event {
  bool IsReady() const;
  // Throws the work's failure.
  void Await() const;

  Device* device;
  TurnRange turns = {};
  std::shared_ptr<const Status> failure = nullptr;  // If the work was never all enqueued.
  std::shared_future<void> copy = {};               // A task on the device's waiter, if valid.
  // The work on the other devices of the program. A fault there spoils what they sent here.
  std::shared_ptr<const std::vector<Event>> partners = nullptr;
};

}  // namespace jax_aclnn::pjrt
