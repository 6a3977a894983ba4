// A compiled program as JAX sees it: compiling, describing and executing.
#include "executor/executable.h"

#include <algorithm>

#include "base/reader.h"
#include "base/text.h"
#include "pjrt/analyses.h"
#include "pjrt/array.h"
#include "pjrt/client.h"
#include "pjrt/exports.h"
#include "pjrt/python.h"
#include "pjrt/table.h"
#include "runtime/fork.h"

namespace jax_aclnn::pjrt {
namespace {

constexpr size_t kChecksumBytes = 32;

thread_local bool is_deterministic = false;

class LoadedProgram {
 public:
  // From Python's reply.
  LoadedProgram(const Client& client, std::string reply);

  void Execute(LoadedExecutable_Execute& call);
  const std::string& name() const { return loaded_->program().name; }

  const std::string bytes;
  std::string_view stored;  // The part of them that another process can load.
  std::string why_unstorable;
  size_t device_count;
  std::vector<Device*> devices;  // This process's, in the order of their positions.
  bool are_replicas;             // To JAX they are otherwise partitions.
  std::vector<LogicalDeviceIds> logical_ids;
  std::string device_assignment;
  Analyses analyses;
  std::string fingerprint;

  // The results, in the forms that JAX asks for.
  std::vector<ElementType> result_types;
  std::vector<int64_t> result_dims;
  std::vector<size_t> result_ranks, memory_kind_sizes;
  std::vector<const char*> memory_kinds;

 private:
  void CheckArguments(const LoadedExecutable_Execute& call) const;
  // The arrays that are donated let go of their memory, and get it back if the run leaves it whole.
  std::vector<executor::Executable::Results> Run(const LoadedExecutable_Execute& call);

  struct HostOperations {
    ~HostOperations() {
      if (number != 0 && !IsForkedChild()) python::NoteDropped(number);
    }
    int64_t number = 0;  // By which Python knows them; 0 if there are none.
  } host_operations_;
  std::vector<ArrayType> parameters_, results_;
  std::shared_ptr<executor::Executable> loaded_;
};

LoadedProgram::LoadedProgram(const Client& client, std::string reply) : bytes(std::move(reply)) {
  Reader reader(bytes);
  const int64_t number = host_operations_.number = reader.Word();
  const auto handlers = reader.List([&] { return reader.Number<void*>(); });
  const auto members = reader.List([&] { return &client.Lookup(reader.Word()); });
  Reader::Require((device_count = members.size()) > 0);
  are_replicas = reader.Flag();
  device_assignment = reader.Text();
  why_unstorable = reader.Text();
  stored = reader.rest();
  reader.Take(kChecksumBytes);
  reader.Take(reader.Size());  // Python's own notes.
  analyses = Analyses(reader);
  fingerprint = reader.Text();
  for (auto* types : {&parameters_, &results_}) {
    *types = reader.List([&] { return ArrayType{ElementNamed(reader.Text()), reader.Words()}; });
  }
  executor::Program program = executor::ReadProgram(reader.rest(), device_count, handlers);
  Reader::Require(program.parameter_count == parameters_.size() &&
                  program.results.size() == results_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    parameters_[i].is_on_host = program.allocations[i].is_on_host;
  }
  for (const size_t i : program.results_on_host) results_[i].is_on_host = true;

  executor::Placement placement = client.Place(members);
  placement.fingerprint = fingerprint;
  for (int position = 0; position < static_cast<int>(device_count); ++position) {
    Device& device = *members[position];
    if (!device.is_own()) continue;
    devices.push_back(&device);
    logical_ids.push_back(are_replicas ? LogicalDeviceIds{position, 0}
                                       : LogicalDeviceIds{0, position});
  }
  const auto run_on_host = [number](int64_t operation, const std::vector<void*>& arrays) {
    python::RunOnHost(number, operation, arrays);
  };
  loaded_ =
      std::make_shared<executor::Executable>(std::move(program), std::move(placement),
                                             executor::Host{run_on_host, python::WasInterrupted});
  for (const ArrayType& type : results_) {
    result_types.push_back(type.element);
    result_ranks.push_back(type.dims.size());
    result_dims.insert(result_dims.end(), type.dims.begin(), type.dims.end());
    memory_kinds.push_back(MemorySpace::KindOf(type.is_on_host).data());
    memory_kind_sizes.push_back(MemorySpace::KindOf(type.is_on_host).size());
  }
}

void LoadedProgram::CheckArguments(const LoadedExecutable_Execute& call) const {
  const auto refuse = [&](const std::string& problem) {
    throw Status(kInvalidArgument, name() + " was compiled for " + problem + '.');
  };
  if (call.num_devices != devices.size() ||
      (call.execute_device && (devices.size() > 1 || call.execute_device != devices[0]))) {
    refuse(Join(devices, ", ", std::mem_fn(&Device::name)) + " alone");
  }
  if (call.num_args != parameters_.size()) {
    refuse(std::to_string(parameters_.size()) + " arguments, but got " +
           std::to_string(call.num_args));
  }
  for (size_t position = 0; position < devices.size(); ++position) {
    for (size_t i = 0; i < call.num_args; ++i) {
      const Array& array = *call.argument_lists[position][i];
      if (&array.device() != devices[position]) {
        refuse(devices[position]->name + ", but an argument is on " + array.device().name);
      }
      if (array.type.is_on_host != parameters_[i].is_on_host) {
        refuse("argument " + std::to_string(i) + " in the memory " +
               std::string(MemorySpace::KindOf(parameters_[i].is_on_host)) +
               ", but it is not there");
      }
      if (array.type.bytes() != parameters_[i].bytes()) {
        refuse(FormatShape(parameters_[i].dims) + " as argument " + std::to_string(i) +
               ", but got " + FormatShape(array.type.dims) + " or another dtype");
      }
    }
  }
}

std::vector<executor::Executable::Results> LoadedProgram::Run(
    const LoadedExecutable_Execute& call) {
  std::vector<executor::Arguments> arguments(devices.size());
  for (size_t position = 0; position < devices.size(); ++position) {
    for (size_t i = 0; i < call.num_args; ++i) {
      const Array& array = *call.argument_lists[position][i];
      arguments[position].memory.push_back(array.memory());
      arguments[position].made_in.push_back(array.ready.turns);
      if (array.ready.failure) throw *array.ready.failure;
    }
  }
  const auto for_each_donation = [&](auto visit) {
    const int64_t* const kept = call.options->non_donatable_input_indices;
    for (const size_t i : loaded_->program().donated) {
      if (std::count(kept, kept + call.options->num_non_donatable_input_indices, i)) continue;
      for (size_t position = 0; position < devices.size(); ++position) {
        visit(*call.argument_lists[position][i], arguments[position].memory.at(i));
      }
    }
  };
  for_each_donation([](Array& array, const Allocation&) { array.Delete(); });
  try {
    return loaded_->Run(arguments, is_deterministic);
  } catch (...) {
    for_each_donation([](Array& array, const Allocation& memory) { array.Restore(memory); });
    throw;
  }
}

void LoadedProgram::Execute(LoadedExecutable_Execute& call) {
  RefuseInForkedChild();
  // JAX also calls this in the processes that have none of the program's devices.
  if (devices.empty() && call.num_devices == 0) return;
  CheckArguments(call);
  std::vector<executor::Executable::Results> results;
  std::shared_ptr<const Status> failure;
  try {
    results = Run(call);
  } catch (...) {
    // Python is about to raise KeyboardInterrupt, which a second error would hide.
    failure = std::make_shared<Status>(CurrentStatus());
    if (failure->code != kCancelled) throw;
    results.assign(devices.size(), {{results_.size(), std::make_shared<Buffer>()}, {}});
  }
  Partners partners;
  for (size_t position = 0; position < devices.size() && !failure; ++position) {
    const bool has_collectives = !loaded_->program().groups.empty();
    if (has_collectives) partners.Add({devices[position], results[position].made_in});
    for (size_t i = 0; i < call.num_args; ++i) {
      partners.Inherit(call.argument_lists[position][i]->ready);
    }
  }
  const auto shared = partners.Share();
  for (size_t position = 0; position < devices.size(); ++position) {
    const Event done{devices[position], results[position].made_in, failure, {}, shared};
    for (size_t i = 0; i < results_.size(); ++i) {
      call.output_lists[position][i] =
          new Array(results_[i], std::move(results[position].memory[i]), done);
    }
    if (call.device_complete_events) call.device_complete_events[position] = new Event(done);
  }
}

}  // namespace

// PJRT has a loaded executable and a plain one. Here both are handles to the same program.
struct Executable : std::shared_ptr<LoadedProgram> {};

namespace {

Executable* Load(const Client& client, bool is_stored, std::string_view code,
                 std::string_view options) {
  RefuseInForkedChild();
  if (client.job) ++client.job->compilations;
  Cleanup finish([&] {
    if (client.job) --client.job->compilations;
  });
  return new Executable{std::make_shared<LoadedProgram>(
      client, python::Load(client.library, is_stored, code, options))};
}

void Serialize(Executable_Serialize& call) {
  const LoadedProgram& loaded = **call.executable;
  if (!loaded.why_unstorable.empty()) throw Status(kFailedPrecondition, loaded.why_unstorable);
  Lend(loaded.stored, call.serialized_bytes, call.serialized_bytes_size);
  call.serialized_executable = new Executable(*call.executable);
  call.serialized_executable_deleter = [](void* kept) { delete static_cast<Executable*>(kept); };
}

void Deserialize(Executable_DeserializeAndLoad& call) {
  const size_t size = call.overridden_serialized_compile_options_size;
  call.loaded_executable =
      Load(*call.client, /*is_stored=*/true,
           {call.serialized_executable, call.serialized_executable_size},
           {size > 0 ? call.overridden_serialized_compile_options : nullptr, size});
}

template <typename Call>
void Report(Call& call) {
  (*call.executable)->analyses.Report(call);
}

}  // namespace

void AddExecutableFunctions(Table& table) {
  table.Set(Serialize);
  table.Set(Deserialize);
  table.Set(Report<Executable_OptimizedProgram>);
  table.Set(Report<Executable_GetCompiledMemoryStats>);
  table.Set(Report<Executable_GetCostAnalysis>);
  table.Set(+[](Client_Compile& call) {
    call.executable =
        Load(*call.client, /*is_stored=*/false, {call.program->code, call.program->code_size},
             {call.compile_options, call.compile_options_size});
  });
  table.Set(+[](Executable_Destroy& call) { delete call.executable; });
  table.Set(+[](Executable_Name& call) {
    Lend((*call.executable)->name(), call.executable_name, call.executable_name_size);
  });
  table.Set(+[](Executable_Fingerprint& call) {
    Lend((*call.executable)->fingerprint, call.executable_fingerprint,
         call.executable_fingerprint_size);
  });
  table.Set(+[](Executable_NumReplicas& call) {
    const LoadedProgram& program = **call.executable;
    call.num_replicas = program.are_replicas ? program.device_count : 1;
  });
  table.Set(+[](Executable_NumPartitions& call) {
    const LoadedProgram& program = **call.executable;
    call.num_partitions = program.are_replicas ? 1 : program.device_count;
  });
  table.Set(+[](Executable_SizeOfGeneratedCodeInBytes& call) { call.size_in_bytes = 0; });
  table.Set(+[](Executable_NumOutputs& call) {
    call.num_outputs = (*call.executable)->result_types.size();
  });
  table.Set(+[](Executable_OutputElementTypes& call) {
    Lend((*call.executable)->result_types, call.output_types, call.num_output_types);
  });
  table.Set(+[](Executable_OutputDimensions& call) {
    Lend((*call.executable)->result_ranks, call.dim_sizes, call.num_outputs);
    call.dims = (*call.executable)->result_dims.data();
  });
  table.Set(+[](Executable_OutputMemoryKinds& call) {
    Lend((*call.executable)->memory_kinds, call.memory_kinds, call.num_outputs);
    call.memory_kind_sizes = (*call.executable)->memory_kind_sizes.data();
  });

  table.Set(+[](LoadedExecutable_Destroy& call) { delete call.executable; });
  table.Set(+[](LoadedExecutable_Execute& call) { (*call.executable)->Execute(call); });
  table.Set(+[](LoadedExecutable_GetExecutable& call) {
    call.executable = new Executable(*call.loaded_executable);
  });
  table.Set(+[](LoadedExecutable_AddressableDevices& call) {
    Lend((*call.executable)->devices, call.addressable_devices, call.num_addressable_devices);
  });
  table.Set(+[](LoadedExecutable_AddressableDeviceLogicalIds& call) {
    Lend((*call.executable)->logical_ids, call.addressable_device_logical_ids,
         call.num_addressable_device_logical_ids);
  });
  table.Set(+[](LoadedExecutable_GetDeviceAssignment& call) {
    Lend((*call.executable)->device_assignment, call.serialized_bytes, call.serialized_bytes_size);
    call.serialized_device_assignment = nullptr;
    call.serialized_device_assignment_deleter = [](void*) {};
  });
}

}  // namespace jax_aclnn::pjrt

bool jax_aclnn_npu_set_deterministic(bool enabled) {
  return std::exchange(jax_aclnn::pjrt::is_deterministic, enabled);
}
