#include "executor/collective.h"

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

}  // namespace

void LeaveRoomForAlgorithms(Device& device, bool is_required) {
  try {
    device.stream.MakeRoom(hccl::BufferBytes());
  } catch (const Error& error) {
    if (error.status != acl::kOutOfMemory) throw;
    if (!is_required) return;  // HCCL may well need none.
    throw CurrentFailure("needed for",
                         "HCCL's scratch memory, which may take twice HCCL_BUFFSIZE megabytes");
  }
}

void EnqueueCollective(const Collective& collective, const std::vector<Group>& groups,
                       const std::vector<Buffer>& buffers, const Rank& rank) {
  Stream& stream = rank.device.stream;
  const Tensor &input = collective.sent(), &output = collective.received();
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
