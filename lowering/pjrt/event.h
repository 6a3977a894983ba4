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
  // The work on other devices that sent something here, or to an argument. A fault there spoils
  // this too. None has partners itself.
  std::shared_ptr<const std::vector<Event>> partners = nullptr;
};

// Gathers the partners of a run's results, as one event for each device.
class Partners {
 public:
  void Add(const Event& work);
  // Those of an argument that are still running, or have failed.
  void Inherit(const Event& argument);
  std::shared_ptr<const std::vector<Event>> Share() const;

 private:
  std::vector<Event> events_;
  const void* last_inherited_ = nullptr;  // Most arguments come from the same run.
};

}  // namespace jax_aclnn::pjrt
