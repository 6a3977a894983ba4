// The `arguments` attribute: phase 1's parameters in order, without the last two.
//
//   arguments := name ":" type "=" value, separated by spaces
//
//   type                      value                                    C type
//   tensor, tensors           buffer; several are joined by "+"        aclTensor*, aclTensorList*
//   scalar, scalars           number or buffer; likewise               aclScalar*, aclScalarList*
//   ints, bools               none or more integers joined by "+"      aclIntArray*, aclBoolArray*
//   str                       percent-encoded bytes                    char*
//   i8 i32 i64 u64 bool dtype a decimal integer
//   f32 f64                   a decimal, inf, -inf or nan
//
//   number := ("f32" | "f64" | "i64" | "bool") ":" literal
//   buffer := ("in" | "out") index ["(" skip ";" [count ("," count)*] ")"]
//
// Any pointer may be "null". A view (skip;counts) takes index 0 along an operand's first `skip`
// axes, then merges each next `count` axes into one dimension. Axes left over must have size 1.
#pragma once

#include "ffi/call.h"

namespace jax_aclnn {

bool IsIdentifier(std::string_view text);

// Fills in the launch's arguments, and notes in each array how it is viewed. Unless the call
// `launches`, no element is read, so taking one from an empty operand is allowed. Returns the name
// of the first scalar that could not be read because it is on the device, or nothing.
std::string ParseArguments(Call& call, bool launches);

}  // namespace jax_aclnn
