#include "pjrt/xspace.h"

#include "base/text.h"

namespace jax_aclnn::pjrt {
namespace {

// The fields' numbers.
enum { kSpacePlanes = 1 };
enum { kPlaneId = 1, kPlaneName, kPlaneLines, kPlaneEventNames, kPlaneStatNames };
enum { kLineId = 1, kLineName, kLineStart, kLineEvents };
enum { kEventName = 1, kEventOffset, kEventDuration, kEventStats };
enum { kStatName = 1, kStatText = 7 };
enum { kKey = 1, kValue };

struct Message {
  Message& Number(int field, uint64_t value) { return Varint(field << 3).Varint(value); }
  Message& Bytes(int field, std::string_view value) {
    Varint(field << 3 | 2).Varint(value.size()).bytes += value;
    return *this;
  }
  Message& Varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
    return *this;
  }

  std::string bytes;
};

class Plane {
 public:
  using Stats = std::initializer_list<std::pair<std::string_view, std::string_view>>;

  // Events must come in the order of their starts.
  void Add(const std::string& line_name, std::string_view name, uint64_t start, uint64_t end,
           Stats stats) {
    Line& line = lines_.try_emplace(line_name, Line{start, {}}).first->second;
    Message event;
    event.Number(kEventName, Intern(kPlaneEventNames, name));
    event.Number(kEventOffset, 1000 * (start - line.start));  // In picoseconds.
    event.Number(kEventDuration, 1000 * (end - start));
    for (const auto& [stat, text] : stats) {
      if (text.empty()) continue;
      Message written;
      written.Number(kStatName, Intern(kPlaneStatNames, stat));
      event.Bytes(kEventStats, written.Number(kStatText, Intern(kPlaneStatNames, text)).bytes);
    }
    line.message.Bytes(kLineEvents, event.bytes);
  }

  std::string Finish(const Device& device) && {
    // The viewers show a device only if it is a GPU, a TPU or "custom".
    message_.Number(kPlaneId, device.ids.global);
    message_.Bytes(kPlaneName, "/device:CUSTOM:" + device.description);
    uint64_t id = 0;
    for (auto& [name, line] : lines_) {
      line.message.Number(kLineId, ++id).Bytes(kLineName, name).Number(kLineStart, line.start);
      message_.Bytes(kPlaneLines, line.message.bytes);
    }
    return std::move(message_.bytes);
  }

 private:
  struct Line {
    uint64_t start;
    Message message;
  };

  // Both tables map an id to a message that starts with that id and a name.
  uint64_t Intern(int table, std::string_view name) {
    const auto [entry, is_new] = ids_.try_emplace({table, name}, ids_.size() + 1);
    if (const uint64_t id = entry->second; is_new) {
      const Message named = Message().Number(kKey, id).Bytes(kValue, Printable(name));
      message_.Bytes(table, Message().Number(kKey, id).Bytes(kValue, named.bytes).bytes);
    }
    return entry->second;
  }

  Message message_;
  std::map<std::string, Line> lines_;
  std::map<std::pair<int, std::string_view>, uint64_t> ids_;
};

}  // namespace

std::string WriteXSpace(const Profile& profile, const std::vector<Device*>& devices) {
  Message space;
  for (const Device* device : devices) {
    Plane plane;
    std::vector<std::array<uint64_t, 3>> runs;  // Each one's number, start and end.
    bool is_idle = true;
    for (const Profile::Activity& each : profile.activities()) {
      if (static_cast<int>(each.device) != device->ids.hardware) continue;
      is_idle = false;
      const std::string line = each.is_collective ? "Collectives" : "Kernels";
      const Profile::Site* site = each.site;
      if (!site) {
        plane.Add(line, each.name, each.start, each.end, {{"unit", each.unit}});
        continue;
      }
      plane.Add(line, site->kernel, each.start, each.end,
                {{"program", profile.ProgramOf(each.run)},
                 {"scope", site->scope},
                 {"source", site->source},
                 {"arguments", site->arguments},
                 {"device_kernel", each.name},
                 {"unit", each.unit}});
      if (runs.empty() || runs.back()[0] != each.run) runs.push_back({each.run, each.start, 0});
      runs.back()[2] = std::max(runs.back()[2], each.end);
    }
    for (const auto& [run, start, end] : runs) {
      plane.Add("Programs", profile.ProgramOf(run), start, end, {});
    }
    if (!is_idle) space.Bytes(kSpacePlanes, std::move(plane).Finish(*device));
  }
  return std::move(space.bytes);
}

}  // namespace jax_aclnn::pjrt
