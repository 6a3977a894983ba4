// Phase 1: reading a kernel's arguments and decisions into an executor.
#include <sstream>

#include "emulator/machine.h"

namespace emulator {
namespace {

// The executor that phase 1 is filling. The machine's lock guards it.
Executor* being_planned = nullptr;

Executor& planned() {
  require(being_planned, "only a kernel's phase 1 can plan", kInnerError);
  return *being_planned;
}

const Descriptor& use(Handle handle, Kind kind, const std::string& name) {
  if (!handle) refuse(name + " is NULL", kParamNull);
  const Descriptor& descriptor = find_live(machine().descriptors, handle, kind, kParamInvalid);
  planned().descriptors.emplace_back(handle, kind);
  planned().key += descriptor.key;
  return descriptor;
}

template <class Opaque, class Member>
void decode_members(std::vector<Member>& list, const Descriptor& descriptor,
                    const std::string& name, Access access) {
  list.resize(descriptor.members.size());
  for (size_t i = 0; i < list.size(); ++i) {
    detail::decode(list[i], static_cast<const Opaque*>(descriptor.members[i]),
                   name + "[" + std::to_string(i) + "]", access);
  }
}

}  // namespace

bool on(Chip chips) { return machine().chip & chips; }
void distrust(const std::string& message) {
  record_violation("distrusted_call", std::string(planned().phase1).c_str(), message);
}
void missing_on(Chip chips) { planned().missing |= on(chips); }
void mark_generated() { planned().generated = true; }
void mark_synchronizing() { planned().synchronizes = true; }
void add_workspace(uint64_t bytes) { planned().launch.workspace_bytes += round_up(bytes, 512); }

void run(std::function<void()> work) { planned().steps.push_back(std::move(work)); }

namespace detail {

void decode(Tensor& tensor, const aclTensor* handle, const std::string& name, Access access) {
  const Descriptor& descriptor = use(handle, Kind::kTensor, name);
  tensor = descriptor.tensor;
  tensor.name = name;
  for (int64_t length : tensor.shape) {
    if (length < 0) refuse(with_shape(tensor));
  }
  if (access == Access::kNone || tensor.empty()) return;
  std::vector<Range>& ranges = planned().ranges;
  if (access != Access::kRead)
    ranges.push_back({tensor.address, extent(tensor), true, descriptor.storage});
  // What is read is not poisoned. That also spares the gaps in a strided output.
  if (access != Access::kWrite || !tensor.strides.empty()) {
    ranges.push_back({tensor.address, extent(tensor), false, descriptor.storage});
  }
}

void decode(TensorList& list, const aclTensorList* handle, const std::string& name, Access access) {
  decode_members<aclTensor>(list, use(handle, Kind::kTensorList, name), name, access);
}

void decode(std::vector<Output>& list, const aclTensorList* handle, const std::string& name,
            Access access) {
  decode_members<aclTensor>(list, use(handle, Kind::kTensorList, name), name, access);
}

void decode(Scalar& scalar, const aclScalar* handle, const std::string& name, Access) {
  scalar = use(handle, Kind::kScalar, name).scalar;
}

void decode(std::vector<Scalar>& list, const aclScalarList* handle, const std::string& name,
            Access access) {
  decode_members<aclScalar>(list, use(handle, Kind::kScalarList, name), name, access);
}

void decode(std::vector<int64_t>& list, const aclIntArray* handle, const std::string& name,
            Access) {
  list = use(handle, Kind::kIntArray, name).numbers;
}

void decode(std::vector<bool>& list, const aclBoolArray* handle, const std::string& name, Access) {
  const auto& numbers = use(handle, Kind::kBoolArray, name).numbers;
  list.assign(numbers.begin(), numbers.end());
}

aclnnStatus phase1(const char* function, uint64_t* workspace_size, aclOpExecutor** executor,
                   const std::function<void()>& body) {
  return call(function, [&] {
    Machine& m = machine();
    require_pointer(workspace_size, "workspaceSize", kParamNull);
    require_pointer(executor, "executor", kParamNull);
    const Context& context = m.contexts.at(current_context());
    Executor made;
    made.phase1 = function;
    made.launch.device = context.device;
    made.launch.process_deterministic = m.deterministic;
    made.launch.context_deterministic = context.deterministic.value_or(0);
    struct Planning {
      explicit Planning(Executor& executor) { being_planned = &executor; }
      ~Planning() { being_planned = nullptr; }
    } const planning(made);
    with_default_float_mode(body);
    if (made.missing) {
      refuse(std::string("no kernel binary was found for ") + m.soc,
             made.generated ? kKernelNotFound : kInnerNull);
    }
    *workspace_size = made.launch.workspace_bytes;
    *executor = static_cast<aclOpExecutor*>(new_handle(Kind::kExecutor));
    m.executors.emplace(*executor, std::move(made));
  });
}

Signature register_kernel(const char* kernel, Signature signature, const char* declarations) {
  std::istringstream list(declarations);
  for (Parameter& parameter : signature) {
    std::getline(list, parameter.name, ',');
    parameter.name.erase(0, parameter.name.find_last_of(" *") + 1);
  }
  const Lock lock(machine().mutex);
  return machine().signatures[kernel] = signature;
}

}  // namespace detail
}  // namespace emulator
