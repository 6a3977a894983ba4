// Phase 1: reading a kernel's arguments into an executor.
#include <algorithm>
#include <sstream>

#include "emulator/machine.h"

namespace emulator {
namespace {

const Descriptor& use(Executor& executor, Handle handle, Kind kind, const char* name) {
  if (!handle) refuse(std::string(name) + " is NULL", kParamNull);
  const Descriptor& descriptor = find_live(machine().descriptors, handle, kind, kParamInvalid);
  executor.descriptors.emplace_back(handle, kind);
  return descriptor;
}

Tensor touch(Executor& executor, Tensor tensor, bool written) {
  if (!tensor.empty()) executor.ranges.push_back({tensor.address, extent(tensor), written});
  // Poison would also hit the gaps in a strided output; naming it as an input too spares it.
  if (written && !tensor.strides.empty()) return touch(executor, std::move(tensor), false);
  return tensor;
}

template <class Member, class Opaque>
std::vector<Member> read_members(Plan& plan, const Descriptor& list, const char* name,
                                 Member (Plan::*read)(const Opaque*, const char*)) {
  std::vector<Member> members;
  for (Handle member : list.members) {
    const std::string label = name + ("[" + std::to_string(members.size()) + "]");
    members.push_back((plan.*read)(static_cast<const Opaque*>(member), label.c_str()));
  }
  return members;
}

}  // namespace

Tensor Plan::unused(const aclTensor* handle, const char* name) {
  Tensor tensor = use(executor_, handle, Kind::kTensor, name).tensor;
  tensor.name = name;
  for (int64_t length : tensor.shape) {
    if (length < 0) refuse(tensor.name + " has shape " + to_string(tensor.shape));
  }
  return tensor;
}

Tensor Plan::input(const aclTensor* tensor, const char* name) {
  return touch(executor_, unused(tensor, name), false);
}

Tensor Plan::output(const aclTensor* tensor, const char* name) {
  return touch(executor_, unused(tensor, name), true);
}

Tensor Plan::optional_input(const aclTensor* tensor, const char* name) {
  return tensor ? input(tensor, name) : Tensor();
}

Tensor Plan::optional_output(const aclTensor* tensor, const char* name) {
  return tensor ? output(tensor, name) : Tensor();
}

TensorList Plan::inputs(const aclTensorList* list, const char* name) {
  return read_members(*this, use(executor_, list, Kind::kTensorList, name), name, &Plan::input);
}

TensorList Plan::outputs(const aclTensorList* list, const char* name) {
  return read_members(*this, use(executor_, list, Kind::kTensorList, name), name, &Plan::output);
}

Scalar Plan::scalar(const aclScalar* scalar, const char* name) {
  return use(executor_, scalar, Kind::kScalar, name).scalar;
}

std::vector<Scalar> Plan::scalars(const aclScalarList* list, const char* name) {
  return read_members(*this, use(executor_, list, Kind::kScalarList, name), name, &Plan::scalar);
}

std::vector<int64_t> Plan::ints(const aclIntArray* array, const char* name) {
  return use(executor_, array, Kind::kIntArray, name).numbers;
}

std::vector<bool> Plan::bools(const aclBoolArray* array, const char* name) {
  const auto& numbers = use(executor_, array, Kind::kBoolArray, name).numbers;
  return std::vector<bool>(numbers.begin(), numbers.end());
}

Chip Plan::chip() const { return machine().chip; }

bool Plan::on(std::initializer_list<Chip> chips) const {
  return std::find(chips.begin(), chips.end(), chip()) != chips.end();
}

void Plan::missing_on(std::initializer_list<Chip> chips) { executor_.missing |= on(chips); }

void Plan::check_floats(Tensors tensors, Dtypes also) const {
  const bool has_bfloat16 = on({Chip::kA2, Chip::kA3, Chip::k950});
  for (const Tensor& tensor : tensors) {
    const aclDataType dtype = tensor.dtype;
    if (!tensor || dtype == ACL_FLOAT || dtype == ACL_FLOAT16) continue;
    if (dtype == ACL_BF16 && has_bfloat16) continue;
    if (std::find(also.begin(), also.end(), dtype) != also.end()) continue;
    refuse(tensor.name + " is " + dtype_name(dtype) + ", which the kernel does not take on " +
           machine().soc);
  }
}

void Plan::generated() { executor_.generated = true; }

void Plan::workspace(uint64_t bytes) { executor_.launch.workspace_bytes += round_up(bytes, 512); }

void Plan::run(std::function<void()> work) { executor_.work = std::move(work); }

aclnnStatus detail::Phase1::operator()(const std::function<void(Plan&)>& body) const {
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
    Plan plan(made);
    with_default_float_mode([&] { body(plan); });
    if (made.missing) {
      refuse(std::string("no kernel binary was found for ") + m.soc,
             made.generated ? kKernelNotFound : kInnerNull);
    }
    *workspace_size = made.launch.workspace_bytes;
    *executor = static_cast<aclOpExecutor*>(new_handle(Kind::kExecutor));
    m.executors.emplace(*executor, std::move(made));
  });
}

bool detail::register_kernel(const char* kernel, std::initializer_list<const char*> types,
                             const char* parameters) {
  const Lock lock(machine().mutex);
  auto& signature = machine().signatures[kernel];
  signature.clear();
  std::istringstream list(parameters);
  for (std::string parameter; std::getline(list, parameter, ',');) {
    const std::string name = parameter.substr(parameter.find_last_of(" *") + 1);
    signature.emplace_back(types.begin()[signature.size()], name);
  }
  return true;
}

}  // namespace emulator
