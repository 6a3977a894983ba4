// The collectives' entry points, and the checks that one rank can make alone.
#include <algorithm>
#include <tuple>

#include "emulator/hccl/state.h"

namespace emulator {
namespace {

constexpr uint64_t kLargestCount = 0x7FFFFFFFF;

// In the order of HcclDataType.
constexpr aclDataType kDtypes[] = {ACL_INT8,   ACL_INT16,  ACL_INT32,  ACL_FLOAT16,
                                   ACL_FLOAT,  ACL_INT64,  ACL_UINT64, ACL_UINT8,
                                   ACL_UINT16, ACL_UINT32, ACL_DOUBLE, ACL_BF16};

aclDataType check_data(uint64_t count, HcclDataType type, Dtypes allowed) {
  require(count <= kLargestCount, "the count is above " + std::to_string(kLargestCount),
          HCCL_E_PARA);
  require(type >= 0 && static_cast<size_t>(type) < std::size(kDtypes),
          "data type " + std::to_string(type) + " is not supported", HCCL_E_NOT_SUPPORT);
  require(allowed.contains(kDtypes[type]),
          std::string(dtype_name(kDtypes[type])) + " is not supported here", HCCL_E_NOT_SUPPORT);
  return kDtypes[type];
}

aclDataType check_transfer(uint64_t count, HcclDataType type) {
  return check_data(count, type, floats() | kSigned | kUnsigned | ACL_DOUBLE);
}

aclDataType check_reduction(uint64_t count, HcclDataType type, HcclReduceOp op) {
  const Dtypes integers = dtypes_by_chip({{kA2 | kA3 | k950, kSigned},
                                          {k950, {ACL_UINT64, ACL_DOUBLE}},
                                          {k910, {ACL_INT8, ACL_INT32, ACL_INT64}},
                                          {k310P, {ACL_INT8, ACL_INT16, ACL_INT32}}});
  const aclDataType dtype = check_data(count, type, floats() | integers);
  require(op >= HCCL_REDUCE_SUM && op <= HCCL_REDUCE_MIN, "op is no HcclReduceOp", HCCL_E_PARA);
  const bool is_missing = (op == HCCL_REDUCE_PROD && (dtype == ACL_INT16 || dtype == ACL_BF16)) ||
                          (op != HCCL_REDUCE_SUM && dtype == ACL_INT16 && on(k310P));
  require(!is_missing, std::string("this reduction does not take ") + dtype_name(dtype),
          HCCL_E_NOT_SUPPORT);
  return dtype;
}

std::shared_ptr<Rank> check_pointers(HcclComm comm, const void* send, const void* receive,
                                     aclrtStream stream) {
  require_pointer(stream, "stream", HCCL_E_PTR);
  require_pointer(send, "sendBuf", HCCL_E_PTR);
  require_pointer(receive, "recvBuf", HCCL_E_PTR);
  return find_rank(comm);
}

Piece piece(const void* buffer, uint64_t count, aclDataType dtype, int32_t peer = -1) {
  return {reinterpret_cast<uintptr_t>(buffer), count * dtype_size(dtype), dtype, peer};
}

void require_apart(const Piece& a, const Piece& b) {
  if (overlap({a.address, a.bytes, true}, {b.address, b.bytes, true})) {
    violate("overlap", HCCL_E_PARA, "a buffer that is received into overlaps another");
  }
}

void require_received_apart(const Request& request) {
  for (const Piece& out : request.receives) {
    for (const auto* side : {&request.sends, &request.receives}) {
      for (const Piece& other : *side) {
        if (&other != &out && out.bytes && other.bytes) require_apart(out, other);
      }
    }
  }
}

// In place, the smaller buffer must be exactly the rank's own share of the larger.
void require_apart_or_in_place(const Piece& small, const Piece& large, int32_t share) {
  if (small.address != large.address + share * small.bytes) require_apart(small, large);
}

void reduce(const char* function, void* send, void* receive, uint64_t count, HcclDataType type,
            HcclReduceOp op, bool is_scattered, HcclComm comm, aclrtStream stream) {
  if (count == 0) return;
  const auto rank = check_pointers(comm, send, receive, stream);
  const aclDataType dtype = check_reduction(count, type, op);
  const Piece in = piece(send, count * (is_scattered ? rank->group->devices.size() : 1), dtype);
  const Piece out = piece(receive, count, dtype);
  if (in.address % dtype_size(dtype) || out.address % dtype_size(dtype)) {
    violate("misaligned", HCCL_E_PARA, "a reduction's buffers must be aligned to an element");
  }
  require_apart_or_in_place(out, in, is_scattered ? rank->index : 0);
  submit(rank, {function, count, op, {in}, {out}, is_scattered}, stream);
}

}  // namespace
}  // namespace emulator

using namespace emulator;

HcclResult HcclAllReduce(void* sendBuf, void* recvBuf, uint64_t count, HcclDataType dataType,
                         HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  const char* const function = __func__;
  return hccl_call(function, [&] {
    reduce(function, sendBuf, recvBuf, count, dataType, op, false, comm, stream);
  });
}

HcclResult HcclReduceScatter(void* sendBuf, void* recvBuf, uint64_t recvCount,
                             HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                             aclrtStream stream) {
  const char* const function = __func__;
  return hccl_call(function, [&] {
    reduce(function, sendBuf, recvBuf, recvCount, dataType, op, true, comm, stream);
  });
}

HcclResult HcclAllGather(void* sendBuf, void* recvBuf, uint64_t sendCount, HcclDataType dataType,
                         HcclComm comm, aclrtStream stream) {
  const char* const function = __func__;
  return hccl_call(function, [&] {
    if (sendCount == 0) return;
    const auto rank = check_pointers(comm, sendBuf, recvBuf, stream);
    const aclDataType dtype = check_transfer(sendCount, dataType);
    const Piece in = piece(sendBuf, sendCount, dtype);
    const Piece out = piece(recvBuf, sendCount * rank->group->devices.size(), dtype);
    require_apart_or_in_place(in, out, rank->index);
    submit(rank, {function, sendCount, std::nullopt, {in}, {out}}, stream);
  });
}

HcclResult HcclAlltoAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                        const void* recvBuf, uint64_t recvCount, HcclDataType recvType,
                        HcclComm comm, aclrtStream stream) {
  const char* const function = __func__;
  return hccl_call(function, [&] {
    if (sendCount == 0 && recvCount == 0) return;
    const auto rank = check_pointers(comm, sendBuf, recvBuf, stream);
    require(sendCount == recvCount, "sendCount and recvCount differ", HCCL_E_PARA);
    require(sendType == recvType, "sendType and recvType differ", HCCL_E_PARA);
    require(sendBuf != recvBuf, "sendBuf and recvBuf are the same", HCCL_E_PARA);
    const aclDataType dtype = check_transfer(sendCount, sendType);
    const uint64_t total = sendCount * rank->group->devices.size();
    const Piece in = piece(sendBuf, total, dtype), out = piece(recvBuf, total, dtype);
    require_apart(in, out);
    submit(rank, {function, sendCount, std::nullopt, {in}, {out}, true}, stream);
  });
}

// Each list has a uint64_t for each rank, on the host. All ranks take part, even with no elements.
HcclResult HcclAlltoAllV(const void* sendBuf, const void* sendCounts, const void* sdispls,
                         HcclDataType sendType, const void* recvBuf, const void* recvCounts,
                         const void* rdispls, HcclDataType recvType, HcclComm comm,
                         aclrtStream stream) {
  const char* const function = __func__;
  return hccl_call(function, [&] {
    const auto rank = check_pointers(comm, sendBuf, recvBuf, stream);
    for (const void* list : {sendCounts, sdispls, recvCounts, rdispls}) {
      require_pointer(list, "a list of counts or offsets", HCCL_E_PTR);
    }
    require(sendType == recvType, "sendType and recvType differ", HCCL_E_PARA);
    require(sendBuf != recvBuf, "sendBuf and recvBuf are the same", HCCL_E_PARA);
    const auto pieces = [&](const void* buffer, const void* counts, const void* offsets) {
      std::vector<Piece> all;
      for (size_t peer = 0; peer < rank->group->devices.size(); ++peer) {
        const uint64_t count = static_cast<const uint64_t*>(counts)[peer];
        Piece& each = all.emplace_back(piece(buffer, count, check_transfer(count, sendType), peer));
        each.address += static_cast<const uint64_t*>(offsets)[peer] * dtype_size(each.dtype);
      }
      return all;
    };
    Request request{function, 0, std::nullopt, pieces(sendBuf, sendCounts, sdispls),
                    pieces(recvBuf, recvCounts, rdispls)};
    require_received_apart(request);
    submit(rank, std::move(request), stream);
  });
}

HcclResult HcclBatchSendRecv(HcclSendRecvItem* sendRecvInfo, uint32_t itemNum, HcclComm comm,
                             aclrtStream stream) {
  const char* const function = __func__;
  return hccl_call(function, [&] {
    if (itemNum == 0) return;
    require_pointer(stream, "stream", HCCL_E_PTR);
    require_pointer(sendRecvInfo, "sendRecvInfo", HCCL_E_PTR);
    const auto rank = find_rank(comm);
    require(!on(k310P), "this chip has no batched transfers", HCCL_E_NOT_SUPPORT);
    Request request{function, 0, std::nullopt, {}, {}};
    for (uint32_t i = 0; i < itemNum; ++i) {
      const HcclSendRecvItem& item = sendRecvInfo[i];
      const aclDataType dtype = check_transfer(item.count, item.dataType);
      require(item.remoteRank < rank->group->devices.size(), "remoteRank is no rank", HCCL_E_PARA);
      require(item.sendRecvType == HCCL_SEND || item.sendRecvType == HCCL_RECV,
              "sendRecvType is no HcclSendRecvType", HCCL_E_PARA);
      require_pointer(item.buf, "buf", HCCL_E_PTR);
      auto& side = item.sendRecvType == HCCL_SEND ? request.sends : request.receives;
      side.push_back(piece(item.buf, item.count, dtype, item.remoteRank));
    }
    require_received_apart(request);
    // HCCL sorts the items, so those for one peer pair up by size and type before their order.
    for (auto* side : {&request.sends, &request.receives}) {
      std::stable_sort(side->begin(), side->end(), [](const Piece& a, const Piece& b) {
        return std::tie(a.peer, a.bytes, a.dtype) < std::tie(b.peer, b.bytes, b.dtype);
      });
    }
    submit(rank, std::move(request), stream);
  });
}
