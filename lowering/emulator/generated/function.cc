#include "emulator/generated/function.h"

#include <algorithm>
#include <cstring>

namespace emulator::generated {
namespace {

// The last three of the grid's six arguments are the block's number, which the host does not pass.
constexpr size_t kBlockNumbers = 3;

}  // namespace

uint64_t sync_address(int32_t device) { return (uint64_t{0x40} << 48) + 4096 * device; }

std::vector<int64_t> Function::read_arguments(std::string_view block, uint32_t blocks) const {
  const auto require = [&](bool holds, const std::string& problem) {
    if (!holds) violate("bad_argument", kBadRuntimeParameter, name + ": " + problem);
  };
  size_t end = 0;
  const auto take = [&](size_t bytes) {
    int64_t value = 0;
    end = round_up(end, bytes) + bytes;
    require(end <= block.size(), "the block of arguments is too short");
    std::memcpy(&value, &block[end - bytes], bytes);
    return value;
  };
  require(take(8) == static_cast<int64_t>(sync_address(current_device())),
          "the first argument is not this device's sync address");
  std::vector<int64_t> arguments;
  for (size_t i = 0; i + kBlockNumbers < parameters_.size(); ++i) {
    const auto& [kind, element, shape] = parameters_[i];
    arguments.push_back(kind == Type::kMemref ? take(8)
                                              : wrap(take(bit_width(element) / 8), element));
  }
  require(round_up(end, 8) >= block.size(), "the block of arguments is too long");
  require(arguments[0] == 0 && arguments[1] == 0, "the lock and the workspace should be null");
  require(std::equal(arguments.end() - 3, arguments.end(),
                     std::array<int64_t, 3>{blocks, 1, 1}.begin()),
          "the grid is not the number of blocks, 1 and 1");
  return arguments;
}

std::vector<Range> Function::ranges(const std::vector<int64_t>& arguments, uint32_t blocks) const {
  return run(arguments, blocks, true);
}

void Function::run(const std::vector<int64_t>& arguments, uint32_t blocks) const {
  run(arguments, blocks, false);
}

// The blocks run last first, since nothing promises an order. The machine's lock guards `lanes`.
std::vector<Range> Function::run(const std::vector<int64_t>& arguments, uint32_t blocks,
                                 bool is_dry) const {
  static auto& lanes = *new std::vector<Lane>;
  lanes.resize(std::max(lanes.size(), lane_count_));
  Core core{is_dry, arguments, lanes.data(), {}, {}};
  core.scalars.resize(value_count_);
  std::vector<Range> ranges;
  for (uint32_t block = blocks; block-- > 0;) {
    core.scalars[arguments.size()] = block;
    core.touched.assign(copy_count_, {});
    core.last_loads.assign(copy_count_, {});
    for (const Step& step : body_) step(core);
    std::copy_if(core.touched.begin(), core.touched.end(), std::back_inserter(ranges),
                 [](const Range& range) { return range.bytes > 0; });
  }
  std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) {
    return std::pair(a.written, a.begin) < std::pair(b.written, b.begin);
  });
  std::vector<Range> joined;
  for (const Range& range : ranges) {
    Range* last = joined.empty() ? nullptr : &joined.back();
    if (last && last->written == range.written && range.begin <= last->end()) {
      last->bytes = std::max(last->end(), range.end()) - last->begin;
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

}  // namespace emulator::generated
