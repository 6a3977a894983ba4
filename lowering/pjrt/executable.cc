// A compiled program as JAX sees it: compiling, describing and executing.
#include "executor/executable.h"

#include <algorithm>

#include "base/reader.h"
#include "base/text.h"
#include "pjrt/array.h"
#include "pjrt/client.h"
#include "pjrt/exports.h"
#include "pjrt/python.h"
#include "pjrt/table.h"
#include "runtime/fork.h"

namespace jax_aclnn::pjrt {
namespace {

thread_local bool is_deterministic = false;

class LoadedProgram {
 public:
  LoadedProgram(const Client& client, std::string_view code, std::string_view options);

  void Execute(LoadedExecutable_Execute& call);
  const std::string& name() const { return loaded_->program().name; }

  const std::string code, options;
  std::vector<Device*> devices;  // By position.
  bool are_replicas;             // To JAX they are otherwise partitions.
  std::vector<LogicalDeviceIds> logical_ids;
  std::string device_assignment;
  std::string optimized_program;  // From which JAX reads the shardings. Empty for one device.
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

LoadedProgram::LoadedProgram(const Client& client, std::string_view code, std::string_view options)
    : code(code), options(options) {
  RefuseInForkedChild();
  const std::string compiled = python::Compile(code, options);
  Reader reader(compiled);
  const int64_t number = host_operations_.number = reader.Word();
  const auto handlers = reader.List([&] { return reader.Number<void*>(); });
  devices = reader.List([&] { return &client.Lookup(reader.Word()); });
  Reader::Require(!devices.empty());
  are_replicas = reader.Flag();
  for (std::string* text : {&device_assignment, &optimized_program, &fingerprint}) {
    *text = reader.Text();
  }
  for (auto* types : {&parameters_, &results_}) {
    *types = reader.List([&] { return ArrayType{ElementNamed(reader.Text()), reader.Words()}; });
  }
  executor::Program program = executor::ReadProgram(reader.rest(), devices.size(), handlers);
  Reader::Require(program.parameter_count == parameters_.size() &&
                  program.results.size() == results_.size());

  std::vector<jax_aclnn::Device*> npus;
  for (int position = 0; position < static_cast<int>(devices.size()); ++position) {
    logical_ids.push_back(are_replicas ? LogicalDeviceIds{position, 0}
                                       : LogicalDeviceIds{0, position});
    npus.push_back(&devices[position]->npu());
  }
  const auto run_on_host = [number](int64_t operation, const std::vector<void*>& arrays) {
    python::RunOnHost(number, operation, arrays);
  };
  loaded_ = std::make_shared<executor::Executable>(
      std::move(program), npus, executor::Host{run_on_host, python::WasInterrupted});
  for (const ArrayType& type : results_) {
    result_types.push_back(type.element);
    result_ranks.push_back(type.dims.size());
    result_dims.insert(result_dims.end(), type.dims.begin(), type.dims.end());
    memory_kinds.push_back(MemorySpace::kKind.data());
    memory_kind_sizes.push_back(MemorySpace::kKind.size());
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

Executable* Load(const Client& client, std::string_view code, std::string_view options) {
  return new Executable{std::make_shared<LoadedProgram>(client, code, options)};
}

// What is stored is the input to the compiler, so it suits any release and any chip.
void Serialize(Executable_Serialize& call) {
  const LoadedProgram& loaded = **call.executable;
  auto* bytes =
      new std::string(std::to_string(loaded.code.size()) + ' ' + loaded.code + loaded.options);
  Lend(*bytes, call.serialized_bytes, call.serialized_bytes_size);
  call.serialized_executable = bytes;
  call.serialized_executable_deleter = [](void* kept) { delete static_cast<std::string*>(kept); };
}

void Deserialize(Executable_DeserializeAndLoad& call) {
  std::string_view bytes(call.serialized_executable, call.serialized_executable_size);
  const size_t space = bytes.find(' ');
  const auto code_size = ParseInteger<size_t>(bytes.substr(0, space));
  if (space == bytes.npos || !code_size || *code_size >= bytes.size() - space) {
    throw Status(kInvalidArgument, "This is not an executable of jax_aclnn's npu platform.");
  }
  bytes.remove_prefix(space + 1);
  std::string_view options = bytes.substr(*code_size);
  if (call.overridden_serialized_compile_options_size > 0) {
    options = {call.overridden_serialized_compile_options,
               call.overridden_serialized_compile_options_size};
  }
  call.loaded_executable = Load(*call.client, bytes.substr(0, *code_size), options);
}

// JAX asks first for the size and then for the bytes. It reads the shardings from them.
void OptimizedProgram(Executable_OptimizedProgram& call) {
  const LoadedProgram& loaded = **call.executable;
  const std::string& code = loaded.devices.size() == 1 ? loaded.code : loaded.optimized_program;
  Program& program = *call.program;
  Lend(std::string_view("mlir"), program.format, program.format_size);
  if (program.code && program.code_size < code.size())
    throw Status(kInvalidArgument, "The program does not fit.");
  if (program.code) std::copy(code.begin(), code.end(), program.code);
  program.code_size = code.size();
}

}  // namespace

void AddExecutableFunctions(Table& table) {
  table.Set(Serialize);
  table.Set(Deserialize);
  table.Set(OptimizedProgram);
  table.Set(+[](Client_Compile& call) {
    call.executable = Load(*call.client, {call.program->code, call.program->code_size},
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
    call.num_replicas = program.are_replicas ? program.devices.size() : 1;
  });
  table.Set(+[](Executable_NumPartitions& call) {
    const LoadedProgram& program = **call.executable;
    call.num_partitions = program.are_replicas ? 1 : program.devices.size();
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
