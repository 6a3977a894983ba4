#include "ffi/exports.h"

#include <cstdio>

#include "base/json.h"
#include "ffi/call.h"
#include "runtime/explain.h"
#include "runtime/runtime.h"
#include "runtime/trace.h"

namespace jax_aclnn {
namespace {

// Whatever was learnt before a failure is still reported.
struct Description {
  std::string error;
  std::string root;
  std::vector<std::string> searched;
  std::vector<std::string> libraries;
  Machine machine{"", {"", false}, 0};
  std::map<std::string, std::string> kernels;
  size_t cached_bytes = 0;
  size_t pool_limit = 0;
  std::vector<int32_t> acl_version;
  int64_t vector_cores = 0;  // 0 if this CANN cannot launch generated kernels.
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
  description.cached_bytes = runtime.idle_bytes();
  runtime.Initialize();
  description.machine = runtime.machine();
  description.pool_limit = runtime.pool_limit();
  int32_t major = 0, minor = 0, patch = 0;
  JAX_ACLNN_CALL(runtime.api(), aclrtGetVersion, &major, &minor, &patch);
  description.acl_version = {major, minor};
  const acl::Api& api = runtime.api();
  if (api.has_generated_kernels() &&
      api.aclrtGetDeviceInfo(0, acl::kVectorCoreCount, &description.vector_cores) !=
          acl::kSuccess) {
    ForgetCannMessage(api);
  }
}

Json Describe(std::string_view library, std::string_view kernels) {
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
  return Json::Object({{"error", Json::StringOrNull(found.error)},
                       {"root", Json::StringOrNull(found.root)},
                       {"searched", Json::Array(found.searched)},
                       {"libraries", Json::Array(found.libraries)},
                       {"soc", Json::StringOrNull(found.machine.soc)},
                       {"chip", Json::StringOrNull(found.machine.chip.label)},
                       {"bfloat16", found.machine.chip.has_bfloat16},
                       {"devices", found.machine.device_count},
                       {"acl_version", Json::Array(found.acl_version)},
                       {"vector_cores", found.vector_cores},
                       {"kernels", Json::Object(found.kernels, Json::StringOrNull)},
                       {"pool", Json::Object({{"cached_bytes", found.cached_bytes},
                                              {"limit_bytes", found.pool_limit}})}});
}

Json DescribeTensors(const Launch& launch, Tensor::Access access) {
  std::vector<Json> tensors;
  for (const Argument& argument : launch.arguments) {
    const bool in_list = !std::holds_alternative<Tensor>(argument.value);
    size_t index = 0;
    ForEachTensor(argument, [&](const Tensor& tensor) {
      const std::string suffix = in_list ? '[' + std::to_string(index++) + ']' : "";
      if (!(tensor.access & access)) return;
      tensors.push_back(Json::Object({{"name", argument.name + suffix},
                                      {"dtype", tensor.dtype->name},
                                      {"shape", Json::Array(tensor.shape)}}));
    });
  }
  return Json::Array(tensors);
}

Json DescribeLaunch(const TracedLaunch& traced) {
  const auto& [launch, outcome] = traced;
  return Json::Object({{"kernel", launch.kernel},
                       {"library", outcome.emulated ? "emulator" : "cann"},
                       {"device", outcome.device},
                       {"inputs", DescribeTensors(launch, Tensor::kRead)},
                       {"outputs", DescribeTensors(launch, Tensor::kWrite)},
                       {"workspace_bytes", outcome.workspace_bytes},
                       {"seconds", Json::Seconds(outcome.host_time)},
                       {"deterministic", launch.deterministic},
                       {"replayed", outcome.replayed}});
}

template <typename Make>
const char* ReturnJson(Make make) {
  try {
    return make().Keep();
  } catch (...) {
    return nullptr;
  }
}

const char* OrEmpty(const char* text) { return text ? text : ""; }

}  // namespace
}  // namespace jax_aclnn

using namespace jax_aclnn;

void jax_aclnn_note_image_kernel(const char* kernel) { NoteThatItTakesImages(OrEmpty(kernel)); }

void jax_aclnn_ffi_version(int* major, int* minor) {
  *major = XLA_FFI_API_MAJOR;
  *minor = XLA_FFI_API_MINOR;
}

const char* jax_aclnn_describe(const char* library, const char* kernels) {
  return ReturnJson([&] { return Describe(OrEmpty(library), OrEmpty(kernels)); });
}

int32_t jax_aclnn_package_version(const char* library, const char* package) {
  Runtime* runtime = Runtime::IfLoaded(OrEmpty(library));
  if (!runtime || !runtime->api().aclsysGetVersionNum) return 0;
  std::string name = OrEmpty(package);
  int32_t version = 0;
  if (runtime->api().aclsysGetVersionNum(name.data(), &version) == 0) return version;
  ForgetCannMessage(runtime->api());
  return 0;
}

uint64_t jax_aclnn_trace_begin(void) { return BeginTrace(); }

const char* jax_aclnn_trace_end(uint64_t id) {
  return ReturnJson([&] {
    const Trace trace = EndTrace(id);
    return Json::Object({{"launches", Json::Array(trace.launches, DescribeLaunch)},
                         {"bytes_to_device", trace.bytes_to_device},
                         {"bytes_to_host", trace.bytes_to_host}});
  });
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

void jax_aclnn_forget_emulated_launches(void) {
  if (Runtime* runtime = Runtime::IfLoaded("emulator")) runtime->ForgetLaunches();
}
