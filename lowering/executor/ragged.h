// The slices of a ragged all-to-all, whose sizes HCCL takes from the host.
#pragma once

#include "executor/program.h"

namespace jax_aclnn::executor {

// One call of HcclAlltoAllV. Each list has an entry for each rank, and counts elements.
struct RaggedRound {
  std::vector<uint64_t> send_counts, send_offsets, receive_counts, receive_offsets;
};

// Waits for the device, and reads the collective's third tensor. There is a round for each slice
// that a rank sends to one other. Throws if a slice is out of bounds, or two would be written over
// each other, or the two ends disagree on its size.
std::vector<RaggedRound> ReadRounds(const Collective& collective,
                                    const std::vector<Buffer>& buffers, Stream& stream);

}  // namespace jax_aclnn::executor
