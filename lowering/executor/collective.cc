#include "executor/collective.h"

#include <algorithm>

#include "executor/ragged.h"
#include "runtime/runtime.h"

namespace jax_aclnn::executor {
namespace {

struct Request {
  Buffer sent, received;
  uint64_t sent_count, received_count;
  int type;
  hccl::Communicator communicator;
  acl::Stream stream;
};

uint32_t RankOf(int64_t position, const Group& group) {
  return std::find(group.begin(), group.end(), position) - group.begin();
}

void Permute(Hccl& hccl, const Collective& collective, const Group& group, size_t position,
             const Request& request) {
  std::vector<hccl::Transfer> transfers;
  const auto add = [&](hccl::Direction direction, const Buffer& buffer, int64_t peer) {
    if (peer < 0) return;
    transfers.push_back(
        {direction, buffer.data, request.sent_count, request.type, RankOf(peer, group)});
  };
  add(hccl::kSend, request.sent, collective.targets[position]);
  add(hccl::kReceive, request.received, collective.sources[position]);
  JAX_ACLNN_CALL_HCCL(hccl, HcclBatchSendRecv, transfers.data(),
                      static_cast<uint32_t>(transfers.size()), request.communicator,
                      request.stream);
}

void Call(Hccl& hccl, const Collective& collective, const Group& group, size_t position,
          const Request& request, const std::vector<RaggedRound>& rounds) {
  const auto& [sent, received, sent_count, received_count, type, communicator, stream] = request;
  switch (collective.kind) {
    case Collective::kAllReduce:
      return JAX_ACLNN_CALL_HCCL(hccl, HcclAllReduce, sent.data, received.data, sent_count, type,
                                 collective.reduction, communicator, stream);
    case Collective::kReduceScatter:
      return JAX_ACLNN_CALL_HCCL(hccl, HcclReduceScatter, sent.data, received.data, received_count,
                                 type, collective.reduction, communicator, stream);
    case Collective::kAllGather:
      return JAX_ACLNN_CALL_HCCL(hccl, HcclAllGather, sent.data, received.data, sent_count, type,
                                 communicator, stream);
    case Collective::kAllToAll:
      return JAX_ACLNN_CALL_HCCL(hccl, HcclAlltoAll, sent.data, sent_count / group.size(), type,
                                 received.data, sent_count / group.size(), type, communicator,
                                 stream);
    case Collective::kRagged:
      for (const RaggedRound& round : rounds) {
        JAX_ACLNN_CALL_HCCL(hccl, HcclAlltoAllV, sent.data, round.send_counts.data(),
                            round.send_offsets.data(), type, received.data,
                            round.receive_counts.data(), round.receive_offsets.data(), type,
                            communicator, stream);
      }
      return;
    default:
      return Permute(hccl, collective, group, position, request);
  }
}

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

void PrepareCollectives(const Rank& rank, bool is_deterministic) {
  Communicators& communicators = rank.device.runtime.communicators;
  communicators.SetDeterministic(is_deterministic);
  // Otherwise the stream would go on after a fault, and send bad values to another process.
  if (!rank.joint) return;
  rank.device.stream.StopAtFaults(communicators.hccl.api().aclrtSetStreamFailureMode,
                                  hccl::kStopOnFailure);
  // Work that was enqueued before that may have faulted already.
  if (rank.joint->is_first) rank.device.stream.Synchronize();
}

void Join(Connection& connection, const Rank& rank) {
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

void LeaveRoomForAlgorithms(Device& device) {
  try {
    device.stream.MakeRoom(hccl::BufferBytes());
  } catch (const Error& error) {
    if (error.status != acl::kOutOfMemory) throw;  // Otherwise HCCL may well need none.
  }
}

void EnqueueCollective(const Collective& collective, const std::vector<Group>& groups,
                       const std::vector<Buffer>& buffers, const Rank& rank) {
  Stream& stream = rank.device.stream;
  const Tensor& input = std::get<Tensor>(collective.launch.arguments.at(0).value);
  const Tensor& output = std::get<Tensor>(collective.launch.arguments.at(1).value);
  const Buffer &sent = buffers[input.buffer], &received = buffers[output.buffer];
  const int64_t index = collective.groups[rank.position];
  if (index < 0) {
    const bool is_left_out =
        collective.kind == Collective::kPermute && collective.sources[rank.position] < 0;
    return is_left_out ? void() : stream.EnqueueCopy(received, sent.data);
  }

  const Group& group = groups[index];
  std::vector<RaggedRound> rounds;
  if (collective.kind == Collective::kRagged) rounds = ReadRounds(collective, buffers, stream);
  // To HCCL a bool is a byte.
  const int type = hccl::TypeOf(input.dtype->acl).value_or(hccl::kInt8);
  const uint64_t signature =
      sent.bytes << 16 | type << 8 | collective.kind << 4 | collective.reduction;
  if (!rank.team->Meet(rank.position, group, signature)) {
    throw Failure(kFailedPrecondition,
                  "The devices of a group reached different collectives. Each must take the same "
                  "branches, and as many steps of a loop.");
  }
  rank.team->Commit(stream.is_capturing() ? Team::kCommunicators : Team::kDevices, [&] {
    const auto call = [&](acl::Stream handle) {
      const size_t width = input.dtype->bytes;
      const auto communicator = rank.communicators[index][RankOf(rank.position, group)];
      Call(rank.device.runtime.communicators.hccl, collective, group, rank.position,
           {sent, received, sent.bytes / width, received.bytes / width, type, communicator, handle},
           rounds);
    };
    if (collective.overlaps) return stream.EnqueueAside(Stream::kCollectives, output.buffer, call);
    // A device's collectives run one at a time, and in the same order as its partners'.
    stream.Join(Stream::kCollectives);
    stream.EnqueueTask(call);
  });
}

}  // namespace jax_aclnn::executor
