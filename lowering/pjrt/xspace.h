// Writes a profile as XLA's XSpace, the protocol buffer that XProf and Perfetto's files come from.
#pragma once

#include "pjrt/device.h"
#include "runtime/profile.h"

namespace jax_aclnn::pjrt {

// A plane for each device that did anything.
std::string WriteXSpace(const Profile& profile, const std::vector<Device*>& devices);

}  // namespace jax_aclnn::pjrt
