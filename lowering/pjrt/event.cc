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

void AddEventFunctions(Table& table) {
  table.Set(+[](Event_Destroy& call) { delete call.event; });
  table.Set(+[](Event_IsReady& call) {
    call.is_ready = call.event->IsReady();
    // Progress is seen only by waiting, so a caller that polls needs the waiter to do that.
    if (call.is_ready) return;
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
