#include "handler/exports.h"

#include <cstdio>

#include "handler/explain.h"
#include "handler/runtime.h"
#include "handler/text.h"
#include "handler/trace.h"

namespace jax_aclnn {
namespace {

// Whatever was learnt before a failure is still reported.
struct Description {
  std::string error;
  std::string root;
  std::vector<std::string> searched;
  std::vector<std::string> libraries;
  Machine machine{"", {"", false}, 0, 0};
  std::map<std::string, std::string> kernels;
  size_t cached_bytes = 0;
};

void Inspect(std::string_view library, Description& description) {
  if (library == "cann") description.searched = CandidateRoots();
  if (library == "emulator") description.searched = {EmulatorLibrary().parent_path()};
  Runtime& runtime = Runtime::Get(library);
  std::shared_lock lock(runtime.in_use);
  description.root = runtime.loader.root();
  for (auto& [kernel, path] : description.kernels) {
    try {
      path = runtime.loader.LibraryOf(kernel);
    } catch (const Error& error) {
      if (error.kind != Error::kMissingKernel) throw;
    }
  }
  description.libraries = runtime.loader.OpenLibraries();
  description.cached_bytes = runtime.pool.idle_bytes();
  runtime.Initialize();
  description.machine = runtime.machine();
}

std::string StringOrNull(std::string_view text) { return text.empty() ? "null" : JsonString(text); }

std::string Describe(std::string_view library, std::string_view kernels) {
  Description found;
  ForEachPiece(kernels, ' ', [&](std::string_view kernel) {
    if (!kernel.empty()) found.kernels.emplace(kernel, "");
  });
  try {
    Inspect(library, found);
  } catch (const Error& error) {
    found.error = Explain(error);
  } catch (const std::exception& error) {
    found.error = error.what();
  }
  const auto format_kernel = [](const auto& kernel) {
    return JsonString(kernel.first) + ':' + StringOrNull(kernel.second);
  };
  const Machine& machine = found.machine;
  return "{\"error\":" + StringOrNull(found.error) + ",\"root\":" + StringOrNull(found.root) +
         ",\"searched\":[" + Join(found.searched, ",", JsonString) + "],\"libraries\":[" +
         Join(found.libraries, ",", JsonString) + "],\"soc\":" + StringOrNull(machine.soc) +
         ",\"chip\":" + StringOrNull(machine.chip.label) +
         ",\"bfloat16\":" + (machine.chip.has_bfloat16 ? "true" : "false") +
         ",\"devices\":" + std::to_string(machine.device_count) + ",\"kernels\":{" +
         Join(found.kernels, ",", format_kernel) +
         "},\"pool\":{\"cached_bytes\":" + std::to_string(found.cached_bytes) +
         ",\"limit_bytes\":" + std::to_string(machine.pool_limit) + "}}";
}

template <typename Make>
const char* ReturnString(Make make) {
  thread_local std::string text;
  try {
    text = make();
    return text.c_str();
  } catch (...) {
    return nullptr;
  }
}

const char* OrEmpty(const char* text) { return text ? text : ""; }

}  // namespace
}  // namespace jax_aclnn

using namespace jax_aclnn;

void jax_aclnn_ffi_version(int* major, int* minor) {
  *major = XLA_FFI_API_MAJOR;
  *minor = XLA_FFI_API_MINOR;
}

const char* jax_aclnn_describe(const char* library, const char* kernels) {
  return ReturnString([&] { return Describe(OrEmpty(library), OrEmpty(kernels)); });
}

uint64_t jax_aclnn_trace_begin(void) { return BeginTrace(); }

const char* jax_aclnn_trace_end(uint64_t id) {
  return ReturnString([&] { return EndTrace(id); });
}

void jax_aclnn_release(const char* library) {
  constexpr char kWarning[] = "jax_aclnn: not everything could be released: %s\n";
  try {
    if (Runtime* runtime = Runtime::IfLoaded(OrEmpty(library))) runtime->Release();
  } catch (const Error& error) {
    std::fprintf(stderr, kWarning, Explain(error).c_str());
  } catch (const std::exception& error) {
    std::fprintf(stderr, kWarning, error.what());
  }
}
