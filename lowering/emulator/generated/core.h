// One vector core while it runs a block of a kernel.
#pragma once

#include <array>
#include <bitset>
#include <functional>

#include "emulator/generated/lanes.h"
#include "emulator/machine.h"

namespace emulator::generated {

// Two axes of device memory. A vector has one row.
struct Window {
  Range range(bool is_written) const;

  uintptr_t address = 0;
  int64_t element_bytes = 0, rows = 1, columns = 0, row_stride = 0;
};

// Which of the kernel's loads a tile was computed from.
using Origins = std::bitset<256>;

struct Core {
  // Copies `window` to the start of each of the tile's rows, and poisons the rest.
  void load(size_t number, const Window& window, const Type& type, Lane* tile);
  void store(size_t number, const Window& window, const Type& type, const Lane* tile,
             const Origins& origins);

  // A dry run computes no tile, and only notes the memory that each load and store would touch.
  bool is_dry_run;
  std::vector<int64_t> scalars;  // By value.
  Lane* lanes;
  std::vector<Range> touched;     // By load or store: all that it covers, in a dry run.
  std::vector<Range> last_loads;  // The same, for its latest tile.
};

using Step = std::function<void(Core&)>;

}  // namespace emulator::generated
