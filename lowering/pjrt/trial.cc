// Runs a program on arrays of the host, for the checks of generated kernels. They happen while JAX
// compiles, when it cannot be asked to run anything.
#include "executor/executable.h"
#include "pjrt/exports.h"
#include "runtime/trace.h"

namespace jax_aclnn::pjrt {
namespace {

// The results of all runs follow each other in `results`.
void Try(Runtime& runtime, int32_t hardware_id, std::string_view bytes, void* const* parameters,
         int runs, void* const* results) {
  runtime.Initialize();
  Device& device = *[&] {
    std::shared_lock lock(runtime.in_use);
    return &runtime.OpenDevice(hardware_id);
  }();
  const auto executable = std::make_shared<executor::Executable>(
      executor::ReadProgram(bytes, 1, {}), std::vector{&device},
      executor::Host{nullptr, [] { return false; }});
  const executor::Program& program = executable->program();
  executor::Arguments given;
  TurnRange turns;
  device.Use(turns, [&] {
    for (size_t i = 0; i < program.parameter_count; ++i) {
      given.memory.push_back(device.Allocate(program.allocations[i].bytes));
      device.stream.CopyToDevice(*given.memory.back(), parameters[i]);
    }
  });
  for (int run = 0; run < runs; ++run) {
    std::vector arguments{given};
    const auto [memory, made_in] = executable->Run(arguments, /*is_deterministic=*/false)[0];
    device.Await(made_in);
    for (const Allocation& each : memory) device.stream.CopyFinishedToHost(*results++, *each);
  }
}

}  // namespace
}  // namespace jax_aclnn::pjrt

int jax_aclnn_npu_try(const char* library, int32_t device, const char* program, size_t size,
                      void* const* parameters, int runs, void* const* results, char* problem,
                      size_t problem_size) {
  using namespace jax_aclnn;
  try {
    const Untraced untraced;
    pjrt::Try(Runtime::Get(library), device, {program, size}, parameters, runs, results);
    return 0;
  } catch (...) {
    const executor::Failure failure = executor::CurrentFailure();
    problem[failure.message.copy(problem, problem_size - 1)] = '\0';
    return failure.code;
  }
}
