#include "emulator/hccl/remote.h"

#include <algorithm>

#include "base/reader.h"
#include "base/task_thread.h"
#include "base/writer.h"
#include "emulator/hccl/sockets.h"

namespace emulator {
namespace {

using jax_aclnn::Reader;
using jax_aclnn::Writer;

enum Topic { kJoin, kGroup, kCall, kSent, kWanted };

// Every message starts with its sender, its group and its topic.
Writer begin_message(const Group& group, Topic topic) {
  return Writer().Text(own_address()).Text(group.root).Word(group.number).Word(topic);
}

using Place = std::pair<std::string, int32_t>;  // a process's address, and a device there

std::vector<Place>& remote_places() {
  static auto& places = *new std::vector<Place>;
  return places;
}

Place place_of(int32_t device) {
  return is_remote(device) ? remote_places()[kAbsent - 1 - device] : Place(own_address(), device);
}

int32_t device_at(const Place& place) {
  if (place.first == own_address()) return place.second;
  std::vector<Place>& places = remote_places();
  const size_t index = std::find(places.begin(), places.end(), place) - places.begin();
  if (index == places.size()) places.push_back(place);
  return kAbsent - 1 - static_cast<int32_t>(index);
}

std::set<std::string> processes_of(const std::vector<int32_t>& devices) {
  std::set<std::string> addresses;
  for (const int32_t device : devices) {
    if (is_remote(device)) addresses.insert(place_of(device).first);
  }
  return addresses;
}

std::set<std::string> partner_processes(const Exchange& exchange) {
  std::vector<int32_t> devices;
  for (const auto& entry : exchange.partners) {
    devices.push_back(exchange.own->group->devices[entry.first]);
  }
  return processes_of(devices);
}

Writer describe(const Group& group) {
  Writer message = begin_message(group, kGroup);
  message.Text(group.failure).Word(group.failure_status).Word(group.devices.size());
  for (const int32_t device : group.devices) {
    message.Text(place_of(device).first).Word(place_of(device).second);
  }
  return message;
}

void hear_join(const std::string& sender, Group& group, bool is_open, Reader& reader) {
  const uint32_t count = reader.Word(), rank = reader.Word();
  const int32_t device = device_at({sender, reader.Word()});
  if (!is_open) {
    Group refusal{group.root, group.number};
    refusal.failure = "rootInfo has already served a communicator";
    refusal.failure_status = HCCL_E_PARA;
    return void(send_message(sender, describe(refusal).bytes));
  }
  join("HcclCommInitRootInfo", group, count, rank, device);
  if (!group.failure.empty()) send_message(sender, describe(group).bytes);
}

void hear_group(Group& group, Reader& reader) {
  const std::string failure = reader.Text();
  const int status = reader.Word();
  const auto devices = reader.List([&] { return device_at({reader.Text(), reader.Word()}); });
  if (!failure.empty() && group.failure.empty()) {
    group.failure = failure;
    group.failure_status = status;
  } else if (failure.empty() && group.devices.empty()) {
    group.devices = devices;
    tell_group(group);  // So that no process hears of our calls before it knows the group.
  }
}

void hear_call(const std::string& sender, const std::shared_ptr<Group>& group, Reader& reader) {
  static auto& functions = *new std::set<std::string>;
  const auto request = std::make_shared<Request>();
  request->function = functions.insert(reader.Text()).first->c_str();
  request->count = reader.Word();
  if (const int op = reader.Word(); op >= 0) request->reduction = HcclReduceOp(op);
  request->is_deterministic = reader.Flag();
  for (auto* side : {&request->sends, &request->receives}) {
    *side = reader.List([&] {
      return Piece{0, reader.Size(), aclDataType(reader.Word()), int32_t(reader.Word())};
    });
  }
  const auto offer = std::make_shared<Offer>();
  offer->request = request;
  offer->group = group;
  offer->rank = reader.Word();
  offer->mode = Offer::Mode(reader.Word());
  offer->serial = reader.Word();
  offer->captured_as = reader.Word();
  if (offer->mode != Offer::kCaptured) links().under_way[{sender, offer->serial}] = offer;
  announce(offer);
}

std::shared_ptr<Offer> take_under_way(const std::string& process, uint64_t serial) {
  const auto node = links().under_way.extract({process, serial});
  return node ? node.mapped().lock() : nullptr;
}

void hear_sent(const std::string& sender, Reader& reader) {
  const auto offer = take_under_way(sender, reader.Word());
  if (!offer) return;
  offer->sent = reader.List([&] {
    const std::string_view bytes = reader.Take(reader.Size());
    return std::vector<unsigned char>(bytes.begin(), bytes.end());
  });
  offer->has_arrived = true;
}

// The stream may have to wait for others first, so this comes back to it in turn.
void drive(const std::shared_ptr<Offer>& offer) {
  static auto& driver = *new jax_aclnn::TaskThread;
  driver.Post([weak = std::weak_ptr(offer)] {
    const Lock lock(machine().mutex);
    const auto offer = weak.lock();
    if (!offer || offer->has_arrived || !offer->group->failure.empty()) return;
    const auto stream = offer->stream.lock();
    if (stream && advance(*stream, offer->position)) return;
    machine().mutex.pause();
    drive(offer);
  });
}

void receive(const std::string& message) {
  const Lock lock(machine().mutex);
  Reader reader(message);
  const std::string sender = reader.Text(), root = reader.Text();
  const uint64_t number = reader.Word();
  const auto group = group_at(root, number);
  switch (reader.Word()) {
    case kJoin:
      hear_join(sender, *group, links().roots.count(number), reader);
      break;
    case kGroup:
      hear_group(*group, reader);
      break;
    case kCall:
      if (!group->devices.empty()) hear_call(sender, group, reader);
      break;
    case kSent:
      hear_sent(sender, reader);
      break;
    default:
      drive(take_under_way(own_address(), reader.Word()));
  }
  machine().mutex.wake_all();
}

}  // namespace

std::string name_of_device(int32_t device) {
  const auto [address, number] = place_of(device);
  const std::string pid = address.substr(0, address.find('.'));
  return "device " + std::to_string(number) + (is_remote(device) ? " of pid " + pid : "");
}

std::shared_ptr<Group> group_at(const std::string& root, uint64_t number) {
  start_listening(receive);
  std::weak_ptr<Group>& known = links().groups[{root, number}];
  auto group = known.lock();
  if (!group) known = group = std::make_shared<Group>(Group{root, number});
  return group;
}

void tell_join(const Group& group, uint32_t count, uint32_t rank, int32_t device) {
  const Writer message = begin_message(group, kJoin).Word(count).Word(rank).Word(device);
  require(send_message(group.root, message.bytes), "the root's process cannot be reached",
          HCCL_E_TCP_CONNECT);
}

void tell_group(const Group& group) {
  for (const std::string& process : processes_of(group.devices)) {
    send_message(process, describe(group).bytes);
  }
}

void tell_call(const Exchange& exchange) {
  const std::set<std::string> processes = partner_processes(exchange);
  if (processes.empty()) return;
  const Offer& own = *exchange.own;
  const Request& request = *own.request;
  Writer message = begin_message(*own.group, kCall);
  message.Text(request.function).Word(request.count);
  message.Word(request.reduction ? *request.reduction : -1).Word(request.is_deterministic);
  for (const auto* side : {&request.sends, &request.receives}) {
    message.Word(side->size());
    for (const Piece& piece : *side) message.Word(piece.bytes).Word(piece.dtype).Word(piece.peer);
  }
  message.Word(own.rank).Word(own.mode).Word(own.serial).Word(own.captured_as);
  if (own.mode != Offer::kCaptured) links().under_way[{own_address(), own.serial}] = exchange.own;
  for (const std::string& process : processes) send_message(process, message.bytes);
}

void tell_sent(const Exchange& exchange) {
  const std::set<std::string> processes = partner_processes(exchange);
  if (processes.empty()) return;
  const Offer& own = *exchange.own;
  take_under_way(own_address(), own.serial);
  Writer message = begin_message(*own.group, kSent);
  message.Word(own.serial).Word(own.sent.size());
  for (const auto& bytes : own.sent) {
    message.Text({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
  for (const std::string& process : processes) send_message(process, message.bytes);
}

void ask_to_arrive(const Offer& partner) {
  if (std::exchange(partner.is_wanted, true)) return;
  send_message(place_of(partner.group->devices[partner.rank]).first,
               begin_message(*partner.group, kWanted).Word(partner.serial).bytes);
}

}  // namespace emulator
