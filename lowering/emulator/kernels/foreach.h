// The framework that the foreach kernels are generated from.
#pragma once

#include "emulator/kernel.h"

namespace emulator {

using OutputList = std::vector<Output>;

// Returns how many leading members the kernel really processes: the A2 and A3 stop at 50.
// The lists hold floats, or one of the dtypes `also`.
size_t check_foreach(std::vector<TensorList> lists, const OutputList& out, Dtypes also = {});

// Up to CANN 9.1, the 950's kernels that share one tiling routine refuse a longer list.
inline void check_short_list_on_950(const TensorList& list) {
  require(!on(k950) || list.size() <= 50, "a tensor list has more than 50 members", kTilingError);
}

// One member of each list, as an elementwise kernel sees them.
struct Member {
  TensorList inputs;
  Output out;
  int64_t size;
};
std::vector<Member> check_members(const std::vector<TensorList>& lists, const OutputList& out,
                                  Dtypes also = {});

// `scalar`, if present, is the loop's last operand.
void run_members(const std::vector<Member>& members, const detail::Loop& loop,
                 const Tensor& scalar = {});

// A whole elementwise kernel. The formula takes one element from each list.
template <class F, class... Lists>
void foreach_map(const OutputList& out, F f, const Lists&... lists) {
  const std::vector<Member> members = check_members({lists...}, out);
  run_members(members, detail::loop_for<sizeof...(lists)>(out[0].dtype, f));
}

}  // namespace emulator
