#include "executor/ragged.h"

#include <map>

namespace jax_aclnn::executor {
namespace {

// The table's first axis, as select/rules/collectives.py writes it. The last two are what the other
// ranks passed for this one.
enum Column { kInputOffset, kSendSize, kReceiveSize, kTheirOutputOffset, kTheirSendSize, kColumns };

[[noreturn]] void Refuse(const std::string& problem) {
  throw Failure(kFailedPrecondition, "In ragged_all_to_all, " + problem + '.');
}

std::string Rows(int64_t offset, int64_t size) {
  return std::to_string(size) + " rows from row " + std::to_string(offset);
}

// An empty slice may be anywhere. Returns the offset to pass on.
int64_t CheckInside(int64_t offset, int64_t size, const Tensor& array, const char* role) {
  if (size == 0) return 0;
  if (size > 0 && offset >= 0 && offset <= array.shape.at(0) - size) return offset;
  Refuse("a slice of " + Rows(offset, size) + " does not lie within the " + role + ", which has " +
         std::to_string(array.shape[0]));
}

}  // namespace

std::vector<RaggedRound> ReadRounds(const Collective& collective,
                                    const std::vector<Buffer>& buffers, Stream& stream) {
  const Tensor &operand = collective.sent(), &output = collective.received();
  const Tensor& table = collective.tensor(2);
  const size_t ranks = table.shape.at(1), slices = table.shape.at(2);
  std::vector<int64_t> numbers(buffers[table.buffer].bytes / sizeof(int64_t));
  stream.CopyToHost(numbers.data(), {buffers[table.buffer].data, numbers.size() * sizeof(int64_t)});

  const int64_t width = operand.shape.at(1);
  std::vector<RaggedRound> rounds(slices);
  std::map<int64_t, int64_t> written;  // Sizes, by offset.
  for (size_t i = 0; i < ranks * slices; ++i) {
    const auto at = [&](Column column) { return numbers.at(column * ranks * slices + i); };
    const int64_t size = at(kTheirSendSize);
    if (at(kReceiveSize) != size) {
      Refuse("recv_sizes[" + std::to_string(i) + "] is " + std::to_string(at(kReceiveSize)) +
             ", but its sender sends " + std::to_string(size) + " rows");
    }
    const int64_t from = CheckInside(at(kInputOffset), at(kSendSize), operand, "operand");
    const int64_t to = CheckInside(at(kTheirOutputOffset), size, output, "output");
    const auto later = written.lower_bound(to);
    const bool overlaps =
        (later != written.end() && later->first < to + size) ||
        (later != written.begin() && std::prev(later)->first + std::prev(later)->second > to);
    if (size > 0 && overlaps) Refuse("the output's " + Rows(to, size) + " overlap another slice");
    if (size > 0) written[to] = size;

    RaggedRound& round = rounds[i % slices];
    round.send_counts.push_back(at(kSendSize) * width);
    round.send_offsets.push_back(from * width);
    round.receive_counts.push_back(size * width);
    round.receive_offsets.push_back(to * width);
  }
  return rounds;
}

}  // namespace jax_aclnn::executor
