#include "pjrt/python.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "executor/failure.h"
#include "pjrt/api.h"
#include "pjrt/exports.h"

// From Python's stable ABI. They are null in a process that has no Python.
extern "C" {
#define JAX_ACLNN_WEAK __attribute__((weak, visibility("default")))
JAX_ACLNN_WEAK int PyGILState_Ensure();
JAX_ACLNN_WEAK void PyGILState_Release(int state);
JAX_ACLNN_WEAK int PyErr_CheckSignals();
JAX_ACLNN_WEAK void PyErr_SetInterrupt();
JAX_ACLNN_WEAK void PyErr_Fetch(void** type, void** value, void** traceback);
JAX_ACLNN_WEAK void PyErr_Restore(void* type, void* value, void* traceback);
JAX_ACLNN_WEAK int Py_AddPendingCall(int (*function)(void*), void* argument);
}

namespace jax_aclnn::pjrt::python {
namespace {

struct Connection {
  JaxAclnnLoad* load = nullptr;
  JaxAclnnRunOnHost* run_on_host = nullptr;
  std::array<int64_t, 3> stablehlo_version{};
  bool ships_arrays = false;
  std::mutex mutex;
  std::vector<int64_t> dropped_programs;
};

// Never destroyed, because JAX may drop a program during exit.
Connection& connection() {
  static Connection& connection = *new Connection;
  return connection;
}

// Python catches all that it can, so only an interrupt at the wrong moment leaves this unanswered.
struct Reply {
  int code = kCancelled;
  std::string bytes = "The call was interrupted.";

  std::string Take() {
    if (code == kCancelled && PyErr_SetInterrupt) PyErr_SetInterrupt();
    if (code != 0) throw executor::Failure(static_cast<executor::Code>(code), bytes);
    return std::move(bytes);
  }
};

}  // namespace

const std::array<int64_t, 3>& StablehloVersion() { return connection().stablehlo_version; }
bool ShipsArrays() { return connection().ships_arrays; }

std::string Load(const std::string& library, bool is_stored, std::string_view code,
                 std::string_view options) {
  if (!connection().load) {
    throw executor::Failure(
        executor::kFailedPrecondition,
        "The plugin was loaded without its compiler. Use JAX_PLATFORMS=npu,cpu or "
        "jax_aclnn.use_npu().");
  }
  Reply reply;
  connection().load(library.c_str(), is_stored, code.data(), code.size(), options.data(),
                    options.size(), &reply);
  return reply.Take();
}

void RunOnHost(int64_t program, int64_t operation, const std::vector<void*>& arrays) {
  Reply reply;
  connection().run_on_host(program, operation, arrays.data(), &reply);
  reply.Take();
}

void NoteDropped(int64_t program) {
  std::lock_guard lock(connection().mutex);
  connection().dropped_programs.push_back(program);
}

bool WasInterrupted() {
  // Only the main thread handles signals, and another must not ask for the GIL during exit.
  if (!PyErr_CheckSignals || syscall(SYS_gettid) != getpid()) return false;
  const int state = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  if (raised) {
    static void* exception[3];
    PyErr_Fetch(&exception[0], &exception[1], &exception[2]);
    const auto raise = [](void*) {
      PyErr_Restore(exception[0], exception[1], exception[2]);
      return -1;
    };
    Py_AddPendingCall(raise, nullptr);
  }
  PyGILState_Release(state);
  return raised;
}

}  // namespace jax_aclnn::pjrt::python

using namespace jax_aclnn::pjrt::python;

void jax_aclnn_npu_reply(void* reply, int code, const char* bytes, size_t size) {
  try {
    *static_cast<Reply*>(reply) = {code, {bytes, size}};
  } catch (const std::bad_alloc&) {
    static_cast<Reply*>(reply)->code = jax_aclnn::pjrt::kResourceExhausted;
  }
}

void jax_aclnn_npu_connect(JaxAclnnLoad* load, JaxAclnnRunOnHost* run_on_host,
                           const int64_t stablehlo_version[3], bool ships_arrays) {
  connection().load = load;
  connection().ships_arrays = ships_arrays;
  connection().run_on_host = run_on_host;
  std::copy_n(stablehlo_version, 3, connection().stablehlo_version.begin());
}

int64_t jax_aclnn_npu_take_dropped_program(void) {
  std::lock_guard lock(connection().mutex);
  std::vector<int64_t>& dropped = connection().dropped_programs;
  if (dropped.empty()) return 0;
  const int64_t program = dropped.back();
  dropped.pop_back();
  return program;
}
