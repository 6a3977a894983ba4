// The handler library's C interface. A returned string lives until the thread's next such call,
// and is NULL only if the host is out of memory.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

extern "C" {
#pragma GCC visibility push(default)

// Every target jax_aclnn.v1.<kernel> is these two handlers, for the platforms cpu and npu.
XLA_FFI_Error* JaxAclnnHostCall(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* JaxAclnnStreamCall(XLA_FFI_CallFrame* frame);

// The handlers give this kernel's tensors the format NCL, NCHW or NCDHW, by rank, in place of ND.
void jax_aclnn_note_image_kernel(const char* kernel);

// The version of the XLA headers that the handlers were built with.
void jax_aclnn_ffi_version(int* major, int* minor);

// Loads and initialises `library`, "cann" or "emulator", and looks for the space-separated kernels.
// JSON: {"error", "root", "searched", "libraries", "soc", "chip", "bfloat16", "devices",
//        "acl_version": [major, minor], "vector_cores", "kernels": {name: library or null},
//        "pool": {"cached_bytes", "limit_bytes"}}
const char* jax_aclnn_describe(const char* library, const char* kernels);

// The version of one of a loaded library's packages, such as 90100000 for 9.1.0. 0 if unknown.
int32_t jax_aclnn_package_version(const char* library, const char* package);

// Traces are process-wide, and may nest or overlap.
uint64_t jax_aclnn_trace_begin(void);
// JSON: {"bytes_to_device", "bytes_to_host", "launches": [{"kernel", "library", "device",
//        "inputs": [{"name", "dtype", "shape"}], "outputs", "workspace_bytes", "seconds",
//        "deterministic", "replayed"}]}
const char* jax_aclnn_trace_end(uint64_t id);

// Empties the pool and destroys our streams and events. The next call asks afresh for the chip,
// the devices, the kernels and the pool's limit.
void jax_aclnn_release(const char* library);
// For when the emulator starts afresh, and so forgets in which mode its kernels first ran.
void jax_aclnn_forget_emulated_launches(void);

#pragma GCC visibility pop
}
