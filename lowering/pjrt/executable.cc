// A compiled program as JAX sees it: compiling, describing and executing.
#include <algorithm>
#include <shared_mutex>

#include "base/text.h"
#include "pjrt/client.h"
#include "pjrt/executor.h"
#include "pjrt/planned_run.h"
#include "pjrt/python.h"
#include "pjrt/table.h"
#include "runtime/explain.h"

namespace jax_aclnn::pjrt {
namespace {

// What one call is given. The arrays that were donated have let go of their memory.
struct Arguments {
  std::vector<Allocation> memory;
  std::vector<const Event*> ready;
  std::vector<std::pair<size_t, Array*>> donated;
};

class LoadedProgram {
 public:
  LoadedProgram(const Client& client, std::string_view code, std::string_view options)
      : code(code),
        options(options),
        program(ReadProgram(python::Compile(code, options))),
        notice{program.number},
        device(&client.Lookup(program.device)),
        replayer_(program, *device) {
    FindKernels();
    UploadConstants();
    for (const auto& [slot, type] : program.results) {
      result_types.push_back(type.element);
      result_ranks.push_back(type.dims.size());
      result_dims.insert(result_dims.end(), type.dims.begin(), type.dims.end());
      memory_kinds.push_back(MemorySpace::kKind.data());
      memory_kind_sizes.push_back(MemorySpace::kKind.size());
    }
  }

  void Execute(LoadedExecutable_Execute& call);

  const std::string code, options;
  Instructions program;
  const struct NoticeOfDrop {
    ~NoticeOfDrop() {
      if (number != 0) python::NoteDropped(number);
    }
    int64_t number;
  } notice;
  Device* const device;

  // The results again, in the forms that JAX asks for.
  std::vector<ElementType> result_types;
  std::vector<int64_t> result_dims;
  std::vector<size_t> result_ranks, memory_kind_sizes;
  std::vector<const char*> memory_kinds;

 private:
  void FindKernels();
  void UploadConstants();
  void CheckArguments(const LoadedExecutable_Execute& call) const;
  Arguments TakeArguments(const LoadedExecutable_Execute& call) const;
  // These fill `results`, unless the event has a failure.
  Event RunPlanned(Arguments arguments, std::vector<Allocation>& results);
  Event RunUnplanned(Arguments arguments, std::vector<Allocation>& results);

  std::vector<Allocation> constants_;
  Replayer replayer_;
};

void LoadedProgram::FindKernels() {
  std::shared_lock lock(device->runtime.in_use);
  for (Instruction& instruction : program.body) {
    auto* kernel = std::get_if<LaunchKernel>(&instruction);
    if (!kernel) continue;
    try {
      device->runtime.Prepare(kernel->launch);
    } catch (const Error& error) {
      const bool emulated = device->runtime.loader.is_emulator();
      throw Status(CurrentStatus().code, Explain(error, kernel->launch, device->soc, emulated));
    }
  }
}

// It waits, or a fault in unrelated work could spoil the constants for every later run.
void LoadedProgram::UploadConstants() {
  if (program.constants.empty()) return;
  TurnRange turns;
  try {
    device->Use(turns, [&](Stream& stream) {
      for (auto& [slot, bytes] : program.constants) {
        constants_.push_back(device->Allocate(bytes.size()));
        stream.CopyToDevice(*constants_.back(), bytes.data());
        std::string().swap(bytes);
      }
    });
  } catch (...) {
    throw CurrentStatus("needed for", "the constants of " + program.name);
  }
}

void LoadedProgram::CheckArguments(const LoadedExecutable_Execute& call) const {
  const auto refuse = [&](const std::string& problem) {
    throw Status(kInvalidArgument, program.name + " was compiled for " + problem + '.');
  };
  if (call.num_devices != 1 || (call.execute_device && call.execute_device != device)) {
    refuse(device->name + " alone");
  }
  if (call.num_args != program.parameters.size()) {
    refuse(std::to_string(program.parameters.size()) + " arguments, but got " +
           std::to_string(call.num_args));
  }
  for (size_t i = 0; i < call.num_args; ++i) {
    const Array& array = *call.argument_lists[0][i];
    if (&array.device() != device)
      refuse(device->name + ", but an argument is on " + array.device().name);
    if (array.type.bytes() != program.parameters[i].bytes()) {
      refuse(FormatShape(program.parameters[i].dims) + " as argument " + std::to_string(i) +
             ", but got " + FormatShape(array.type.dims) + " or another dtype");
    }
  }
}

Arguments LoadedProgram::TakeArguments(const LoadedExecutable_Execute& call) const {
  Arguments arguments;
  Array* const* arrays = call.num_args ? call.argument_lists[0] : nullptr;
  for (size_t i = 0; i < call.num_args; ++i) {
    arguments.memory.push_back(arrays[i]->memory());
    arguments.ready.push_back(&arrays[i]->ready);
  }
  const int64_t* kept = call.options->non_donatable_input_indices;
  const int64_t* kept_end = kept + call.options->num_non_donatable_input_indices;
  for (const size_t i : program.donated) {
    if (std::find(kept, kept_end, i) != kept_end) continue;
    arrays[i]->Delete();
    arguments.donated.emplace_back(i, arrays[i]);
  }
  return arguments;
}

Event LoadedProgram::RunPlanned(Arguments arguments, std::vector<Allocation>& results) {
  arguments.memory.insert(arguments.memory.end(), constants_.begin(), constants_.end());
  PlannedRun run(program, *device, std::move(arguments.memory));
  try {
    const Event done = run.Run(arguments.ready, replayer_);
    for (size_t i = 0; i < results.size(); ++i) results[i] = run.Result(i);
    return done;
  } catch (...) {
    // A capture that fails, or an arena that does not fit, should not cost the caller its state.
    for (const auto& [i, array] : arguments.donated) array->Restore(run.Unspoilt(i));
    throw;
  }
}

Event LoadedProgram::RunUnplanned(Arguments arguments, std::vector<Allocation>& results) {
  Executor executor(program, *device);
  for (size_t i = 0; i < arguments.memory.size(); ++i) {
    executor.Put(i, std::move(arguments.memory[i]));
  }
  for (size_t i = 0; i < constants_.size(); ++i) {
    executor.Put(program.constants[i].first, constants_[i]);
  }
  try {
    const Event done = executor.Run(arguments.ready);
    for (size_t i = 0; i < results.size(); ++i) results[i] = executor.Get(program.results[i].first);
    return done;
  } catch (const Status& status) {
    // Python is about to raise KeyboardInterrupt, which a second error would hide.
    if (status.code != kCancelled) throw;
    return {device, {}, std::make_shared<Status>(status)};
  }
}

void LoadedProgram::Execute(LoadedExecutable_Execute& call) {
  CheckArguments(call);
  static const Allocation kNothing = std::make_shared<Buffer>();
  std::vector<Allocation> memory(program.results.size(), kNothing);
  const Event done = program.layout ? RunPlanned(TakeArguments(call), memory)
                                    : RunUnplanned(TakeArguments(call), memory);
  std::vector<std::unique_ptr<Array>> results;
  for (size_t i = 0; i < memory.size(); ++i) {
    results.push_back(
        std::make_unique<Array>(program.results[i].second, std::move(memory[i]), done));
  }
  if (call.device_complete_events) call.device_complete_events[0] = new Event(done);
  for (size_t i = 0; i < results.size(); ++i) call.output_lists[0][i] = results[i].release();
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
  const std::string& code = (*call.executable)->code;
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
    Lend((*call.executable)->program.name, call.executable_name, call.executable_name_size);
  });
  table.Set(+[](Executable_Fingerprint& call) {
    Lend((*call.executable)->program.fingerprint, call.executable_fingerprint,
         call.executable_fingerprint_size);
  });
  table.Set(+[](Executable_NumReplicas& call) { call.num_replicas = 1; });
  table.Set(+[](Executable_NumPartitions& call) { call.num_partitions = 1; });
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
    call.addressable_devices = &(*call.executable)->device;
    call.num_addressable_devices = 1;
  });
  table.Set(+[](LoadedExecutable_AddressableDeviceLogicalIds& call) {
    static constexpr LogicalDeviceIds kOnlyDevice = {0, 0};
    call.addressable_device_logical_ids = &kOnlyDevice;
    call.num_addressable_device_logical_ids = 1;
  });
  table.Set(+[](LoadedExecutable_GetDeviceAssignment& call) {
    Lend((*call.executable)->program.device_assignment, call.serialized_bytes,
         call.serialized_bytes_size);
    call.serialized_device_assignment = nullptr;
    call.serialized_device_assignment_deleter = [](void*) {};
  });
}

}  // namespace jax_aclnn::pjrt
