// Ranks in other processes. Each process keeps its own copy of their group, and of each call that
// they make with its ranks, so the same code pairs and checks them all.
//
// Nothing tells that a process has died, as with HCCL. Its ranks only never arrive.
#pragma once

#include "emulator/hccl/state.h"

namespace emulator {

// Devices of other processes have numbers below kAbsent.
inline bool is_remote(int32_t device) { return device < kAbsent; }
std::string name_of_device(int32_t device);

// This process's copy of a group, or a new one. It starts to listen.
std::shared_ptr<Group> group_at(const std::string& root, uint64_t number);
// Asks the root's process to let this rank join.
void tell_join(const Group& group, uint32_t count, uint32_t rank, int32_t device);
// Tells the group's other processes who has joined, or why it has broken.
void tell_group(const Group& group);

// These tell the partners' processes of a call, and later of what it sends.
void tell_call(const Exchange& exchange);
void tell_sent(const Exchange& exchange);
// Has the partner's process run its stream up to that call, since work runs only when needed.
void ask_to_arrive(const Offer& partner);

}  // namespace emulator
