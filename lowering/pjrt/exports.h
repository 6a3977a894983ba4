// The plugin's C interface: PJRT's entry point, and what jax_aclnn/_npu adds to it.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {
#pragma GCC visibility push(default)

const void* GetPjrtApi(void);

// Python answers a request by calling jax_aclnn_npu_reply on `reply` before it returns.

// Compiles StableHLO for "cann" or the "emulator", or checks a program that was stored. The reply
// is a program (see executable.cc).
typedef void JaxAclnnLoad(const char* library, bool is_stored, const char* code, size_t code_size,
                          const char* options, size_t options_size, void* reply);
// Runs a host operation of a program. `arrays` are its operands and then its results.
typedef void JaxAclnnRunOnHost(int64_t program, int64_t operation, void* const* arrays,
                               void* reply);
// `code` is 0, or PJRT's code for the failure that `bytes` describes.
void jax_aclnn_npu_reply(void* reply, int code, const char* bytes, size_t size);

// Call this before JAX loads the plugin. jaxlib `ships_arrays` if it can use pjrt/cross_host.cc.
void jax_aclnn_npu_connect(JaxAclnnLoad* load, JaxAclnnRunOnHost* run_on_host,
                           const int64_t stablehlo_version[3], bool ships_arrays);
// The number of a program that JAX has dropped, or 0 if all have been reported.
int64_t jax_aclnn_npu_take_dropped_program(void);
// Whether the programs that this thread runs use CANN's deterministic mode. Returns what it was.
bool jax_aclnn_npu_set_deterministic(bool enabled);
// Runs a program (see executor/program.cc) several times on a device of "cann" or the "emulator",
// outside any trace. The arrays are the host's, and each run has its own `results`. Returns 0, or
// PJRT's code for the `problem`.
int jax_aclnn_npu_try(const char* library, int32_t device, const char* program, size_t size,
                      void* const* parameters, int runs, void* const* results, char* problem,
                      size_t problem_size);
// Waits until no event is pending.
void jax_aclnn_npu_drain(void);
// For exit. It drains, so that no thread of ours calls into a process that is ending, and destroys
// graphs, streams and communicators in the order that CANN needs. Programs can still run.
void jax_aclnn_npu_shut_down(void);

#pragma GCC visibility pop
}
