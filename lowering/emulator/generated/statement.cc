#include "emulator/generated/statement.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <stdexcept>

namespace emulator::generated {
namespace {

std::optional<Element> element_named(std::string_view name) {
  const auto found = std::find(std::begin(kElementNames), std::end(kElementNames), name);
  if (found == std::end(kElementNames)) return std::nullopt;
  return static_cast<Element>(found - kElementNames);
}

bool is_in_word(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) ||
         std::string_view("%@._-+?").find(c) != std::string_view::npos;
}

// From just after `tensor<` or `memref<`. A memref's layout is skipped.
std::optional<Type> take_shaped_type(Type::Kind kind, std::string_view& rest) {
  std::string_view inside = rest.substr(0, rest.find_first_of(",>"));
  for (int depth = 1; depth > 0 && !rest.empty(); rest.remove_prefix(1)) {
    depth += (rest[0] == '<') - (rest[0] == '>');
  }
  std::vector<int64_t> shape;
  for (size_t x; !element_named(inside) && (x = inside.find('x')) != inside.npos;) {
    shape.push_back(inside[0] == '?' ? Type::kDynamic : std::stoi(std::string(inside)));
    inside.remove_prefix(x + 1);
  }
  const std::optional<Element> element = element_named(inside);
  return element ? std::optional(Type{kind, *element, shape}) : std::nullopt;
}

}  // namespace

int bit_width(Element element) {
  constexpr int kWidths[] = {1, 8, 16, 32, 64, 64, 16, 16, 32};
  return kWidths[static_cast<int>(element)];
}

int64_t Type::size() const {
  int64_t product = 1;
  for (const int64_t each : shape) product *= each;
  return product;
}

Statement::Statement(std::string_view line) : text(line) {
  bool is_in_list = false;
  for (std::string_view rest = line; !rest.empty();) {
    const size_t length = std::find_if_not(rest.begin(), rest.end(), is_in_word) - rest.begin();
    const std::string_view word = rest.substr(0, std::max<size_t>(length, 1));
    rest.remove_prefix(word.size());
    if (word == "[" || word == "]") {
      if ((is_in_list = word == "[")) lists.emplace_back();
    } else if (word == "=" && name.empty()) {
      results.swap(operands);
    } else if (length == 0 && word != "}") {
      continue;
    } else if (is_in_list) {
      lists.back().push_back(word);
    } else if (word[0] == '%') {
      operands.push_back(word);
    } else if ((word == "tensor" || word == "memref") && !rest.empty()) {
      rest.remove_prefix(1);
      const auto type = take_shaped_type(word == "tensor" ? Type::kTensor : Type::kMemref, rest);
      require(type.has_value(), "it has an unknown type");
      types.push_back(*type);
    } else if (const auto element = element_named(word)) {
      types.push_back({Type::kScalar, *element});
    } else if (name.empty()) {
      name = word;
    } else {
      words.push_back(word);
    }
  }
}

void Statement::require(bool holds, const char* problem) const {
  if (!holds) throw std::runtime_error(problem + (": " + std::string(text)));
}

}  // namespace emulator::generated
