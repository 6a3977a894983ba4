// PJRT's table of functions. No slot is null, and no exception leaves one.
#pragma once

#include <algorithm>
#include <cstring>
#include <string_view>

#include "pjrt/status.h"

namespace jax_aclnn::pjrt {

// `body` as a function for JAX to call. There can be only one for each type of arguments.
template <typename Arguments>
auto Guarded(void (*body)(Arguments&)) {
  static void (*kept)(Arguments&);
  kept = body;
  return +[](void* arguments) {
    return Attempt([=] { kept(*static_cast<Arguments*>(arguments)); });
  };
}

Extension_Base* ProfilerExtension();
Extension_Base* CrossHostExtension(Extension_Base* next);

class Table {
 public:
  Table();

  template <typename Arguments>
  void Set(void (*body)(Arguments&)) {
    slots_[Arguments::kSlot] = Guarded(body);
  }

 private:
  [[maybe_unused]] Head head_{sizeof(Table), CrossHostExtension(ProfilerExtension())};
  [[maybe_unused]] Head version_head_{sizeof(Head) + 2 * sizeof(int), nullptr};
  [[maybe_unused]] int major_version_ = kMajorVersion, minor_version_ = kMinorVersion;
  Status* (*slots_[kSlotCount])(void* arguments);
};

// Each kind of object fills in its own slots.
void AddEventFunctions(Table& table);
void AddDeviceFunctions(Table& table);
void AddClientFunctions(Table& table);
void AddArrayFunctions(Table& table);
void AddExecutableFunctions(Table& table);

// jaxlib leaves a call's outputs uninitialised, and a newer one has more of them than we declare.
template <typename Arguments, typename Field>
void ClearFrom(Arguments& call, Field& first_output) {
  std::fill(reinterpret_cast<char*>(&first_output),
            reinterpret_cast<char*>(&call) + call.head.struct_size, 0);
}

// `value` is a number, or points to `count` of them. The name must outlive the result.
template <typename Value>
NamedValue Named(std::string_view name, ValueType type, Value value, size_t count = 1) {
  NamedValue named{{sizeof named, nullptr}, name.data(), name.size(), type, nullptr, count};
  std::memcpy(&named.string_value, &value, sizeof value);
  return named;
}

// Lends JAX a string or a vector, which must outlive the call.
template <typename Items, typename Pointer>
void Lend(const Items& items, Pointer& data, size_t& size) {
  data = items.data();
  size = items.size();
}

}  // namespace jax_aclnn::pjrt
