// Calls a C function whose parameter types are known only at run time.
//
// Both supported conventions fill integer and floating registers independently, and put what is
// left on the stack, in order, in 8-byte slots that the caller removes. So one prototype with every
// register and enough slots can stand for any function of scalars: the callee ignores the surplus.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace jax_aclnn {

#if defined(__linux__) && defined(__LP64__) && defined(__x86_64__)
constexpr size_t kIntegerRegisters = 6;  // System V
#elif defined(__linux__) && defined(__LP64__) && defined(__AARCH64EL__)
constexpr size_t kIntegerRegisters = 8;  // AAPCS64
#else
#error "CCall knows the calling conventions of Linux on x86-64 and little-endian AArch64 only."
#endif
constexpr size_t kFloatRegisters = 8;

class CCall {
 public:
  static constexpr size_t kMaxArguments = 64;

  template <typename T>
  void Add(T value) {
    if constexpr (std::is_pointer_v<T>) {
      AddInteger(reinterpret_cast<uintptr_t>(value));
    } else if constexpr (std::is_integral_v<T>) {
      AddInteger(static_cast<uint64_t>(value));  // Extended, as some compilers' callees expect.
    } else {
      static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>);
      void* place = floats_used_ < kFloatRegisters ? static_cast<void*>(&floats_[floats_used_++])
                                                   : &stack_.at(stack_used_++);
      std::memcpy(place, &value, sizeof value);  // A float is the low half, not a widened value.
    }
  }

  int Invoke(void* function) const {
    return Spread(function, std::make_index_sequence<kIntegerRegisters>(),
                  std::make_index_sequence<kFloatRegisters>(),
                  std::make_index_sequence<kMaxArguments>());
  }

 private:
  template <typename T, size_t>
  using Each = T;

  void AddInteger(uint64_t value) {
    (integers_used_ < kIntegerRegisters ? integers_[integers_used_++] : stack_.at(stack_used_++)) =
        value;
  }

  template <size_t... I, size_t... F, size_t... S>
  int Spread(void* function, std::index_sequence<I...>, std::index_sequence<F...>,
             std::index_sequence<S...>) const {
    using Widest = int(Each<uint64_t, I>..., Each<double, F>..., Each<uint64_t, S>...);
    return reinterpret_cast<Widest*>(function)(integers_[I]..., floats_[F]..., stack_[S]...);
  }

  std::array<uint64_t, kIntegerRegisters> integers_{};
  std::array<double, kFloatRegisters> floats_{};
  std::array<uint64_t, kMaxArguments> stack_{};
  size_t integers_used_ = 0;
  size_t floats_used_ = 0;
  size_t stack_used_ = 0;
};

}  // namespace jax_aclnn
