#include "pjrt/table.h"

#include <utility>

#include "pjrt/exports.h"

namespace jax_aclnn::pjrt {
namespace {

template <size_t kSlot>
Status* Unimplemented(void*) {
  return new Status(kUnimplemented, "jax_aclnn's npu platform does not support this (function " +
                                        std::to_string(kSlot) + " of PJRT's C interface).");
}

template <size_t... kSlots>
void FillWithStubs(Status* (**slots)(void*), std::index_sequence<kSlots...>) {
  ((slots[kSlots] = Unimplemented<kSlots>), ...);
}

}  // namespace

Table::Table() {
  FillWithStubs(slots_, std::make_index_sequence<kSlotCount>());
  Set(+[](Error_Destroy& call) { delete call.error; });
  Set(+[](Error_Message& call) { Lend(call.error->message, call.message, call.message_size); });
  Set(+[](Error_GetCode& call) { call.code = call.error->code; });
  Set(+[](Error_ForEachPayload&) {});
  AddEventFunctions(*this);
  AddDeviceFunctions(*this);
  AddClientFunctions(*this);
  AddArrayFunctions(*this);
  AddExecutableFunctions(*this);
}

}  // namespace jax_aclnn::pjrt

const void* GetPjrtApi(void) {
  static const jax_aclnn::pjrt::Table table;
  return &table;
}
