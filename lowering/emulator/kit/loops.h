// Loops over elements. The formula is inlined into its loop, and dtypes and strides are dealt with
// outside it, a run of elements at a time.
#pragma once

#include <utility>

#include "emulator/kit/checks.h"

#pragma GCC visibility push(default)
namespace emulator {
namespace detail {

// The type of a formula's first parameter, or void for a formula that takes `auto`.
template <class R, class T, class... Rest>
T first_parameter(R (*)(T, Rest...), int);
template <class R, class F, class T, class... Rest>
T first_parameter(R (F::*)(T, Rest...) const, int);
template <class F>
auto first_parameter(F, int) -> decltype(first_parameter(&F::operator(), 0));
template <class F>
void first_parameter(F, long);
template <class F>
using FirstParameter = std::decay_t<decltype(first_parameter(std::declval<F>(), 0))>;

// A formula over dense buffers: one of `argument` for each input, and one of `result`.
struct Loop {
  aclDataType argument, result;
  bool is_predicate;
  std::function<void(const void* const* inputs, void* results, int64_t count)> body;
};

template <class T, class F, size_t... k>
auto make_loop(F f, std::index_sequence<k...>) {
  using Returned = decltype(f((void(k), T{})...));
  using Integer = std::conditional_t<std::is_unsigned_v<Returned>, uint64_t, int64_t>;
  using R = std::conditional_t<std::is_integral_v<Returned>, Integer, Returned>;
  return Loop{dtype_of<T>(), dtype_of<R>(), std::is_same_v<Returned, bool>,
              [f](const void* const* inputs, void* results, int64_t count) {
                for (int64_t i = 0; i < count; ++i) {
                  static_cast<R*>(results)[i] = f(static_cast<const T*>(inputs[k])[i]...);
                }
              }};
}

template <size_t arity, class F>
Loop loop_for(aclDataType dtype, F f) {
  using Each = std::make_index_sequence<arity>;
  if constexpr (std::is_void_v<FirstParameter<F>>) {
    Loop loop;
    with_exact_type(dtype, [&](auto zero) { loop = make_loop<decltype(zero)>(f, Each()); });
    return loop;
  } else {
    return make_loop<FirstParameter<F>>(f, Each());
  }
}

// Device work: computes the first `count` elements of `out` from those of the inputs. Operands and
// results pass through the dtype `common`, if there is one.
void apply(const Loop& loop, const TensorList& inputs, const Output& out, int64_t count,
           aclDataType common = ACL_DT_UNDEFINED);
void elementwise(aclDataType dtype, const Output& out, Loop loop, Tensors inputs);

}  // namespace detail

// A whole elementwise kernel, called from phase 1. As CANN does, it casts the inputs to one dtype,
// broadcasts them, demands that shape of `out`, and rounds the result to that dtype before casting
// it to the dtype of `out`.
//
// The formula's parameters are all double, float, int64_t or uint64_t. If they are `auto`, they get
// the type that holds `dtype` exactly.
template <class F, class... Inputs>
void elementwise_in(aclDataType dtype, const Output& out, F f, const Inputs&... inputs) {
  detail::elementwise(dtype, out, detail::loop_for<sizeof...(inputs)>(dtype, f), {inputs...});
}

// The same in the inputs' promoted dtype.
template <class F, class... Inputs>
void elementwise(const Output& out, F f, const Inputs&... inputs) {
  elementwise_in(promote({inputs...}), out, f, inputs...);
}

// A whole kernel that broadcasts `in` to `out` and casts it. Within one dtype it keeps every bit.
void copy(const Output& out, const Tensor& in);

// The rest is for device work, inside `run`.

// The formula of each broadcast element, unrounded, in the type of the formula's parameters.
template <class F, class... Inputs>
auto map(F f, const Tensor& first, const Inputs&... others) {
  using T = detail::FirstParameter<F>;
  const Shape shape = broadcast({first, others...});
  Array<T> values = broadcast_to(first, shape).read<T>();
  const auto combine = [&](const auto&... rest) {
    T* const results = values.data();
    for (size_t i = 0; i < values.size(); ++i) results[i] = f(results[i], rest.data()[i]...);
  };
  combine(broadcast_to(others, shape).template read<T>()...);
  return values;
}

// Reduces values of shape `from` to shape `onto`, which must broadcast to it: an axis that is 1 or
// missing there is reduced. Each total starts as `initial`, and becomes f(total, value).
template <class T, class F>
Array<T> fold(const Array<T>& values, const Shape& from, const Shape& onto,
              typename Array<T>::value_type initial, F f) {
  if (values.count() != element_count(from)) device_fault("the values do not fill their shape");
  Array<T> totals(element_count(onto), initial);
  Tensor layout;
  layout.name = to_string(onto);
  layout.shape = onto;
  const auto add_run = [&](int64_t done, int64_t offset, int64_t length, int64_t stride) {
    T* const total = totals.data() + offset;
    const T* const value = values.data() + done;
    for (int64_t i = 0; i < length; ++i) total[i * stride] = f(total[i * stride], value[i]);
  };
  detail::for_each_run(broadcast_to(layout, from), 0, values.count(), add_run);
  return totals;
}

// The terms and the total are rounded to float32.
double sum(const Values& values);

// A shape seen as [outer, length, inner] around one axis. Rank 0 counts as one element.
struct Axis {
  Axis(const Shape& shape, int64_t axis);
  int64_t lanes() const { return outer * inner; }
  int64_t index(int64_t lane, int64_t position) const {
    return (lane / inner * length + position) * inner + lane % inner;
  }
  // A function from a position along the axis to that element of the lane.
  template <class Elements>
  auto lane(Elements& values, int64_t lane) const {
    return [&values, first = index(lane, 0), stride = inner](int64_t position) -> decltype(auto) {
      return values[first + position * stride];
    };
  }
  int64_t outer = 1, length = 1, inner = 1;
};

}  // namespace emulator
#pragma GCC visibility pop
