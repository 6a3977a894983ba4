// Everything needed to write an emulated kernel, here or in a custom library that links this one:
//
//   ACLNN_KERNEL(aclnnSquare, const aclTensor* self, aclTensor* out) {
//     return ACLNN_PLAN([&](Plan& plan) {
//       const Tensor x = plan.input(self, "self"), y = plan.output(out, "out");
//       plan.check_floats({x, y});
//       check_shape(y, x.shape);
//       plan.run([=] { y.write(map(x, [](double v) { return v * v; })); });
//     });
//   }
//
// The outer lambda is phase 1: it sees shapes and dtypes, and a failed check ends it with a status.
// The inner one runs later, on the stream, so it must capture by value. Only it can touch data.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "emulator/acl.h"

#pragma GCC visibility push(default)
namespace emulator {

using Shape = std::vector<int64_t>;
using Dtypes = std::initializer_list<aclDataType>;

// A SoC name that is not recognised behaves as an A2.
enum class Chip { k910, kA2, kA3, k950, k310P, k310B };
enum Reduction : int64_t { kNone = 0, kMean = 1, kSum = 2 };

// Ends phase 1 with a status.
[[noreturn]] void refuse(const std::string& message, int status = kParamInvalid);
// Ends device work; the stream's next synchronisation reports it.
[[noreturn]] void device_fault(const std::string& message);

inline void require(bool condition, const char* message, int status = kParamInvalid) {
  if (!condition) refuse(message, status);
}

// Row-major elements. An index out of bounds is a device fault.
struct Values : std::vector<double> {
  using std::vector<double>::vector;
  double& operator[](int64_t index) { return data()[checked(index)]; }
  double operator[](int64_t index) const { return data()[checked(index)]; }
  int64_t count() const { return static_cast<int64_t>(size()); }

 private:
  int64_t checked(int64_t index) const {
    if (index < 0 || index >= count()) out_of_bounds(index);
    return index;
  }
  [[noreturn]] void out_of_bounds(int64_t index) const;
};

struct Tensor {
  std::string name;
  aclDataType dtype = ACL_DT_UNDEFINED;
  Shape shape;
  Shape strides;          // in elements; empty when dense
  uintptr_t address = 0;  // of the first element

  // False for an optional argument that was NULL.
  explicit operator bool() const { return dtype != ACL_DT_UNDEFINED; }
  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t size() const;
  bool empty() const { return size() == 0; }
  uint64_t bytes() const;

  Values read() const;
  Values read(const Shape& broadcast_to) const;
  std::vector<int64_t> read_integers() const;  // exact, even above 2^53
  // Rounds to `dtype` and fills the leading elements; more than size() is a device fault. Chips
  // without IEEE mode (910, 310P, 310B) store 0 for NaN and the largest finite value for infinity.
  void write(const Values& values) const;
};
using TensorList = std::vector<Tensor>;
using Tensors = std::initializer_list<std::reference_wrapper<const Tensor>>;

struct Scalar {
  aclDataType dtype = ACL_DT_UNDEFINED;
  double value = 0;
};

struct Executor;

// Phase 1 of one call. A NULL argument gives 161001; guard an optional one with `p ? ... : ...`.
class Plan {
 public:
  explicit Plan(Executor& executor) : executor_(executor) {}

  Tensor input(const aclTensor* tensor, const char* name);
  Tensor output(const aclTensor* tensor, const char* name);  // poisoned unless it is also an input
  Tensor optional_input(const aclTensor* tensor, const char* name);
  Tensor optional_output(const aclTensor* tensor, const char* name);
  Tensor unused(const aclTensor* tensor, const char* name);  // its memory is never touched
  TensorList inputs(const aclTensorList* list, const char* name);
  TensorList outputs(const aclTensorList* list, const char* name);
  Scalar scalar(const aclScalar* scalar, const char* name);
  std::vector<Scalar> scalars(const aclScalarList* list, const char* name);
  std::vector<int64_t> ints(const aclIntArray* array, const char* name);
  std::vector<bool> bools(const aclBoolArray* array, const char* name);

  Chip chip() const;
  bool on(std::initializer_list<Chip> chips) const;
  // On these chips the kernel's binary is not found, once its arguments have passed their checks.
  void missing_on(std::initializer_list<Chip> chips);
  // float32 and float16, bfloat16 where the chip has it, and `also`. Absent tensors pass.
  void check_floats(Tensors tensors, Dtypes also = {}) const;
  // Marks a generated kernel, as the foreach ones are, rather than a composite one.
  void generated();

  // Adds to the workspace that phase 2 demands.
  void workspace(uint64_t bytes);
  // Without this call, phase 2 succeeds and writes nothing.
  void run(std::function<void()> work);

 private:
  Executor& executor_;
};

// Checks. Each refuses with 161002.
void check_dtype(const Tensor& tensor, Dtypes allowed);
void check_same_dtype(Tensors tensors);
void check_takes_floats(const Tensor& output);  // any floating or complex dtype
void check_shape(const Tensor& tensor, const Shape& expected);
void check_rank(const Tensor& tensor, int64_t least, int64_t most);
void check_max_rank(Tensors tensors, int64_t most = 8);
void check_one_element(const Tensor& tensor);
void check_reduction(int64_t reduction);
Shape broadcast(Tensors tensors);
int64_t check_axis(const Tensor& tensor, int64_t axis);  // returns it, counted from the front

// Dtypes.
const char* dtype_name(aclDataType dtype);
uint64_t dtype_size(aclDataType dtype);  // 0 for one that the emulator does not know
aclDataType promote(Tensors floats);     // equal dtypes stay; any mix gives float32
double round_to(aclDataType dtype, double value);
Values round_to(aclDataType dtype, Values values);
inline double f32(double value) { return static_cast<float>(value); }

// Arithmetic. `map` broadcasts its tensors against each other.
int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);
Values map(const Tensor& a, const std::function<double(double)>& f);
Values map(const Tensor& a, const Tensor& b, const std::function<double(double, double)>& f);
Values map(const Tensor& a, const Tensor& b, const Tensor& c,
           const std::function<double(double, double, double)>& f);
double sum(const Values& values);                 // as float32 holds it
Values reduce(Values losses, int64_t reduction);  // the mean of nothing is NaN

// A shape seen as [outer, length, inner] around one axis. Rank 0 counts as one element.
struct Axis {
  Axis(const Shape& shape, int64_t axis);
  int64_t lanes() const { return outer * inner; }
  int64_t index(int64_t lane, int64_t position) const {
    return (lane / inner * length + position) * inner + lane % inner;
  }
  int64_t outer = 1, length = 1, inner = 1;
};

// The foreach framework's checks on lists of equal length. Returns how many leading members the
// kernel really processes: A2 and A3 stop at 50.
size_t check_foreach(Plan& plan, const std::vector<TensorList>& lists, Dtypes also = {});
// A whole elementwise foreach kernel: f(one element from each input list, the member's index).
void foreach_map(Plan& plan, std::vector<TensorList> inputs, TensorList outputs,
                 std::function<double(const Values&, size_t)> f, Dtypes also = {});
void foreach_unary(Plan& plan, const aclTensorList* x, const aclTensorList* out,
                   double (*f)(double), Dtypes also = {});

namespace detail {

struct Phase1 {
  const char* function;
  uint64_t* workspace_size;
  aclOpExecutor** executor;
  aclnnStatus operator()(const std::function<void(Plan&)>& body) const;
};

aclnnStatus phase2(const char* kernel, void* workspace, uint64_t workspace_size,
                   aclOpExecutor* executor, aclrtStream stream);

bool register_kernel(const char* kernel, std::initializer_list<const char*> types,
                     const char* parameters);

// Left undefined, so that a parameter type that CANN never uses does not compile.
template <class T>
struct TypeName;
#define ACLNN_TYPE_NAME(type)                   \
  template <>                                   \
  struct TypeName<type> {                       \
    static constexpr const char* value = #type; \
  };
#define ACLNN_POINTER_NAMES(type) ACLNN_TYPE_NAME(type*) ACLNN_TYPE_NAME(const type*)
ACLNN_POINTER_NAMES(aclTensor)
ACLNN_POINTER_NAMES(aclTensorList)
ACLNN_POINTER_NAMES(aclScalar)
ACLNN_POINTER_NAMES(aclScalarList)
ACLNN_POINTER_NAMES(aclIntArray)
ACLNN_POINTER_NAMES(aclBoolArray)
ACLNN_POINTER_NAMES(char)
ACLNN_TYPE_NAME(aclDataType)
ACLNN_TYPE_NAME(bool)
ACLNN_TYPE_NAME(int8_t)
ACLNN_TYPE_NAME(int32_t)
ACLNN_TYPE_NAME(int64_t)
ACLNN_TYPE_NAME(uint64_t)
ACLNN_TYPE_NAME(float)
ACLNN_TYPE_NAME(double)
ACLNN_TYPE_NAME(uint64_t*)
ACLNN_TYPE_NAME(aclOpExecutor**)
#undef ACLNN_POINTER_NAMES
#undef ACLNN_TYPE_NAME

template <class... Parameters>
bool register_kernel(const char* kernel, aclnnStatus (*)(Parameters...), const char* parameters) {
  return register_kernel(kernel, {TypeName<Parameters>::value...}, parameters);
}

}  // namespace detail
}  // namespace emulator
#pragma GCC visibility pop

#define ACLNN_EXPORT extern "C" __attribute__((visibility("default"))) aclnnStatus

// Defines phase 2, and opens the definition of phase 1 with these leading parameters.
#define ACLNN_KERNEL(name, ...)                                                           \
  ACLNN_EXPORT name##GetWorkspaceSize(__VA_ARGS__, uint64_t*, aclOpExecutor**);           \
  ACLNN_EXPORT name(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,     \
                    aclrtStream stream) {                                                 \
    return ::emulator::detail::phase2(#name, workspace, workspaceSize, executor, stream); \
  }                                                                                       \
  [[maybe_unused]] static const bool name##Registered =                                   \
      ::emulator::detail::register_kernel(#name, name##GetWorkspaceSize, #__VA_ARGS__);   \
  ACLNN_EXPORT name##GetWorkspaceSize(__VA_ARGS__, uint64_t* workspaceSize,               \
                                      aclOpExecutor** executor)

#define ACLNN_PLAN (::emulator::detail::Phase1{__func__, workspaceSize, executor})
