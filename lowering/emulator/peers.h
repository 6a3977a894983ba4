// Access from one device to another's memory.
#pragma once

#include "emulator/acl.h"

namespace emulator {
// Whether a stream of `device` may copy to or from `peer`.
bool may_reach(int32_t device, int32_t peer);
}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" {
aclError aclrtDeviceCanAccessPeer(int32_t* canAccessPeer, int32_t deviceId, int32_t peerDeviceId);
aclError aclrtDeviceEnablePeerAccess(int32_t peerDeviceId, uint32_t flags);
}
#pragma GCC visibility pop
