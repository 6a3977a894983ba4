#include "executor/connection.h"

#include <algorithm>

#include "runtime/runtime.h"

namespace jax_aclnn::executor {
namespace {

// The group's first device in this process does it for the others here.
void FindRoot(Connection& connection, const Rank& rank) {
  const Group &group = connection.group, &here = rank.team->everyone;
  const auto is_here = [&](int64_t each) { return std::count(here.begin(), here.end(), each); };
  const auto first = std::find_if(group.begin(), group.end(), is_here);
  if (*first != static_cast<int64_t>(rank.position)) return;
  auto& bytes = connection.root.bytes;
  if (first != group.begin()) {
    const auto check = [&] { rank.team->CheckNotFailed(); };
    rank.job->Await(*rank.joint, connection.topic, check).copy(bytes, sizeof bytes);
    return;
  }
  JAX_ACLNN_CALL_HCCL(rank.device.runtime.communicators.hccl, HcclGetRootInfo, &connection.root);
  if (std::all_of(group.begin(), group.end(), is_here)) return;
  rank.job->Publish(*rank.joint, connection.topic, {bytes, sizeof bytes});
}

}  // namespace

void JoinCommunicator(Connection& connection, const Rank& rank) {
  const Group& group = connection.group;
  const uint32_t own = RankOf(rank.position, group);
  if (own == group.size()) return;
  Hccl& hccl = rank.device.runtime.communicators.hccl;
  Stream& stream = rank.device.stream;
  const auto meet = [&] { rank.team->Meet(rank.position, group, 0); };
  TurnRange turns;
  rank.device.FinishWatching();
  rank.device.Use(turns, [&] {
    stream.Synchronize();  // If this fails, graphs must go with nothing queued.
    const Memory numbers = stream.Allocate(2 * Padded(sizeof(int32_t)));
    Noting("needed for", "HCCL's buffers, which take twice HCCL_BUFFSIZE megabytes",
           [&] { stream.MakeRoom(hccl::BufferBytes()); });
    // HcclCommInitAll does the same on threads of its own, but keeps their errors to itself.
    meet();
    rank.device.runtime.communicators.SetDeterministic(false);
    FindRoot(connection, rank);
    meet();
    hccl::Communicator handle = nullptr;
    try {
      JAX_ACLNN_CALL_HCCL(hccl, HcclCommInitRootInfo, group.size(), &connection.root, own, &handle);
    } catch (const Error& error) {
      // A rank that only waited in vain lets the one that it waited for tell the cause.
      if (error.status == hccl::kTimeout) meet();
      throw;
    }
    connection.handles[own] = handle;
    meet();
    rank.team->Commit(Team::kCommunicators, [&] {
      stream.EnqueueTask([&](acl::Stream on) {
        void* const result = static_cast<char*>(numbers.get()) + Padded(sizeof(int32_t));
        JAX_ACLNN_CALL_HCCL(hccl, HcclAllReduce, numbers.get(), result, 1, hccl::kInt32,
                            hccl::kMaximum, handle, on);
      });
    });
    // It is enqueued here, so it must be on all.
    rank.team->Commit(Team::kDevices, meet);
    stream.Synchronize();
  });
}

}  // namespace jax_aclnn::executor
