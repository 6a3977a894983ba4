// Pairing each rank's call with its partners', and queueing it.
#include <algorithm>
#include <utility>

#include "emulator/hccl/remote.h"
#include "emulator/mspti.h"

namespace emulator {
namespace {

constexpr size_t kCollectivesKept = 4096;

// Unlike std::thread::id, never reused.
uint64_t thread_number() {
  static uint64_t last = 0;
  thread_local const uint64_t number = ++last;
  return number;
}

const char* reduction_name(const Request& request) {
  static const char* const names[] = {"sum", "prod", "max", "min"};
  return request.reduction ? names[*request.reduction] : "";
}

std::string list(const std::vector<Piece>& pieces, int32_t peer) {
  std::string text;
  for (const Piece& piece : pieces) {
    if (piece.peer != peer) continue;
    text += (text.empty() ? "" : ", ") + std::to_string(piece.bytes / dtype_size(piece.dtype)) +
            " " + dtype_name(piece.dtype);
  }
  return "[" + text + "]";
}

// What the offer's rank and `peer` must agree on, in words that are the same from both sides.
std::string terms(const Offer& offer, int32_t peer) {
  const Request& request = *offer.request;
  std::string text = request.function;
  if (request.count > 0) {
    text += " of " + std::to_string(request.count) + " " + dtype_name(request.sends[0].dtype);
    if (request.reduction) text += std::string(" by ") + reduction_name(request);
    if (request.is_deterministic) text += ", in a fixed order";
  } else {
    std::string up = list(request.sends, peer), down = list(request.receives, peer);
    if (offer.rank > peer) std::swap(up, down);
    text += " with " + up + " to the higher rank and " + down + " to the lower";
  }
  const char* const modes[] = {"", " in a capture", " in a replay"};
  return text + modes[offer.mode];
}

std::string device_of(const Offer& offer, int32_t rank) {
  return name_of_device(offer.group->devices[rank]);
}

std::string disagreement(const Exchange& first, const Exchange& second) {
  const Offer &a = *first.own, &b = *second.own;
  const std::string one = device_of(a, a.rank), other = device_of(b, b.rank);
  if (a.group != b.group)
    return one + " and " + other + " use two communicators in different orders";
  if (terms(a, b.rank) != terms(b, a.rank)) {
    return one + " called " + terms(a, b.rank) + ", but " + other + " called " + terms(b, a.rank);
  }
  // Only a call of this process has its capture at hand.
  const auto differs = [](const Exchange& exchange, const Offer& partner) {
    if (!exchange.captured_as) return false;
    const auto& captured_with = exchange.captured_as->partners.at(partner.rank);
    return !captured_with || captured_with->serial != partner.captured_as;
  };
  if (differs(first, b) || differs(second, a)) {
    return one + " and " + other + " replay graphs that were not captured together";
  }
  return "";
}

void pair_up(Exchange& first, Exchange& second) {
  const Offer &a = *first.own, &b = *second.own;
  const char* const function = b.request->function;
  if (const std::string problem = disagreement(first, second); !problem.empty()) {
    break_group(*b.group, "collective_mismatch", function, HCCL_E_PARA, problem);
    a.group->failure = problem;
    a.group->failure_status = HCCL_E_PARA;
    return;
  }
  // Any call may have to set up a link, which would block that thread for good.
  if (a.thread == b.thread && a.mode != Offer::kReplayed) {
    record_violation(
        "one_thread_for_two_ranks", function,
        "one thread called for " + device_of(a, a.rank) + " and " + device_of(b, b.rank));
  }
  first.partners[b.rank] = second.own;
  second.partners[a.rank] = first.own;
}

std::shared_ptr<Exchange> offer(const Rank& rank, std::shared_ptr<const Request> request,
                                Offer::Mode mode, std::shared_ptr<Exchange> captured_as) {
  static uint64_t last_serial = 0;
  const auto own = std::make_shared<Offer>();
  own->request = std::move(request);
  own->group = rank.group;
  own->rank = rank.index;
  own->mode = mode;
  own->thread = thread_number();
  own->serial = ++last_serial;
  own->captured_as = captured_as ? captured_as->own->serial : 0;
  const auto exchange = announce(own, std::move(captured_as));
  tell_call(*exchange);
  return exchange;
}

std::string missing(const Exchange& exchange, int32_t rank) {
  const Offer& own = *exchange.own;
  return device_of(own, own.rank) + " waited for " + device_of(own, rank) +
         ", which never reached " + terms(own, rank);
}

bool was_aborted(const Offer& offer) {
  const auto stream = offer.stream.lock();
  return stream && stream->aborts != offer.aborts && !offer.has_finished;
}

// Runs the partners' streams up to this call. It is also true once waiting is of no use.
bool can_finish(Exchange& exchange) {
  Group& group = *exchange.own->group;
  const char* const function = exchange.own->request->function;
  for (const auto& [rank, partner] : exchange.partners) {
    if (!group.failure.empty()) break;
    if (partner && partner->has_arrived) continue;
    if (partner && is_remote(group.devices[rank])) ask_to_arrive(*partner);
    const auto stream = partner && !was_aborted(*partner) ? partner->stream.lock() : nullptr;
    if (stream && stream->is_advancing) {
      break_group(group, "collective_mismatch", function, HCCL_E_TIMEOUT,
                  "the streams wait for each other in a circle: " + missing(exchange, rank));
      break;
    }
    if (stream && advance(*stream, partner->position) && partner->has_arrived) continue;
    if (!exchange.waiting_since) exchange.waiting_since = Clock::now();
    if (Clock::now() - *exchange.waiting_since <= machine().patience) return !group.failure.empty();
    break_group(group, "missing_rank", function, HCCL_E_TIMEOUT, missing(exchange, rank));
  }
  return true;
}

std::vector<Range> ranges_of(const Request& request) {
  std::vector<Range> ranges;
  for (const Piece& in : request.sends) ranges.push_back({in.address, in.bytes, false});
  for (const Piece& out : request.receives) ranges.push_back({out.address, out.bytes, true});
  return ranges;
}

// One communicator has one pair of staging buffers, so its calls must not overlap.
void check_follows_latest(const Rank& rank, const Stream& stream, const char* function) {
  const auto other = rank.latest ? rank.latest->stream.lock() : nullptr;
  if (!other || rank.latest->has_finished) return;
  if (was_aborted(*rank.latest)) {
    return break_group(*rank.group, "use_after_abort", function, HCCL_E_INTERNAL,
                       "a call on this communicator was aborted, so its ranks are out of step");
  }
  const auto wait = stream.waits_for.find(other);
  if (other.get() == &stream) return;
  if (wait != stream.waits_for.end() && wait->second > rank.latest->position) return;
  record_violation("concurrent_collectives", function,
                   "the communicator's last call, on another stream, may run at the same time");
}

void log(const Rank& rank, const Request& request) {
  const auto bytes = [](const std::vector<Piece>& pieces) {
    uint64_t total = 0;
    for (const Piece& piece : pieces) total += piece.bytes;
    return total;
  };
  const Piece& first = (request.sends.empty() ? request.receives : request.sends)[0];
  std::deque<CollectiveRecord>& records = machine().records.collectives;
  if (records.size() == kCollectivesKept) records.pop_front();
  std::vector<int32_t> devices = rank.group->devices;
  std::replace_if(devices.begin(), devices.end(), is_remote, kAbsent);
  records.push_back({request.function, rank.device, devices, dtype_name(first.dtype),
                     reduction_name(request), bytes(request.sends), bytes(request.receives)});
}

void queue_tasks(Rank& rank, const std::shared_ptr<Exchange>& exchange, Stream& stream) {
  const std::shared_ptr<Offer> own = exchange->own;
  const Request& request = *own->request;
  const auto timer = time_collective(request.function, own->mode == Offer::kReplayed, stream);
  push(stream, {request.function, {}, [exchange, start = timer.first] {
                  start();
                  read_sent(*exchange->own);
                  tell_sent(*exchange);
                }});
  own->stream = stream.weak_from_this();
  own->position = stream.queued;
  own->aborts = stream.aborts;
  const uint64_t turn = request.reduction ? rank.reductions++ : 0;
  const auto finish = [exchange, turn, end = timer.second] {
    exchange->own->has_finished = true;
    machine().mutex.wake_all();
    const std::string& failure = exchange->own->group->failure;
    if (!failure.empty()) throw Error{kWaitTimedOut, failure, nullptr, true};
    write_received(*exchange, turn);
    end();
  };
  push(stream, {request.function, ranges_of(request), finish,
                [exchange] { return can_finish(*exchange); }});
  stream.queue.back().is_collective = true;
  rank.latest = own;
  log(rank, request);
  machine().mutex.wake_all();
}

void replay(Rank& rank, const std::shared_ptr<Exchange>& captured, Stream& stream) {
  const auto& request = captured->own->request;
  if (rank.state == Rank::kDestroyed) {
    return push(stream, {request->function, {}, [] {
                           violate("use_after_destroy", kDeviceFault,
                                   "the graph's communicator was destroyed");
                         }});
  }
  check_follows_latest(rank, stream, request->function);
  queue_tasks(rank, offer(rank, request, Offer::kReplayed, captured), stream);
}

// HCCL links the ranks when it first uses an algorithm, and the call blocks until they all come.
// The choice of algorithm depends on the size, so here any new kind of call does.
void link_if_new(Rank& rank, const Exchange& exchange) {
  std::string kind;
  for (const auto& entry : exchange.partners) {
    kind += std::to_string(entry.first) + terms(*exchange.own, entry.first);
  }
  if (!rank.linked.insert(kind).second) return;
  const auto absent = [&] {
    return std::find_if(exchange.partners.begin(), exchange.partners.end(),
                        [](const auto& entry) { return !entry.second; });
  };
  rank.state = Rank::kLinking;
  wait_for_ranks(
      exchange.own->request->function, *rank.group, rank.device,
      [&] { return rank.state == Rank::kDestroyed || absent() == exchange.partners.end(); },
      [&] { return missing(exchange, absent()->first); });
  require(rank.state != Rank::kDestroyed, "another thread destroyed the communicator",
          HCCL_E_INTERNAL);
}

void check_caller(Rank& rank) {
  if (current_device() != rank.device) {
    violate("wrong_device", HCCL_E_PARA,
            "the communicator is for device " + std::to_string(rank.device));
  }
  if (!rank.context) rank.context = current_context();
  if (rank.context != current_context()) {
    violate("wrong_context", HCCL_E_PARA, "the communicator was first used in another context");
  }
  if (rank.state != Rank::kIdle || links().busy_devices.count(rank.device)) {
    violate("concurrent_collectives", HCCL_E_INTERNAL,
            "another thread is inside HCCL on device " + std::to_string(rank.device));
  }
}

// Marks the communicator for as long as a call may wait.
struct InUse {
  explicit InUse(Rank& rank) : rank(rank) { rank.state = Rank::kInUse; }
  ~InUse() { rank.state = rank.state == Rank::kDestroyed ? Rank::kDestroyed : Rank::kIdle; }
  Rank& rank;
};

}  // namespace

std::shared_ptr<Exchange> announce(const std::shared_ptr<Offer>& own,
                                   std::shared_ptr<Exchange> captured_as) {
  const auto exchange = std::make_shared<Exchange>();
  exchange->own = own;
  exchange->captured_as = std::move(captured_as);
  const Request& request = *own->request;
  const std::vector<int32_t>& devices = own->group->devices;
  const int32_t device = devices[own->rank];
  for (size_t i = 0; request.count > 0 && i < devices.size(); ++i) exchange->partners[i];
  for (const auto* side : {&request.sends, &request.receives}) {
    for (const Piece& piece : *side) exchange->partners[piece.peer];
  }
  exchange->partners.erase(-1);
  exchange->partners.erase(own->rank);
  for (const auto& entry : exchange->partners) {
    if (!own->group->failure.empty()) break;
    if (is_remote(device) && is_remote(devices[entry.first])) continue;
    auto& theirs = links().unanswered[{devices[entry.first], device}];
    while (!theirs.empty() && !theirs.front()->own->group->failure.empty()) theirs.pop_front();
    if (theirs.empty()) {
      links().unanswered[{device, devices[entry.first]}].push_back(exchange);
    } else {
      pair_up(*theirs.front(), *exchange);
      theirs.pop_front();
    }
  }
  machine().mutex.wake_all();
  return exchange;
}

void submit(const std::shared_ptr<Rank>& rank, Request request, aclrtStream handle) {
  check_caller(*rank);
  const std::shared_ptr<Stream> stream = find_stream(handle);
  const char* const function = request.function;
  require(list(request.sends, rank->index) == list(request.receives, rank->index),
          "what the rank sends to itself is not what it receives", HCCL_E_PARA);
  const InUse in_use(*rank);
  const Group& group = *rank->group;
  if (!stream->capture) {
    make_room(*stream);
    check_follows_latest(*rank, *stream, function);
  }
  require_unbroken(group);
  take_buffers(*rank, request);
  request.is_deterministic = request.reduction && rank->is_deterministic;
  const auto exchange = offer(*rank, std::make_shared<const Request>(std::move(request)),
                              stream->capture ? Offer::kCaptured : Offer::kDirect, nullptr);
  link_if_new(*rank, *exchange);
  require_unbroken(group);
  if (!stream->capture) return queue_tasks(*rank, exchange, *stream);
  // HCCL's own streams join the capture. These are the most that users have counted.
  if (stream->capture->collectives[rank]++ == 0) take_streams(*stream->capture, on(kA3) ? 15 : 2);
  ++rank->captured;
  capture(*stream, {function, ranges_of(*exchange->own->request), nullptr, nullptr,
                    [rank, exchange](Stream& on) { replay(*rank, exchange, on); }});
  check_alone_in_capture(*stream, rank.get(), "concurrent_collectives", function);
}

}  // namespace emulator
