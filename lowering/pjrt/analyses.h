// What jax_aclnn/_npu/plugin/analyses.py found of a program, in the forms that JAX asks for.
#pragma once

#include "base/reader.h"
#include "pjrt/api.h"

namespace jax_aclnn::pjrt {

// It points into the reader's bytes.
class Analyses {
 public:
  Analyses() = default;
  explicit Analyses(Reader& reader);

  // JAX asks first for the size and then for the bytes.
  void Report(Executable_OptimizedProgram& call) const;
  void Report(Executable_GetCompiledMemoryStats& call) const;
  void Report(Executable_GetCostAnalysis& call) const;

 private:
  struct Memory {
    int64_t code, arguments, results, aliased, temporaries, peak;
    int64_t host_arguments, host_results, host_aliased, host_temporaries;
  };

  std::string_view module_;
  Memory memory_{};
  std::vector<NamedValue> costs_;
};

}  // namespace jax_aclnn::pjrt
