// Records the launches that succeed while any trace is open, on every thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "handler/call.h"

namespace jax_aclnn {

uint64_t BeginTrace();
// A JSON list, which is empty if no such trace is open.
std::string EndTrace(uint64_t id);

void RecordLaunch(const Call& call, const Outcome& outcome,
                  std::chrono::steady_clock::time_point start);

}  // namespace jax_aclnn
