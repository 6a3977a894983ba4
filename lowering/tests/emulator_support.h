// What the emulator's own tests share: checks, and a machine ready for a launch.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "emulator/acl.h"
#include "emulator/control.h"

extern "C" {
aclnnStatus aclnnMseLossGetWorkspaceSize(const aclTensor*, const aclTensor*, int64_t, aclTensor*,
                                         uint64_t*, aclOpExecutor**);
aclnnStatus aclnnMseLoss(void*, uint64_t, aclOpExecutor*, aclrtStream);
aclnnStatus aclnnForeachAcosGetWorkspaceSize(const aclTensorList*, const aclTensorList*, uint64_t*,
                                             aclOpExecutor**);
aclnnStatus aclnnForeachAcos(void*, uint64_t, aclOpExecutor*, aclrtStream);
}

inline void Check(bool passed, const char* text, const char* file, int line) {
  if (passed) return;
  std::fprintf(stderr, "%s:%d: failed: %s\nviolations: %s\n", file, line, text,
               jax_aclnn_emulator_violations());
  std::exit(1);
}
#define CHECK(condition) Check((condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == 0)

inline bool Contains(const char* text, const std::string& part) {
  return text && std::string(text).find(part) != std::string::npos;
}

// Whether exactly one violation was recorded, of this kind, with text for the caller.
inline bool TakeViolation(const std::string& kind) {
  const bool found = jax_aclnn_emulator_violation_count() == 1 &&
                     Contains(jax_aclnn_emulator_violations(), "\"kind\":\"" + kind + "\"") &&
                     aclGetRecentErrMsg() != nullptr;
  if (found) jax_aclnn_emulator_clear_records();
  return found;
}
#define CAUGHT(call, result, kind) \
  CHECK((aclGetRecentErrMsg(), (call) == (result)) && TakeViolation(kind))

inline void* Allocate(size_t bytes) {
  void* memory = nullptr;
  OK(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  return memory;
}

inline void* Upload(const std::vector<float>& values) {
  const size_t bytes = values.size() * sizeof(float);
  void* memory = Allocate(bytes);
  OK(aclrtMemcpy(memory, bytes, values.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE));
  return memory;
}

inline float Peek(const void* device) {
  float value = 0;
  OK(jax_aclnn_emulator_read(&value, device, sizeof value));
  return value;
}

inline void* Offset(void* pointer, size_t bytes) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointer) + bytes);
}

inline aclTensor* Describe(void* memory, const std::vector<int64_t>& shape) {
  return aclCreateTensor(shape.data(), shape.size(), ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND,
                         shape.data(), shape.size(), memory);
}

// The summed squared error of [first, 0] against zeros, on a stream of its own.
struct Job {
  explicit Job(float first = 3) : x(Upload({first, 0})) { OK(aclrtCreateStream(&stream)); }

  aclnnStatus Plan() {
    return aclnnMseLossGetWorkspaceSize(self, target, 2, out, &workspace_size, &executor);
  }
  aclnnStatus Launch() { return aclnnMseLoss(workspace, workspace_size, executor, stream); }
  void Queue() {
    OK(Plan());
    OK(Launch());
  }
  void Release() {
    for (aclTensor* tensor : {self, target, out}) OK(aclDestroyTensor(tensor));
    for (void* memory : {x, zeros, y, workspace}) OK(aclrtFree(memory));
    OK(aclrtDestroyStream(stream));
  }

  void *x, *zeros = Upload({0, 0}), *y = Allocate(4), *workspace = Allocate(512);
  aclTensor *self = Describe(x, {2}), *target = Describe(zeros, {2}), *out = Describe(y, {});
  aclrtStream stream = nullptr;
  uint64_t workspace_size = 0;
  aclOpExecutor* executor = nullptr;
};

// Each test starts on device 0 of two, and must leave no violation that it did not expect.
inline int RunTests(std::initializer_list<void (*)()> tests) {
  for (auto test : tests) {
    jax_aclnn_emulator_reset();
    jax_aclnn_emulator_set_soc("Ascend910B1");
    jax_aclnn_emulator_set_device_count(2);
    aclInit(nullptr);
    OK(aclrtSetDevice(0));
    aclGetRecentErrMsg();
    test();
    CHECK(jax_aclnn_emulator_violation_count() == 0);
  }
  return 0;
}
