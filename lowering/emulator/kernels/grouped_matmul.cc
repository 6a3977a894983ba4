// Products of groups whose sizes are on the device, as the A2 and A3 compute them.
#include "emulator/kernel.h"
#include "emulator/kernels/cube.h"

using namespace emulator;

namespace {

enum GroupType { kNoGroups = -1, kGroupedRows = 0, kGroupedDepth = 2 };
enum GroupListType { kRunningTotals = 0, kSizes = 1 };
constexpr int64_t kMostGroups = 1024;

// An empty list counts as NULL, and so does a list of one tensor of shape [0].
bool is_given(const TensorList& list) {
  return !list.empty() && !(list.size() == 1 && list[0].shape == Shape{0});
}

// Device work. Calls `f` with the index, the start and the size of each group, which lie end to end
// within `length`. The kernel checks none of this, and would read and write out of bounds.
template <class F>
void for_each_group(const Tensor& list, int64_t list_type, int64_t groups, int64_t length,
                    const F& f) {
  if (list.size() != groups) device_fault("groupList does not have one entry for each group");
  const Array<int64_t> entries = list.read<int64_t>();
  for (int64_t group = 0, start = 0; group < groups; ++group) {
    const int64_t size = entries[group] - (list_type == kRunningTotals ? start : 0);
    if (size < 0 || size > length - start) device_fault("a group lies outside x");
    f(group, start, size);
    start += size;
  }
}

// Each group of x's rows is multiplied by its own matrix.
void multiply_grouped_rows(const Tensor& x, const Tensor& weight, const Tensor& bias,
                           const Tensor& list, int64_t list_type, const Output& out) {
  require(!is_transposed(x), "with groupType 0, x must not be transposed");
  check_rank(weight, 3, 3);
  const int64_t groups = weight.shape[0], rows = x.shape[0], depth = x.shape[1],
                columns = weight.shape[2];
  check_shape(weight, {groups, depth, columns});
  check_shape(out, {rows, columns});
  require(depth <= kLongestInnerAxis && (columns <= kLongestInnerAxis || is_transposed(weight)),
          "an innermost axis is longer than 65535");
  if (bias) {
    check_dtypes({bias}, x.dtype == ACL_BF16 ? ACL_FLOAT : x.dtype);
    check_shape(bias, {groups, columns});
  }
  if (x.empty()) return;
  run([=] {
    // No core writes the rows past the last group, and they may be copied from the workspace.
    Values result(out.size(), NAN);
    for_each_group(list, list_type, groups, rows, [&](int64_t group, int64_t start, int64_t size) {
      if (size == 0) return;
      const Values sums =
          product(slice(x, 0, start, size), slice(weight, 0, group, 1), {x.dtype, kKeepDtype});
      const Values addends = bias ? slice(bias, 0, group, 1).read() : Values(columns);
      for (int64_t i = 0; i < sums.count(); ++i) {
        result[start * columns + i] = sums[i] + addends[i % columns];
      }
    });
    out.write(result);
  });
}

// Each group of the contracted axis gives its own matrix, which is zero for an empty group.
void multiply_grouped_depth(const Tensor& x, const Tensor& weight, const Tensor& list,
                            int64_t list_type, const Output& out) {
  const int64_t rows = x.shape[0], depth = x.shape[1];
  require(x.given_strides == Shape{1, rows}, "with groupType 2, x must be transposed");
  require(!is_transposed(weight), "with groupType 2, weight must not be transposed");
  check_rank(weight, 2, 2);
  check_rank(out, 3, 3);
  const int64_t groups = out.shape[0], columns = weight.shape[1];
  check_shape(weight, {depth, columns});
  check_shape(out, {groups, rows, columns});
  require(std::max(rows, columns) <= kLongestInnerAxis, "an innermost axis is longer than 65535");
  // Nothing is written, although a sum of no terms is zero.
  if (x.empty()) return;
  run([=] {
    for_each_group(list, list_type, groups, depth, [&](int64_t group, int64_t start, int64_t size) {
      slice(out, 0, group, 1)
          .write(product(slice(x, 1, start, size), slice(weight, 0, start, size),
                         {x.dtype, kKeepDtype}));
    });
  });
}

using UnusedList = Optional<Untouched<InList>>;
using UnusedOutList = Optional<Untouched<OutList>>;

}  // namespace

ACLNN_KERNEL(aclnnGroupedMatmulV4, InList x, InList weight, Optional<InList> biasOptional,
             UnusedList scaleOptional, UnusedList offsetOptional, UnusedList antiquantScaleOptional,
             UnusedList antiquantOffsetOptional, UnusedList perTokenScaleOptional,
             Optional<In> groupListOptional, UnusedList activationInputOptional,
             UnusedList activationQuantScaleOptional, UnusedList activationQuantOffsetOptional,
             int64_t splitItem, int64_t groupType, int64_t groupListType, int64_t actType,
             OutList out, UnusedOutList activationFeatureOutOptional,
             UnusedOutList dynQuantScaleOutOptional) {
  missing_on(k910 | k310P | k310B);
  require(!x.empty() && !weight.empty() && !out.empty(), "a list of tensors is empty");
  require(groupType == kNoGroups || groupType == kGroupedRows || groupType == kGroupedDepth,
          "groupType must be -1, 0 or 2");
  check_emulated(groupType != kNoGroups && x.size() == 1 && weight.size() == 1 && out.size() == 1,
                 "a separate tensor for each group");
  check_emulated(!kSigned.contains(weight[0].dtype), "a quantised weight");
  require(!is_given(scaleOptional) && !is_given(offsetOptional) &&
              !is_given(antiquantScaleOptional) && !is_given(antiquantOffsetOptional) &&
              !is_given(perTokenScaleOptional),
          "only a quantised product takes scales and offsets");
  require(actType == 0, "only a quantised product takes an activation");
  require(!is_given(activationInputOptional) && !is_given(activationQuantScaleOptional) &&
              !is_given(activationQuantOffsetOptional) && activationFeatureOutOptional.empty() &&
              dynQuantScaleOutOptional.empty(),
          "the activation's tensors must be NULL");
  require(splitItem == 2 || splitItem == 3, "for one output, splitItem must be 2 or 3");
  require(groupListType == kRunningTotals || groupListType == kSizes,
          "groupListType must be 0 or 1");
  // The wrapper drops the result of its own check of these.
  check_same_floats({x[0], weight[0], out[0]});
  check_rank(x[0], 2, 2);

  const Tensor& list = groupListOptional;
  require(list && list.dtype == ACL_INT64 && list.rank() == 1, "groupList must be an int64 vector");
  require(list.size() >= 1 && list.size() <= kMostGroups, "there must be 1 to 1024 groups");
  const Tensor& stack = groupType == kGroupedRows ? weight[0] : out[0];
  check_rank(stack, 3, 3);
  require(stack.shape[0] == list.size() || stack.shape[0] == 1,
          "groupList does not have one entry for each group");

  const bool has_bias = is_given(biasOptional);
  require(!has_bias || (groupType == kGroupedRows && biasOptional.size() == 1),
          "a bias must be one tensor, with groupType 0");
  const Tensor bias = has_bias ? biasOptional[0] : Tensor();
  if (groupType == kGroupedRows) {
    multiply_grouped_rows(x[0], weight[0], bias, list, groupListType, out[0]);
  } else {
    multiply_grouped_depth(x[0], weight[0], list, groupListType, out[0]);
  }
  copy_unless_transposed(x[0]);
  copy_unless_transposed(weight[0]);
  copy_unless_dense({bias, list, out[0]});
}
