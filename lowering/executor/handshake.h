// How the devices of a run agree to start it.
//
// HCCL pairs calls by their order alone, so processes that swap two programs would mix their
// arrays. So a joint run begins with an all-gather of one word from each of its devices, which
// stands for the program. Nothing else is enqueued unless all the words are equal.
#pragma once

#include "executor/rank.h"

namespace jax_aclnn::executor {

// These two are for a turn on the device's stream. This one comes before the run takes its memory.
void PrepareCollectives(const Rank& rank, bool is_deterministic);
// Returns once every device, in every process, has its memory for the same run. Otherwise it throws
// on all of them.
void ShakeHands(const Rank& rank);

// In place of a handshake that this process failed before. It has the others' fail too.
void Decline(const Rank& rank);

}  // namespace jax_aclnn::executor
