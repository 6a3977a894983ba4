#include "cann/chip.h"

#include <utility>

#include "base/text.h"

namespace jax_aclnn {

Chip IdentifyChip(std::string_view soc) {
  // A bare Ascend910B is the first generation; with a digit after the B it is an A2.
  if (soc == "Ascend910B") return {"910", false};
  constexpr std::pair<std::string_view, Chip> kPrefixes[] = {
      {"Ascend910B", {"A2", true}},    {"Ascend910_93", {"A3", true}},
      {"Ascend910_95", {"950", true}}, {"Ascend950", {"950", true}},
      {"Ascend910A", {"910", false}},  {"Ascend910Pr", {"910", false}},
      {"Ascend310P", {"310P", false}}, {"Ascend310B", {"310B", false}},
  };
  for (const auto& [prefix, chip] : kPrefixes) {
    if (StartsWith(soc, prefix)) return chip;
  }
  return {"", true};
}

}  // namespace jax_aclnn
