// ACLNN_KERNEL, and the types of its parameters. From them come the two C functions of a kernel,
// the reading of its descriptors, and what `jax_aclnn.testing.emulator` reports about it.
#pragma once

#include <tuple>

#include "emulator/kit/tensor.h"

#pragma GCC visibility push(default)
namespace emulator {

// What a kernel does with a tensor's memory.
enum class Access { kNone, kRead, kWrite, kReadAndWrite };

namespace detail {

// Each of these fills its first argument from a descriptor. NULL gives 161001.
void decode(Tensor& tensor, const aclTensor* handle, const std::string& name, Access access);
void decode(TensorList& list, const aclTensorList* handle, const std::string& name, Access access);
void decode(std::vector<Output>& list, const aclTensorList* handle, const std::string& name,
            Access access);
void decode(Scalar& scalar, const aclScalar* handle, const std::string& name, Access);
void decode(std::vector<Scalar>& list, const aclScalarList* handle, const std::string& name,
            Access);
void decode(std::vector<int64_t>& list, const aclIntArray* handle, const std::string& name, Access);
void decode(std::vector<bool>& list, const aclBoolArray* handle, const std::string& name, Access);

// A `Value` that reaches the C function as a `Pointer`.
template <class Value, class Pointer, Access access = Access::kNone>
struct Described : Value {
  using C = Pointer;
  static constexpr bool kIsOutput = access == Access::kWrite || access == Access::kReadAndWrite;
  Described() = default;
  Described(const std::remove_pointer_t<C>* handle, const std::string& name, Access use = access) {
    decode(*this, handle, name, use);
  }
};

}  // namespace detail

// The types of a kernel's parameters. Numbers, bool, aclDataType and char* stand for themselves.
using In = detail::Described<Tensor, const aclTensor*, Access::kRead>;
using Out =
    detail::Described<Output, aclTensor*, Access::kWrite>;  // poisoned before the kernel runs
using InOut = detail::Described<Output, aclTensor*, Access::kReadAndWrite>;
using InList = detail::Described<TensorList, const aclTensorList*, Access::kRead>;
using OutList = detail::Described<std::vector<Output>, aclTensorList*, Access::kWrite>;
using InOutList = detail::Described<std::vector<Output>, aclTensorList*, Access::kReadAndWrite>;
using InScalar = detail::Described<Scalar, const aclScalar*>;
using InScalars = detail::Described<std::vector<Scalar>, const aclScalarList*>;
using InInts = detail::Described<std::vector<int64_t>, const aclIntArray*>;
using InBools = detail::Described<std::vector<bool>, const aclBoolArray*>;

// The vendor's prototypes make some outputs const and some inputs not. These two only match that.
template <class P>
struct Const : P {
  using C = const std::remove_pointer_t<typename P::C>*;
  using P::P;
};
template <class P>
struct NonConst : P {
  using C = std::remove_const_t<std::remove_pointer_t<typename P::C>>*;
  using P::P;
};

// It may be NULL, and is then false.
template <class P>
class Optional : public P {
 public:
  Optional(typename P::C handle, const std::string& name)
      : P(handle ? P(handle, name) : P()), given_(handle) {}
  explicit operator bool() const { return given_; }

 private:
  bool given_;
};

// The kernel never touches its memory.
template <class P>
struct Untouched : P {
  Untouched() = default;
  Untouched(typename P::C handle, const std::string& name) : P(handle, name, Access::kNone) {}
};

// An optional tensor that makes no difference, or that `check_emulated` refuses.
using Unused = Optional<Untouched<In>>;

namespace detail {

// Left undefined, so that a parameter type that CANN never uses does not compile.
template <class T>
struct TypeName;
#define ACLNN_TYPE_NAME(type)                   \
  template <>                                   \
  struct TypeName<type> {                       \
    static constexpr const char* value = #type; \
  };
#define ACLNN_POINTER_NAMES(type) ACLNN_TYPE_NAME(type*) ACLNN_TYPE_NAME(const type*)
ACLNN_POINTER_NAMES(aclTensor)
ACLNN_POINTER_NAMES(aclTensorList)
ACLNN_POINTER_NAMES(aclScalar)
ACLNN_POINTER_NAMES(aclScalarList)
ACLNN_POINTER_NAMES(aclIntArray)
ACLNN_POINTER_NAMES(aclBoolArray)
ACLNN_POINTER_NAMES(char)
ACLNN_TYPE_NAME(aclDataType)
ACLNN_TYPE_NAME(bool)
ACLNN_TYPE_NAME(int8_t)
ACLNN_TYPE_NAME(int32_t)
ACLNN_TYPE_NAME(int64_t)
ACLNN_TYPE_NAME(uint64_t)
ACLNN_TYPE_NAME(float)
ACLNN_TYPE_NAME(double)
#undef ACLNN_POINTER_NAMES
#undef ACLNN_TYPE_NAME

// How a parameter of type P arrives from C.
template <class P, bool is_described = std::is_class_v<P>>
struct FromC {
  using C = P;
  static constexpr bool kIsOutput = false;
  static P convert(C value, const std::string&) { return value; }
};
template <class P>
struct FromC<P, true> {
  using C = typename P::C;
  static constexpr bool kIsOutput = P::kIsOutput;
  static P convert(C handle, const std::string& name) { return P(handle, name); }
};

template <class... P>
std::tuple<typename FromC<P>::C...> c_types(void (*body)(P...));

struct Parameter {
  const char* c_type;
  bool is_output;
  std::string name = {};
};
using Signature = std::vector<Parameter>;

// Names the parameters from the text of their declarations, and lists the kernel.
Signature register_kernel(const char* kernel, Signature signature, const char* declarations);

template <class... P>
Signature register_kernel(const char* kernel, void (*)(P...), const char* declarations) {
  return register_kernel(kernel, {{TypeName<typename FromC<P>::C>::value, FromC<P>::kIsOutput}...},
                         declarations);
}

// Constructed with braces, whose contents are evaluated from left to right, unlike a call's.
struct CallInOrder {
  template <class... P>
  CallInOrder(void (*body)(P...), P&&... arguments) {
    body(std::move(arguments)...);
  }
};

aclnnStatus phase1(const char* function, uint64_t* workspace_size, aclOpExecutor** executor,
                   const std::function<void()>& body);
aclnnStatus phase2(const char* kernel, void* workspace, uint64_t workspace_size,
                   aclOpExecutor* executor, aclrtStream stream);

template <class... P>
aclnnStatus phase1(const char* function, uint64_t* workspace_size, aclOpExecutor** executor,
                   void (*body)(P...), const Signature& signature,
                   typename FromC<P>::C... arguments) {
  return phase1(function, workspace_size, executor, [&] {
    auto next_name = [parameter = signature.data()]() mutable { return parameter++->name; };
    CallInOrder{body, FromC<P>::convert(arguments, next_name())...};
  });
}

}  // namespace detail
}  // namespace emulator
#pragma GCC visibility pop

#define ACLNN_EXPORT extern "C" __attribute__((visibility("default"))) aclnnStatus

// Defines both phases of a kernel of 1 to 40 parameters. The body of phase 1 follows.
#define ACLNN_KERNEL(name, ...)                                                                    \
  static void name##Body(__VA_ARGS__);                                                             \
  static const auto name##Signature =                                                              \
      ::emulator::detail::register_kernel(#name, name##Body, #__VA_ARGS__);                        \
  ACLNN_EXPORT name##GetWorkspaceSize(ACLNN_EACH(ACLNN_DECLARE, name, __VA_ARGS__),                \
                                      uint64_t* workspaceSize, aclOpExecutor** executor) {         \
    return ::emulator::detail::phase1(__func__, workspaceSize, executor, name##Body,               \
                                      name##Signature, ACLNN_EACH(ACLNN_PASS, name, __VA_ARGS__)); \
  }                                                                                                \
  ACLNN_EXPORT name(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,              \
                    aclrtStream stream) {                                                          \
    return ::emulator::detail::phase2(#name, workspace, workspaceSize, executor, stream);          \
  }                                                                                                \
  static void name##Body(__VA_ARGS__)

#define ACLNN_DECLARE(name, i) \
  std::tuple_element_t<i, decltype(::emulator::detail::c_types(name##Body))> argument##i
#define ACLNN_PASS(name, i) argument##i

// A C function cannot be a template, so the preprocessor counts the parameters and writes
// F(k, 0), F(k, 1) and so on, one for each.
#define ACLNN_EACH(F, k, ...)                                                                      \
  ACLNN_EACH_OF(F, k, __VA_ARGS__, 40, 39, 38, 37, 36, 35, 34, 33, 32, 31, 30, 29, 28, 27, 26, 25, \
                24, 23, 22, 21, 20, 19, 18, 17, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3,   \
                2, 1, 0)
#define ACLNN_EACH_OF(F, k, _1, _2, _3, _4, _5, _6, _7, _8, _9, _10, _11, _12, _13, _14, _15, _16, \
                      _17, _18, _19, _20, _21, _22, _23, _24, _25, _26, _27, _28, _29, _30, _31,   \
                      _32, _33, _34, _35, _36, _37, _38, _39, _40, count, ...)                     \
  ACLNN_EACH_##count(F, k)
#define ACLNN_EACH_1(F, k) F(k, 0)
#define ACLNN_EACH_2(F, k) ACLNN_EACH_1(F, k), F(k, 1)
#define ACLNN_EACH_3(F, k) ACLNN_EACH_2(F, k), F(k, 2)
#define ACLNN_EACH_4(F, k) ACLNN_EACH_3(F, k), F(k, 3)
#define ACLNN_EACH_5(F, k) ACLNN_EACH_4(F, k), F(k, 4)
#define ACLNN_EACH_6(F, k) ACLNN_EACH_5(F, k), F(k, 5)
#define ACLNN_EACH_7(F, k) ACLNN_EACH_6(F, k), F(k, 6)
#define ACLNN_EACH_8(F, k) ACLNN_EACH_7(F, k), F(k, 7)
#define ACLNN_EACH_9(F, k) ACLNN_EACH_8(F, k), F(k, 8)
#define ACLNN_EACH_10(F, k) ACLNN_EACH_9(F, k), F(k, 9)
#define ACLNN_EACH_11(F, k) ACLNN_EACH_10(F, k), F(k, 10)
#define ACLNN_EACH_12(F, k) ACLNN_EACH_11(F, k), F(k, 11)
#define ACLNN_EACH_13(F, k) ACLNN_EACH_12(F, k), F(k, 12)
#define ACLNN_EACH_14(F, k) ACLNN_EACH_13(F, k), F(k, 13)
#define ACLNN_EACH_15(F, k) ACLNN_EACH_14(F, k), F(k, 14)
#define ACLNN_EACH_16(F, k) ACLNN_EACH_15(F, k), F(k, 15)
#define ACLNN_EACH_17(F, k) ACLNN_EACH_16(F, k), F(k, 16)
#define ACLNN_EACH_18(F, k) ACLNN_EACH_17(F, k), F(k, 17)
#define ACLNN_EACH_19(F, k) ACLNN_EACH_18(F, k), F(k, 18)
#define ACLNN_EACH_20(F, k) ACLNN_EACH_19(F, k), F(k, 19)
#define ACLNN_EACH_21(F, k) ACLNN_EACH_20(F, k), F(k, 20)
#define ACLNN_EACH_22(F, k) ACLNN_EACH_21(F, k), F(k, 21)
#define ACLNN_EACH_23(F, k) ACLNN_EACH_22(F, k), F(k, 22)
#define ACLNN_EACH_24(F, k) ACLNN_EACH_23(F, k), F(k, 23)
#define ACLNN_EACH_25(F, k) ACLNN_EACH_24(F, k), F(k, 24)
#define ACLNN_EACH_26(F, k) ACLNN_EACH_25(F, k), F(k, 25)
#define ACLNN_EACH_27(F, k) ACLNN_EACH_26(F, k), F(k, 26)
#define ACLNN_EACH_28(F, k) ACLNN_EACH_27(F, k), F(k, 27)
#define ACLNN_EACH_29(F, k) ACLNN_EACH_28(F, k), F(k, 28)
#define ACLNN_EACH_30(F, k) ACLNN_EACH_29(F, k), F(k, 29)
#define ACLNN_EACH_31(F, k) ACLNN_EACH_30(F, k), F(k, 30)
#define ACLNN_EACH_32(F, k) ACLNN_EACH_31(F, k), F(k, 31)
#define ACLNN_EACH_33(F, k) ACLNN_EACH_32(F, k), F(k, 32)
#define ACLNN_EACH_34(F, k) ACLNN_EACH_33(F, k), F(k, 33)
#define ACLNN_EACH_35(F, k) ACLNN_EACH_34(F, k), F(k, 34)
#define ACLNN_EACH_36(F, k) ACLNN_EACH_35(F, k), F(k, 35)
#define ACLNN_EACH_37(F, k) ACLNN_EACH_36(F, k), F(k, 36)
#define ACLNN_EACH_38(F, k) ACLNN_EACH_37(F, k), F(k, 37)
#define ACLNN_EACH_39(F, k) ACLNN_EACH_38(F, k), F(k, 38)
#define ACLNN_EACH_40(F, k) ACLNN_EACH_39(F, k), F(k, 39)
