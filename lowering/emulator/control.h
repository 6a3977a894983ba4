// The emulator's control panel: what a test can set, break and inspect. CANN has none of this.
// Every function is thread-safe. Returned strings live until the thread's next such call.
//
// Where CANN's releases differ, the emulator takes the strictest rule:
//  - aclInit comes first, and each thread sets a device or a context.
//  - aclrtMalloc is 64-byte aligned and no more. Tensors need 32 bytes; workspaces and both ends of
//    aclrtMemcpyAsync need 64. Pieces of one allocation in one launch need aclrtMalloc's padding.
//  - Queued work runs only when something waits for it. A pending event or stream reads as not
//    ready when first polled, and completes when polled again.
//  - New memory, and a kernel's workspace and outputs just before it runs, are filled with 0xFF.
//  - Losses, norms, convolutions and poolings may plan in globals. While a thread is
//    between the phases of one, or changes the deterministic mode, no other may be between phases.
//  - Kernels on two streams of one device must be ordered by a wait: in 8.5 they can deadlock.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Drops every resource, queued task, record and planned failure, and turns determinism off. The SoC
// and device count return to JAX_ACLNN_EMULATOR_SOC (Ascend910B1) and JAX_ACLNN_EMULATOR_DEVICES
// (1), memory to 32 GiB a device and CANN to 9.1.0. aclInit and each thread's device stay in force.
void jax_aclnn_emulator_reset(void);
void jax_aclnn_emulator_set_soc(const char* name);
void jax_aclnn_emulator_set_device_count(uint32_t count);
void jax_aclnn_emulator_set_memory(uint64_t bytes_per_device);
// How long a collective waits for a rank before that is a violation. At first, 120 s.
void jax_aclnn_emulator_set_patience(uint32_t milliseconds);
// "8.5.0", "9.0.0" or "9.1.0"; any other returns nonzero. A change stands for a new process, so it
// turns determinism off and forgets which kernels have run.
int jax_aclnn_emulator_set_release(const char* name);
// JSON: {"soc", "devices", "memory", "patience_ms", "cann"}
const char* jax_aclnn_emulator_configuration(void);
// What is wrong with the two variables above, or NULL. Until they are mended there is no device,
// and each call of this reads them again.
const char* jax_aclnn_emulator_check_environment(void);

// Planned failures; each fires once. Creators then return NULL. Calls that free, destroy or wait
// still do so, except aclrtFreeWithDevSync, and phase 2 still frees its executor.
// aclGetRecentErrMsg never fails, and counts only as a driver query.
void jax_aclnn_emulator_fail_call(uint64_t nth_from_now /* 1 is the next */, int status);
void jax_aclnn_emulator_fail_next(const char* function, int status);
// The next launch of `kernel` on `device` that runs, replayed or not, faults there.
void jax_aclnn_emulator_fault_next(const char* kernel, int32_t device);
// From its nth allocation on, `device` has no memory left, nor pinned memory, until that is
// cancelled. HCCL's buffers count as one.
void jax_aclnn_emulator_exhaust_memory(uint64_t nth_from_now, int32_t device);
// Returns how many had not fired.
uint64_t jax_aclnn_emulator_cancel_failures(void);

// Calls of `function` (NULL: of all) since the records were last cleared.
uint64_t jax_aclnn_emulator_call_count(const char* function);
// JSON: {function: count}
const char* jax_aclnn_emulator_call_counts(void);
// JSON: the names of the last 65,536 calls, oldest first.
const char* jax_aclnn_emulator_calls(void);
// Calls of aclGetRecentErrMsg, which in CANN also asks the driver for the device's faults.
uint64_t jax_aclnn_emulator_driver_queries(void);
// How many plans CANN would have cached since the records were cleared, up to its limit of 10,000:
// the launches that differ in their kernel, or in more of their descriptors than the addresses.
uint64_t jax_aclnn_emulator_plan_count(void);
// JSON: the last 4,096 accepted launches, with the mode they ran in and the options as phase 1 saw
// them: [{"kernel", "device", "deterministic", "workspace_bytes", "process_deterministic",
//         "context_deterministic"}]
const char* jax_aclnn_emulator_launches(void);
// JSON: the last 4,096 collectives that a rank queued: [{"function", "device", "devices", "dtype",
// "reduction", "sent_bytes", "received_bytes"}]
const char* jax_aclnn_emulator_collectives(void);
uint64_t jax_aclnn_emulator_violation_count(void);
// JSON: the first 1,024 breaches of the calling protocol: [{"kind", "function", "message"}]
const char* jax_aclnn_emulator_violations(void);
// Forgets calls, launches, collectives and violations.
void jax_aclnn_emulator_clear_records(void);

// `kind` is one of allocations, device_bytes, host_allocations, descriptors, executors, streams,
// events, graphs, communicators, captured_collectives, contexts and queued_tasks. Any other gives
// -1.
int64_t jax_aclnn_emulator_live(const char* kind);
// JSON: {kind: count}
const char* jax_aclnn_emulator_resources(void);
// Records a "leak" violation for each kind of resource still held, and returns how many are held.
// The last aclFinalize does the same.
uint64_t jax_aclnn_emulator_check_leaks(void);

// Device memory as it is now: uncounted, and waiting for no stream. They return 0 on success.
int jax_aclnn_emulator_read(void* host, const void* device, size_t bytes);
int jax_aclnn_emulator_write(void* device, const void* host, size_t bytes);
// Runs all queued work that waits for no absent rank, as time passing would. Uncounted; faults wait
// for a synchronisation.
void jax_aclnn_emulator_drain(void);

// JSON: {kernel: [[C type, name], ...]} for phase 1 without its last two parameters. The compiler
// derives the types from the prototypes, so `int` reads "int32_t".
const char* jax_aclnn_emulator_kernels(void);
// JSON: {kernel: [name, ...]} of the parameters that are outputs, in-place ones included.
const char* jax_aclnn_emulator_kernel_outputs(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
