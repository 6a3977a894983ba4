// What a kernel's phase 1 can decide: to refuse, to ask for workspace, and what to run later.
#pragma once

#include <functional>
#include <string>

#include "emulator/kit/chips.h"

#pragma GCC visibility push(default)
namespace emulator {

// Ends phase 1 with a status.
[[noreturn]] void refuse(const std::string& message, int status = kParamInvalid);
// Ends device work; the stream's next synchronisation reports it.
[[noreturn]] void device_fault(const std::string& message);

inline void require(bool condition, const char* message, int status = kParamInvalid) {
  if (!condition) refuse(message, status);
}

// For what CANN can do and the emulator cannot.
inline void check_emulated(bool condition, const std::string& feature) {
  if (!condition) refuse(feature + " is not emulated", kUnsupported);
}

// Records a violation and goes on: for a call that CANN accepts, but that the vendor's own code
// avoids for a reason that is not public.
void distrust(const std::string& message);
// On these chips the kernel's binary is not found, once its arguments have passed their checks.
void missing_on(Chip chips);
// Marks a generated kernel, as the foreach ones are, rather than a composite one.
void mark_generated();
// Marks a kernel whose phase 2 waits for the stream, as those do whose data decides a shape.
void mark_synchronizing();
// Adds to the workspace that phase 2 demands.
void add_workspace(uint64_t bytes);
// Adds device work, which runs in the order of these calls. Without any, nothing is written.
void run(std::function<void()> work);

}  // namespace emulator
#pragma GCC visibility pop
