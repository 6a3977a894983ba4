#include "pjrt/event.h"

#include <algorithm>

#include "pjrt/table.h"
#include "runtime/fork.h"

namespace jax_aclnn::pjrt {

bool Event::IsReady() const {
  if (IsForkedChild()) return true;  // To be refused. No thread would wait there.
  if (copy.valid()) return copy.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (failure) return true;
  return (turns.last == 0 || device->npu().stream.turns().HaveFinished(turns)) &&
         (!partners ||
          std::all_of(partners->begin(), partners->end(), std::mem_fn(&Event::IsReady)));
}

void Event::Await() const {
  RefuseInForkedChild();
  if (failure) throw *failure;
  if (copy.valid()) return copy.get();
  if (turns.last != 0) device->npu().Await(turns);
  if (!partners) return;
  for (const Event& partner : *partners) partner.Await();
}

void Partners::Add(const Event& work) {
  for (Event& known : events_) {
    if (known.device != work.device) continue;
    known.turns = {std::min(known.turns.first, work.turns.first),
                   std::max(known.turns.last, work.turns.last)};
    return;
  }
  events_.push_back({work.device, work.turns});
}

void Partners::Inherit(const Event& argument) {
  if (!argument.partners ||
      std::exchange(last_inherited_, &*argument.partners) == &*argument.partners)
    return;
  for (const Event& partner : *argument.partners) {
    const Turns& turns = partner.device->npu().stream.turns();
    if (!turns.HaveFinished(partner.turns) || turns.FaultIn(partner.turns)) Add(partner);
  }
}

std::shared_ptr<const std::vector<Event>> Partners::Share() const {
  return events_.empty() ? nullptr : std::make_shared<std::vector<Event>>(events_);
}

void AddEventFunctions(Table& table) {
  table.Set(+[](Event_Destroy& call) { delete call.event; });
  table.Set(+[](Event_IsReady& call) {
    call.is_ready = call.event->IsReady();
    // Progress is seen only by waiting, so a caller that polls needs the waiter to do that. It
    // will ask again if that is busy.
    if (call.is_ready || !call.event->device->waiter.IsIdle()) return;
    call.event->device->waiter.Post(
        [event = *call.event] { delete Attempt([&] { event.Await(); }); });
  });
  table.Set(+[](Event_Error& call) { call.event->Await(); });
  table.Set(+[](Event_Await& call) { call.event->Await(); });
  table.Set(+[](Event_OnReady& call) {
    const auto report = [event = *call.event, callback = call.callback, argument = call.user_arg] {
      callback(Attempt([&] { event.Await(); }), argument);
    };
    call.event->IsReady() ? report() : call.event->device->waiter.Post(report);
  });
}

}  // namespace jax_aclnn::pjrt
