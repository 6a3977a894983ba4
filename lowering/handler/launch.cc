#include "handler/launch.h"

#include "handler/descriptors.h"
#include "handler/determinism.h"
#include "handler/error.h"

namespace jax_aclnn {

Kernel Prepare(Runtime& runtime, Call& call) {
  const Machine& machine = runtime.machine();
  call.soc = machine.soc;
  const Kernel kernel = runtime.loader.FindKernel(call.attributes.kernel);
  if (machine.chip.has_bfloat16) return kernel;
  for (const auto* buffers : {&call.operands, &call.results}) {
    for (const Buffer& buffer : *buffers) {
      if (buffer.tensor_count == 0 || buffer.dtype->acl != acl::kBfloat16) continue;
      throw Error(Error::kRefused, machine.soc + " has no bfloat16",
                  "Use float16 or float32, or run this operator under jax_aclnn.backend(\"xla\").");
    }
  }
  return kernel;
}

uint64_t Launch(const acl::Api& api, const Kernel& kernel, const Call& call, acl::Stream stream,
                const std::function<void*(uint64_t bytes)>& workspace) {
  Descriptors descriptors(api);
  CCall phase1;
  for (const Parameter& parameter : call.parameters) descriptors.Pass(parameter, phase1);
  uint64_t workspace_bytes = 0;
  aclOpExecutor* executor = nullptr;
  phase1.Add(&workspace_bytes);
  phase1.Add(&executor);

  const auto run_both_phases = [&] {
    const std::string_view name = call.attributes.kernel;
    if (const int status = phase1.Invoke(kernel.phase1)) {
      ThrowCannError(api, "phase 1 (" + std::string(name) + "GetWorkspaceSize)", status);
    }
    Cleanup unused_executor([&] {
      if (executor) api.aclDestroyAclOpExecutor(executor);
    });
    void* memory = workspace_bytes ? workspace(workspace_bytes) : nullptr;
    // Phase 2 frees the executor, whether or not it succeeds.
    if (const int status =
            kernel.phase2(memory, workspace_bytes, std::exchange(executor, nullptr), stream)) {
      ThrowCannError(api, "phase 2 (" + std::string(name) + ")", status);
    }
  };
  WithDeterminism(api, call.attributes.deterministic, std::ref(run_both_phases));
  descriptors.Destroy();
  return workspace_bytes;
}

}  // namespace jax_aclnn
