// The emulator's stand-in for MSPTI. Its times are those of the emulation, on the host.
#pragma once

#include "emulator/machine.h"

namespace emulator {

// The work of a kernel that is being enqueued or captured. It is timed if MSPTI sees this launch.
std::function<void()> timed_kernel(const char* kernel, const Stream& stream,
                                   std::function<void()> work);
// The same for a collective, of which it returns what marks the start and the end. One that is
// replayed is never timed.
std::pair<std::function<void()>, std::function<void()>> time_collective(const char* function,
                                                                        bool is_replayed,
                                                                        const Stream& stream);

}  // namespace emulator
