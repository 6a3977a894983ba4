#include "ffi/arguments.h"

#include <locale.h>
#include <stdlib.h>

#include <algorithm>

#include "base/text.h"
#include "cann/error.h"

namespace jax_aclnn {
namespace {

[[noreturn]] void Reject(std::string problem) {
  throw Error(Error::kMalformed, std::move(problem));
}

// Removes and returns the text before `separator`, and removes the separator.
std::string_view TakeUntil(std::string_view& text, char separator) {
  const size_t end = text.find(separator);
  if (end == text.npos) Reject(std::string("expected '") + separator + "' in " + Quoted(text));
  const std::string_view head = text.substr(0, end);
  text.remove_prefix(end + 1);
  return head;
}

template <typename T>
T Integer(std::string_view text) {
  if (const auto value = ParseInteger<T>(text)) return *value;
  Reject(Quoted(text) + " is not an integer that fits its type");
}

bool Boolean(std::string_view text) {
  if (text != "0" && text != "1") Reject(Quoted(text) + " is not 0 or 1");
  return text == "1";
}

// std::from_chars reads floats only from GCC 11 on, which many Ascend hosts lack. A float is read
// directly, because narrowing a double on one of XLA's threads would flush a subnormal to zero.
template <typename T>
T Real(std::string_view text) {
  static const locale_t c_locale = newlocale(LC_ALL_MASK, "C", nullptr);
  const bool decimal = !text.empty() && text.find_first_not_of("0123456789.e-") == text.npos;
  if (decimal || text == "inf" || text == "-inf" || text == "nan") {
    const std::string terminated(text);
    char* end = nullptr;
    T value;
    if constexpr (std::is_same_v<T, float>) {
      value = strtof_l(terminated.c_str(), &end, c_locale);
    } else {
      value = strtod_l(terminated.c_str(), &end, c_locale);
    }
    if (*end == '\0') return value;
  }
  Reject(Quoted(text) + " is not a number");
}

std::string PercentDecoded(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      bytes += text[i];
      continue;
    }
    const auto byte = ParseInteger<uint8_t>(text.substr(i + 1, 2), 16);
    if (!byte || i + 2 >= text.size()) Reject("'%' is not followed by two hexadecimal digits");
    bytes += static_cast<char>(*byte);
    i += 2;
  }
  if (bytes.find('\0') != bytes.npos) Reject("a C string cannot hold a zero byte");
  return bytes;
}

template <typename T>
Scalar Literal(const Dtype& dtype, T value) {
  return Scalar(dtype, &value);
}

template <typename Parse>
auto List(std::string_view text, Parse parse) {
  std::vector<decltype(parse(text))> members;
  ForEachPiece(text, '+', [&](std::string_view member) { members.push_back(parse(member)); });
  return members;
}

int64_t Product(const int64_t* dims, size_t count, int64_t product = 1) {
  if (std::count(dims, dims + count, 0)) return 0;
  for (size_t i = 0; i < count; ++i) {
    if (__builtin_mul_overflow(product, dims[i], &product)) Reject("its size overflows 64 bits");
  }
  return product;
}

class Parser {
 public:
  Parser(Call& call, bool launches) : call_(call), launches_(launches) {}

  Argument ParseEntry(std::string_view text) {
    const std::string_view name = TakeUntil(text, ':');
    if (!IsIdentifier(name)) Reject(Quoted(name) + " is not a parameter's name");
    const std::string_view type = TakeUntil(text, '=');
    Argument argument{std::string(name), ParseValue(type, text)};
    if (skipped_a_scalar_ && device_scalar.empty()) device_scalar = name;
    return argument;
  }

  std::string device_scalar;

 private:
  Argument::Value ParseValue(std::string_view type, std::string_view text) {
    if (type == "i64") return Integer<int64_t>(text);
    if (type == "i32" || type == "dtype") return int64_t{Integer<int32_t>(text)};
    if (type == "i8") return int64_t{Integer<int8_t>(text)};
    if (type == "u64") return Integer<uint64_t>(text);
    if (type == "bool") return int64_t{Boolean(text)};
    if (type == "f32") return Real<float>(text);
    if (type == "f64") return Real<double>(text);

    const auto unless_null = [&](auto parse) {
      return text == "null" ? Argument::Value(nullptr) : Argument::Value(parse(text));
    };
    const auto list_of = [&](auto parse) {
      return unless_null([&](std::string_view members) { return List(members, parse); });
    };
    const auto tensor = [this](std::string_view member) { return ParseTensor(member); };
    const auto scalar = [this](std::string_view member) { return ParseScalar(member); };
    if (type == "tensor") return unless_null(tensor);
    if (type == "scalar") return unless_null(scalar);
    if (type == "str") return unless_null(PercentDecoded);
    if (type == "ints") return list_of(Integer<int64_t>);
    if (type == "bools") return list_of(Boolean);
    if (type != "tensors" && type != "scalars") Reject(Quoted(type) + " is not a parameter type");
    if (text.empty()) Reject("the list has no members");
    return type == "tensors" ? list_of(tensor) : list_of(scalar);
  }

  Tensor ParseTensor(std::string_view text) {
    Tensor tensor = ParseView(text);
    Array& array = call_.arrays[tensor.buffer];
    const size_t bytes = Product(tensor.shape.data(), tensor.shape.size(), array.dtype->bytes);
    array.viewed_bytes = std::max(array.viewed_bytes, bytes);
    ++array.tensor_count;
    return tensor;
  }

  Scalar ParseScalar(std::string_view text) {
    if (text.find(':') == text.npos) {
      const Tensor view = ParseView(text);
      if (view.access == Tensor::kWrite) Reject("a result cannot be a scalar");
      RequireFirstElement(view.shape.data(), view.shape.size());
      skipped_a_scalar_ |= !call_.arrays_on_host;
      constexpr unsigned char kUnread[sizeof(Scalar::bytes)] = {};
      const bool readable = launches_ && call_.arrays_on_host;
      return Scalar(*view.dtype, readable ? call_.arrays[view.buffer].data : kUnread);
    }
    const std::string_view type = TakeUntil(text, ':');
    if (type == "f32") return Literal(kFloat32, Real<float>(text));
    if (type == "f64") return Literal(kFloat64, Real<double>(text));
    if (type == "i64") return Literal(kInt64, Integer<int64_t>(text));
    if (type == "bool") return Literal(kBool, Boolean(text));
    Reject(Quoted(type) + " is not a scalar type");
  }

  // The whole of the array that `name` stands for.
  Tensor FindArray(std::string_view name) const {
    const bool is_result = StartsWith(name, "out");
    if (!is_result && !StartsWith(name, "in")) Reject(Quoted(name) + " is not a buffer");
    const size_t first = is_result ? call_.operand_count : 0;
    const size_t count = is_result ? call_.arrays.size() - first : call_.operand_count;
    const size_t index = Integer<size_t>(name.substr(is_result ? 3 : 2));
    if (index >= count) {
      Reject("there is no " + std::string(name) + " among the call's " + std::to_string(count) +
             (is_result ? " results" : " operands"));
    }
    const Array& array = call_.arrays[first + index];
    return {first + index,
            is_result ? Tensor::kWrite : Tensor::kRead,
            array.dtype,
            {array.dims, array.dims + array.rank}};
  }

  Tensor ParseView(std::string_view text) const {
    if (text.find('(') == text.npos) return FindArray(text);
    Tensor view = FindArray(TakeUntil(text, '('));
    const std::vector<int64_t> dims = std::exchange(view.shape, {});
    const size_t skip = Integer<size_t>(TakeUntil(text, ';'));
    const std::string_view counts = TakeUntil(text, ')');
    if (!text.empty()) Reject(Quoted(text) + " follows the view");
    if (skip > 0 && view.access == Tensor::kWrite) Reject("a result's view cannot skip axes");

    const auto misfit = [&] { Reject("the view does not fit shape " + FormatShape(dims)); };
    const int64_t* axis = dims.data();
    const int64_t* const end = axis + dims.size();
    const auto take_axes = [&](size_t count) {
      if (count > static_cast<size_t>(end - axis)) misfit();
      return std::exchange(axis, axis + count);
    };
    RequireFirstElement(take_axes(skip), skip);
    ForEachPiece(counts, ',', [&](std::string_view digits) {
      const size_t count = Integer<size_t>(digits);
      view.shape.push_back(Product(take_axes(count), count));
    });
    if (std::count(axis, end, 1) != end - axis) misfit();
    return view;
  }

  void RequireFirstElement(const int64_t* dims, size_t count) const {
    if (launches_ && std::count(dims, dims + count, 0)) Reject("it indexes an axis of size 0");
  }

  Call& call_;
  const bool launches_;
  bool skipped_a_scalar_ = false;
};

}  // namespace

bool IsIdentifier(std::string_view text) {
  return !text.empty() && std::all_of(text.begin(), text.end(), [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
  });
}

std::string ParseArguments(Call& call, bool launches) {
  const std::string_view text = call.attributes.arguments;
  if (text.empty()) Reject("it has no arguments");
  const size_t count = std::count(text.begin(), text.end(), ' ') + 1;
  if (count > Launch::kMaxArguments) {
    Reject("it has " + std::to_string(count) + " arguments, and the most that can be passed is " +
           std::to_string(Launch::kMaxArguments));
  }
  Parser parser(call, launches);
  std::vector<Argument> arguments;
  arguments.reserve(count);
  ForEachPiece(text, ' ', [&](std::string_view entry) {
    try {
      arguments.push_back(parser.ParseEntry(entry));
    } catch (const Error& error) {
      Reject("in argument " + Quoted(entry) + ", " + error.problem);
    }
  });
  call.launch.arguments = std::move(arguments);
  return parser.device_scalar;
}

}  // namespace jax_aclnn
