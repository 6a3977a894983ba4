// A compiled program as JAX sees it: compiling, describing and executing.
#include <algorithm>
#include <shared_mutex>

#include "base/text.h"
#include "pjrt/client.h"
#include "pjrt/launcher.h"
#include "pjrt/python.h"
#include "pjrt/shard.h"
#include "pjrt/table.h"
#include "pjrt/team_run.h"
#include "runtime/explain.h"

namespace jax_aclnn::pjrt {
namespace {

class LoadedProgram {
 public:
  LoadedProgram(const Client& client, std::string_view code, std::string_view options)
      : code(code),
        options(options),
        program(ReadProgram(python::Compile(code, options))),
        notice{program.number} {
    for (const int64_t id : program.devices) {
      const int position = devices.size();
      logical_ids.push_back(program.are_replicas ? LogicalDeviceIds{position, 0}
                                                 : LogicalDeviceIds{0, position});
      devices.push_back(&client.Lookup(id));
    }
    FindKernels();
    for (Device* device : devices) shards_.emplace_back(program, *device);
    for (auto& [slot, bytes] : program.constants) std::string().swap(bytes);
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
  std::vector<Device*> devices;
  std::vector<LogicalDeviceIds> logical_ids;

  // The results again, in the forms that JAX asks for.
  std::vector<ElementType> result_types;
  std::vector<int64_t> result_dims;
  std::vector<size_t> result_ranks, memory_kind_sizes;
  std::vector<const char*> memory_kinds;

 private:
  void FindKernels();
  // Fills the results of each device, and returns their events.
  std::vector<Event> Run(const LoadedExecutable_Execute& call,
                         std::vector<std::vector<Allocation>>& results);

  std::deque<Shard> shards_;
};

void LoadedProgram::FindKernels() {
  Runtime& runtime = devices[0]->runtime;
  std::shared_lock lock(runtime.in_use);
  for (Instruction& instruction : program.body) {
    auto* kernel = std::get_if<LaunchKernel>(&instruction);
    if (!kernel || kernel->collective) continue;
    try {
      runtime.Prepare(kernel->launch);
    } catch (const Error& error) {
      const bool emulated = runtime.loader.is_emulator();
      throw Status(CurrentStatus().code, Explain(error, kernel->launch, devices[0]->soc, emulated));
    }
  }
}

std::vector<Event> LoadedProgram::Run(const LoadedExecutable_Execute& call,
                                      std::vector<std::vector<Allocation>>& results) {
  if (call.num_devices != devices.size() ||
      (call.execute_device && (devices.size() > 1 || call.execute_device != devices[0]))) {
    std::string names;
    for (const Device* device : devices) names += (names.empty() ? "" : ", ") + device->name;
    throw Status(kInvalidArgument, program.name + " was compiled for " + names + " alone.");
  }
  const auto arguments = [&](size_t i) { return call.num_args ? call.argument_lists[i] : nullptr; };
  for (size_t i = 0; i < devices.size(); ++i)
    shards_[i].CheckArguments(arguments(i), call.num_args);
  const int64_t* first_kept = call.options->non_donatable_input_indices;
  const std::vector<int64_t> kept(first_kept,
                                  first_kept + call.options->num_non_donatable_input_indices);

  std::vector<Event> events(devices.size(), Event{nullptr});
  const auto enqueue = [&](const Rank& rank) {
    const size_t i = rank.position;
    events[i] = shards_[i].Run(rank, arguments(i), kept, results[i]);
  };
  try {
    devices.size() == 1 ? enqueue({*devices[0], IsDeterministic()})
                        : RunAsTeam(devices, program.groups, IsDeterministic(), enqueue);
  } catch (const Status& status) {
    // Python is about to raise KeyboardInterrupt, which a second error would hide.
    if (status.code != kCancelled) throw;
    for (size_t i = 0; i < events.size(); ++i)
      events[i] = {devices[i], {}, std::make_shared<Status>(status)};
  }
  if (!program.groups.empty()) {
    const auto partners = std::make_shared<const std::vector<Event>>(events);
    for (Event& event : events) event.partners = partners;
  }
  return events;
}

void LoadedProgram::Execute(LoadedExecutable_Execute& call) {
  static const Allocation kNothing = std::make_shared<Buffer>();
  const size_t count = program.results.size();
  std::vector memory(devices.size(), std::vector<Allocation>(count, kNothing));
  const std::vector<Event> events = Run(call, memory);
  for (size_t position = 0; position < devices.size(); ++position) {
    const Event& done = events[position];
    for (size_t i = 0; i < count; ++i) {
      call.output_lists[position][i] =
          new Array(program.results[i].second, std::move(memory[position][i]), done);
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
  const std::string& code =
      loaded.devices.size() == 1 ? loaded.code : loaded.program.optimized_program;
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
  table.Set(+[](Executable_NumReplicas& call) {
    const Instructions& program = (*call.executable)->program;
    call.num_replicas = program.are_replicas ? program.devices.size() : 1;
  });
  table.Set(+[](Executable_NumPartitions& call) {
    const Instructions& program = (*call.executable)->program;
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
    Lend((*call.executable)->program.device_assignment, call.serialized_bytes,
         call.serialized_bytes_size);
    call.serialized_device_assignment = nullptr;
    call.serialized_device_assignment_deleter = [](void*) {};
  });
}

}  // namespace jax_aclnn::pjrt
