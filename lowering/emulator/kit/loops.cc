#include "emulator/kit/loops.h"

#include <algorithm>
#include <memory>

namespace emulator {
namespace {

// Few enough elements that a formula's operands stay in the cache.
constexpr int64_t kBlock = 2048;

bool overlaps_partly(const Tensor& in, const Tensor& out) {
  const bool is_same_view = in.address == out.address && in.size() == out.size() &&
                            in.bytes() == out.bytes() && in.strides == out.strides &&
                            (in.strides.empty() || in.shape == out.shape);
  return !is_same_view && in.address < out.address + extent(out) &&
         out.address < in.address + extent(in);
}

// Whether results pass through `dtype` on their way out. A comparison's do not, nor the floats
// that a formula makes of integers.
bool passes_through(const detail::Loop& loop, aclDataType dtype, const Output& out) {
  if (dtype == out.dtype || loop.is_predicate) return false;
  return kInexact.contains(dtype) || !kInexact.contains(loop.result);
}

}  // namespace

void detail::apply(const Loop& loop, const TensorList& inputs, const Output& out, int64_t count,
                   aclDataType common) {
  // CANN copies a view to the workspace first, so all of it is read before anything is written.
  const auto is_overwritten = [&](const Tensor& in) { return overlaps_partly(in, out); };
  const bool at_once = std::any_of(inputs.begin(), inputs.end(), is_overwritten);
  const int64_t block = at_once ? count : std::min(count, kBlock);
  const std::unique_ptr<char[]> buffers(new char[(inputs.size() + 1) * block * sizeof(double)]);
  std::vector<void*> operands;
  for (size_t k = 0; k <= inputs.size(); ++k)
    operands.push_back(buffers.get() + k * block * sizeof(double));
  void* const results = operands.back();
  const bool casts = common != ACL_DT_UNDEFINED;
  for (int64_t first = 0; first < count; first += block) {
    const int64_t length = std::min(block, count - first);
    for (size_t k = 0; k < inputs.size(); ++k) {
      inputs[k].load(loop.argument, operands[k], first, length);
      if (casts && inputs[k].dtype != common) round_to(common, loop.argument, operands[k], length);
    }
    loop.body(operands.data(), results, length);
    if (casts && passes_through(loop, common, out)) round_to(common, loop.result, results, length);
    out.store(loop.result, results, first, length);
  }
}

void detail::elementwise(aclDataType dtype, const Output& out, Loop loop, Tensors inputs) {
  check_shape(out, broadcast(inputs));
  if (out.empty()) return;
  if (passes_through(loop, dtype, out)) add_workspace(out.size() * dtype_size(dtype));
  TensorList views;
  for (const Tensor& in : inputs) {
    views.push_back(broadcast_to(in, out.shape));
    // Dense memory is not copied first, so the cores would read what others have written.
    if (in.strides.empty() && out.strides.empty() && overlaps_partly(in, out)) {
      run([name = in.name] { device_fault("the output overlaps only part of " + name); });
    }
  }
  run([=] { apply(loop, views, out, out.size(), dtype); });
}

void copy(const Output& out, const Tensor& in) {
  const Tensor source = broadcast_to(in, out.shape);
  const auto identity = [](auto x) { return x; };
  if (in.dtype == out.dtype) return elementwise(as_bits(out), identity, as_bits(source));
  elementwise(out, identity, source);
}

double sum(const Values& values) {
  double total = 0;
  for (double value : values) total += f32(value);
  return f32(total);
}

Axis::Axis(const Shape& shape, int64_t axis) {
  for (int64_t i = 0; i < static_cast<int64_t>(shape.size()); ++i) {
    (i < axis ? outer : i == axis ? length : inner) *= shape[i];
  }
}

}  // namespace emulator
