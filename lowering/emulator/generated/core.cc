#include "emulator/generated/core.h"

#include <algorithm>
#include <cstring>

namespace emulator::generated {
namespace {

// Returns whether the copy should be made.
bool note(Core& core, size_t number, const Window& window, const Type& type, bool is_written) {
  const int64_t columns = type.shape.back(), rows = type.size() / columns;
  if (window.rows < 1 || window.rows > rows || window.columns < 1 || window.columns > columns ||
      window.row_stride < 0) {
    device_fault("a copy does not fit its tile");
  }
  if (window.address % window.element_bytes) device_fault("an address is not aligned");
  if (!core.is_dry_run) return true;
  const Range range = window.range(is_written);
  Range& all = core.touched[number];
  const uintptr_t end = std::max(all.end(), range.end());
  all.begin = all.bytes ? std::min(all.begin, range.begin) : range.begin;
  all = {all.begin, end - all.begin, is_written};
  return false;
}

template <class Stored>
void copy_rows(const Window& window, unsigned char* memory, Lane* tile, int64_t columns, bool in) {
  for (int64_t row = 0; row < window.rows; ++row, tile += columns) {
    unsigned char* bytes = memory + row * window.row_stride * sizeof(Stored);
    for (int64_t i = 0; i < window.columns; ++i, bytes += sizeof(Stored)) {
      Stored element = tile[i];
      in ? std::memcpy(&element, bytes, sizeof element)
         : std::memcpy(bytes, &element, sizeof element);
      if (in) tile[i] = element;
    }
  }
}

void copy(const Window& window, const Type& type, Lane* tile, bool in) {
  const Range range = window.range(!in);
  const auto function = window.element_bytes == 4   ? copy_rows<uint32_t>
                        : window.element_bytes == 2 ? copy_rows<uint16_t>
                                                    : copy_rows<uint8_t>;
  function(window, task_bytes(range.begin, range.bytes), tile, type.shape.back(), in);
}

}  // namespace

Range Window::range(bool is_written) const {
  return {address, static_cast<uint64_t>(((rows - 1) * row_stride + columns) * element_bytes),
          is_written};
}

void Core::load(size_t number, const Window& window, const Type& type, Lane* tile) {
  if (!note(*this, number, window, type, false)) return;
  if (window.rows * window.columns < type.size()) {
    for (int64_t i = 0, size = type.size(); i < size; ++i) tile[i] = poison(i);
  }
  copy(window, type, tile, true);
  last_loads[number] = window.range(false);
}

// Copies in and copies out have a queue each. Only the arithmetic between them orders them.
void Core::store(size_t number, const Window& window, const Type& type, const Lane* tile,
                 const Origins& origins) {
  if (!note(*this, number, window, type, true)) return;
  for (size_t i = 0; i < last_loads.size(); ++i) {
    if (!origins[i] && overlap(last_loads[i], window.range(true))) {
      violate("overlap", kDeviceFault, "a store may overtake a load of the same memory");
    }
  }
  copy(window, type, const_cast<Lane*>(tile), false);
}

}  // namespace emulator::generated
