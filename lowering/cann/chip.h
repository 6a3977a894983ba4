// What a SoC name, such as Ascend910B1, says about the chip.
#pragma once

#include <string_view>

namespace jax_aclnn {

struct Chip {
  std::string_view label;  // 910, A2, A3, 950, 310P or 310B. Empty for a chip we do not know.
  bool has_bfloat16;       // Assumed of an unknown chip, which leaves the verdict to CANN.
};

Chip IdentifyChip(std::string_view soc);

}  // namespace jax_aclnn
