// What a collective reads and writes.
#include <algorithm>
#include <cstring>

#include "emulator/hccl/state.h"

namespace emulator {
namespace {

// No source says what a maximum makes of NaN. Here that depends on the order.
template <class T>
T combine(HcclReduceOp op, T a, T b) {
  if (op == HCCL_REDUCE_SUM) return a + b;
  if (op == HCCL_REDUCE_PROD) return a * b;
  return op == HCCL_REDUCE_MAX ? std::max(a, b) : std::min(a, b);
}

// Each step rounds to the dtype, as the buffers between the devices do.
template <class T>
void reduce(const std::vector<const unsigned char*>& parts, const Request& request,
            unsigned char* out) {
  const aclDataType dtype = request.sends[0].dtype;
  const auto count = static_cast<int64_t>(request.count);
  // No source says whether narrow integers wrap, so they do what a caller would least expect.
  const int64_t limit = dtype == ACL_INT8 ? INT8_MAX : dtype == ACL_INT16 ? INT16_MAX : 0;
  const detail::Converter load = detail::loader(dtype, dtype_of<T>());
  std::vector<T> total(count), next(count);
  load(parts[0], total.data(), count, 1);
  for (size_t part = 1; part < parts.size(); ++part) {
    load(parts[part], next.data(), count, 1);
    for (int64_t i = 0; i < count; ++i) {
      total[i] = combine(*request.reduction, total[i], next[i]);
      if (limit) total[i] = std::clamp<T>(total[i], -limit - 1, limit);
    }
    detail::round_to(dtype, dtype_of<T>(), total.data(), count);
  }
  detail::storer(dtype_of<T>(), dtype, on(kSaturating))(total.data(), out, count, 1);
}

const Offer& offer_of(const Exchange& exchange, int32_t rank) {
  return rank == exchange.own->rank ? *exchange.own : *exchange.partners.at(rank);
}

void receive_from_peers(const Exchange& exchange) {
  std::map<int32_t, size_t> next_send;  // by peer
  for (const Piece& out : exchange.own->request->receives) {
    const Offer& sender = offer_of(exchange, out.peer);
    size_t& i = next_send[out.peer];
    while (sender.request->sends.at(i).peer != exchange.own->rank) ++i;
    if (out.bytes && i < sender.sent.size()) {
      std::memcpy(task_bytes(out.address, out.bytes), sender.sent[i].data(), out.bytes);
    }
    ++i;
  }
}

}  // namespace

// A rank that faults here still arrives. The others get no error, and find NaN in their results.
void read_sent(Offer& offer) {
  const Request& request = *offer.request;
  offer.has_arrived = true;
  for (const Piece& in : request.sends) {
    const unsigned char* bytes = in.bytes ? task_bytes(in.address, in.bytes) : nullptr;
    offer.sent.emplace_back(bytes, bytes + in.bytes);
  }
  for (const Piece& out : request.receives) {
    if (out.bytes) std::memset(task_bytes(out.address, out.bytes), kPoison, out.bytes);
  }
}

void write_received(const Exchange& exchange, uint64_t turn) {
  const Offer& own = *exchange.own;
  const Request& request = *own.request;
  if (request.count == 0) return receive_from_peers(exchange);
  const Piece& out = request.receives[0];
  const uint64_t share = request.count * dtype_size(out.dtype);
  std::vector<const unsigned char*> parts;
  for (size_t rank = 0; rank < own.group->devices.size(); ++rank) {
    const Offer& offer = offer_of(exchange, rank);
    if (offer.sent.empty()) return;
    parts.push_back(offer.sent[0].data() + (request.is_scattered ? own.rank * share : 0));
  }
  unsigned char* bytes = task_bytes(out.address, out.bytes);
  if (!request.reduction) {
    for (size_t i = 0; i < parts.size(); ++i) std::memcpy(bytes + i * share, parts[i], share);
    return;
  }
  // All the ranks get the same bits, but the next call need not.
  if (!request.is_deterministic) {
    std::rotate(parts.begin(), parts.begin() + turn % parts.size(), parts.end());
  }
  with_exact_type(out.dtype, [&](auto zero) { reduce<decltype(zero)>(parts, request, bytes); });
}

}  // namespace emulator
