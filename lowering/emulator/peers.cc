#include "emulator/peers.h"

#include "emulator/machine.h"

namespace emulator {
namespace {

constexpr int kFeatureUnsupported = 200006;

void check_pair(int32_t device, int32_t peer) {
  require(device != peer, "the two devices are the same", kBadParameter);
  for (const uint32_t each : {device, peer}) {
    require(each < machine().device_count, "there is no such device", kBadDevice);
  }
}

}  // namespace

// Access is opened one way at a time. The vendor's samples and torch_npu open both.
bool may_reach(int32_t device, int32_t peer) {
  return on(kA3) ||
         (machine().open_peers.count({device, peer}) && machine().open_peers.count({peer, device}));
}

}  // namespace emulator

using namespace emulator;

// The NPUs of a server all can. Cards can only if they share a PCIe switch, and these do not.
aclError aclrtDeviceCanAccessPeer(int32_t* canAccessPeer, int32_t deviceId, int32_t peerDeviceId) {
  return call(__func__, [&] {
    check_pair(deviceId, peerDeviceId);
    require_pointer(canAccessPeer, "canAccessPeer", kBadRuntimeParameter);
    *canAccessPeer = !on(k310P | k310B);
  });
}

aclError aclrtDeviceEnablePeerAccess(int32_t peerDeviceId, uint32_t flags) {
  return call(__func__, [&] {
    require(flags == 0, "flags must be 0", kFeatureUnsupported);
    check_pair(current_device(), peerDeviceId);
    machine().open_peers.emplace(current_device(), peerDeviceId);
  });
}
