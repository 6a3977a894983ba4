// Our declarations of PJRT's extension for profilers. tools/check_pjrt_header.py checks these too.
#pragma once

#include "pjrt/api.h"

namespace jax_aclnn::pjrt {

struct Profiler;

struct Profiler_Error_Destroy {
  Head head;
  Status* error;
};
struct Profiler_Error_Message {
  Head head;
  const Status* error;
  const char* message;
  size_t message_size;
};
struct Profiler_Error_GetCode {
  Head head;
  const Status* error;
  Code code;
};
struct Profiler_Create {
  size_t struct_size;
  const char* options;
  size_t options_size;
  Profiler* profiler;
};
struct Profiler_Destroy {
  size_t struct_size;
  Profiler* profiler;
};
struct Profiler_Start {
  size_t struct_size;
  Profiler* profiler;
};
struct Profiler_Stop {
  size_t struct_size;
  Profiler* profiler;
};
struct Profiler_CollectData {
  size_t struct_size;
  Profiler* profiler;
  const char* buffer;
  size_t buffer_size_in_bytes;
};

using Function = Status* (*)(void* arguments);

// A newer jaxlib knows more functions, but an older one crashes on a table of any other size.
struct Profiler_Api {
  Head head;
  Function error_destroy;
  Function error_message;
  Function error_get_code;
  Function create;
  Function destroy;
  Function start;
  Function stop;
  Function collect_data;
};

struct Profiler_Extension {
  Extension_Base base;
  const Profiler_Api* profiler_api;
  int64_t traceme_context_id;
};

}  // namespace jax_aclnn::pjrt
