#include "executor/placement.h"

#include <numeric>

#include "base/text.h"

namespace jax_aclnn::executor {

JointProgram Placement::Jointly(std::string name, const std::vector<Group>& groups) const {
  Group everyone(devices.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  for (const Group& group : groups) {
    if (group.size() == everyone.size()) everyone = group;  // That spares a communicator.
  }
  const std::set<int> owners(processes.begin(), processes.end());
  const std::string all_ids = Join(ids, ",", [](int id) { return std::to_string(id); });
  return {{owners.begin(), owners.end()},
          OwnDevices(devices),
          std::move(everyone),
          std::move(name),
          std::to_string(std::hash<std::string>()(fingerprint + ' ' + all_ids))};
}

}  // namespace jax_aclnn::executor
