#include "pjrt/analyses.h"

#include <algorithm>
#include <cmath>

#include "pjrt/table.h"

namespace jax_aclnn::pjrt {
namespace {

// PJRT's only float has 32 bits, so a count goes as an integer.
NamedValue ReadCost(Reader& reader) {
  const std::string_view name = reader.Take(reader.Size());
  const double value = reader.Number<double>();
  const bool is_count = value == std::floor(value) && value < 0x1p63;
  return is_count ? Named(name, kInt64, static_cast<int64_t>(value))
                  : Named(name, kFloat, static_cast<float>(value));
}

}  // namespace

Analyses::Analyses(Reader& reader)
    : module_(reader.Take(reader.Size())),
      memory_(reader.Number<Memory>()),
      costs_(reader.List([&] { return ReadCost(reader); })) {}

void Analyses::Report(Executable_OptimizedProgram& call) const {
  Program& program = *call.program;
  Lend(std::string_view("mlir"), program.format, program.format_size);
  if (program.code && program.code_size < module_.size())
    throw Status(kInvalidArgument, "The program does not fit.");
  if (program.code) std::copy(module_.begin(), module_.end(), program.code);
  program.code_size = module_.size();
}

void Analyses::Report(Executable_GetCompiledMemoryStats& call) const {
  ClearFrom(call, call.generated_code_size_in_bytes);
  call.generated_code_size_in_bytes = memory_.code;
  call.argument_size_in_bytes = memory_.arguments;
  call.output_size_in_bytes = memory_.results;
  call.alias_size_in_bytes = memory_.aliased;
  call.temp_size_in_bytes = memory_.temporaries;
  call.host_argument_size_in_bytes = memory_.host_arguments;
  call.host_output_size_in_bytes = memory_.host_results;
  call.host_alias_size_in_bytes = memory_.host_aliased;
  call.host_temp_size_in_bytes = memory_.host_temporaries;
  call.peak_memory_in_bytes = memory_.peak;
}

void Analyses::Report(Executable_GetCostAnalysis& call) const {
  Lend(costs_, call.properties, call.num_properties);
}

}  // namespace jax_aclnn::pjrt
