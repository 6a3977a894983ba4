// The plugin's calls back into Python. Never make one while holding a stream or another lock.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace jax_aclnn::pjrt::python {

const std::array<int64_t, 3>& StablehloVersion();
bool ShipsArrays();

// These throw what Python reports.
std::string Load(const std::string& library, bool is_stored, std::string_view code,
                 std::string_view options);
void RunOnHost(int64_t program, int64_t operation, const std::vector<void*>& arrays);

// Lets Python free the program's host operations later. This does not call it.
void NoteDropped(int64_t program);

// Runs the handlers of signals that have arrived. True if one raised, as Ctrl-C's does. Python then
// raises that exception as soon as it has control again.
bool WasInterrupted();

}  // namespace jax_aclnn::pjrt::python
