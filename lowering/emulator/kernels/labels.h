// Class labels, which no kernel checks against the number of classes.
#pragma once

#include "emulator/kernel.h"

namespace emulator {

// The hardware would access memory out of bounds without a word.
inline int64_t checked_label(int64_t label, int64_t classes) {
  if (label < 0 || label >= classes) {
    device_fault("target " + std::to_string(label) + " is out of bounds for " +
                 std::to_string(classes) + " classes");
  }
  return label;
}

}  // namespace emulator
