#include "emulator/kernels/foreach.h"

namespace emulator {
namespace {

constexpr size_t kLongestList = 256, kMembersTiledByA2 = 50;

// A kernel sees each member as a flat run of the first member's dtype.
template <class View>
View flat(View tensor, aclDataType dtype, int64_t size) {
  if (!tensor.strides.empty()) return tensor;
  tensor.dtype = dtype;
  tensor.shape = {size};
  return tensor;
}

}  // namespace

size_t check_foreach(std::vector<TensorList> lists, const OutputList& out, Dtypes also) {
  mark_generated();
  missing_on(k910 | k310P | k310B);
  lists.emplace_back(out.begin(), out.end());
  for (const TensorList& list : lists) {
    require(!list.empty(), "a tensor list has no members", kParamNull);
    require(list.size() <= kLongestList, "a tensor list has more than 256 members");
    check_dtypes({list[0]}, floats() | also);
    check_same_dtype({lists[0][0], list[0]});
    require(list.size() == lists[0].size(), "the lists differ in length", kTilingError);
  }
  add_workspace(1);
  if (on(k950)) return out.size();  // its tiling checks nothing more
  const size_t count = std::min(out.size(), kMembersTiledByA2);
  for (const TensorList& list : lists) {
    for (size_t i = 0; i < count; ++i) {
      if (list[i].dtype != list[0].dtype) {
        refuse(with_dtype(list[i]) + ", but " + with_dtype(list[0]), kTilingError);
      }
      if (list[i].rank() > 8) refuse(with_shape(list[i]) + ", of rank above 8", kTilingError);
    }
  }
  return count;
}

std::vector<Member> check_members(const std::vector<TensorList>& lists, const OutputList& out,
                                  Dtypes also) {
  std::vector<Member> members(check_foreach(lists, out, also));
  for (size_t i = 0; i < members.size(); ++i) {
    require(out[i].strides.empty(), "the outputs must be contiguous");
    const Tensor& first = lists[0][i];
    const auto check_fits = [&](const Tensor& other) {
      if (other.size() >= first.size() || on(k950)) return;
      refuse(with_shape(other) + ", but " + with_shape(first), kTilingError);
    };
    check_fits(out[i]);
    members[i] = {{}, flat(out[i], out[0].dtype, out[i].size()), first.size()};
    for (const TensorList& list : lists) {
      check_fits(list[i]);
      members[i].inputs.push_back(flat(list[i], out[0].dtype, first.size()));
    }
  }
  return members;
}

void run_members(const std::vector<Member>& members, const detail::Loop& loop,
                 const Tensor& scalar) {
  run([=] {
    for (Member member : members) {
      if (scalar)
        member.inputs.push_back(broadcast_to(flat(scalar, scalar.dtype, 1), {member.size}));
      detail::apply(loop, member.inputs, member.out, member.size);
    }
  });
}

}  // namespace emulator
