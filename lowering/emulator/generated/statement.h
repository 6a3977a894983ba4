// One line of MLIR, split into the parts that the interpreter looks at.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace emulator::generated {

enum class Element { kI1, kI8, kI16, kI32, kI64, kIndex, kF16, kBf16, kF32 };
inline constexpr const char* kElementNames[] = {"i1",    "i8",  "i16",  "i32", "i64",
                                                "index", "f16", "bf16", "f32"};
int bit_width(Element element);
inline bool is_float(Element element) { return element >= Element::kF16; }

struct Type {
  enum Kind { kScalar, kTensor, kMemref };
  static constexpr int64_t kDynamic = -1;

  bool operator==(const Type& other) const {
    return kind == other.kind && element == other.element && shape == other.shape;
  }
  int64_t size() const;

  Kind kind;
  Element element;
  std::vector<int64_t> shape = {};
};

struct Statement {
  explicit Statement(std::string_view line);
  // Refuses the kernel unless `holds`.
  void require(bool holds, const char* problem) const;

  std::string_view text, name;
  std::vector<std::string_view> results;
  std::vector<std::string_view> operands;            // The values outside square brackets.
  std::vector<std::vector<std::string_view>> lists;  // What stands in each pair of them.
  std::vector<std::string_view> words;               // Keywords and numbers.
  std::vector<Type> types;
};

}  // namespace emulator::generated
