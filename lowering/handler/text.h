#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jax_aclnn {

// Calls `visit` on each piece, empty ones included. Empty text has no pieces.
template <typename Visit>
void ForEachPiece(std::string_view text, char separator, Visit visit) {
  if (text.empty()) return;
  for (size_t end; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
    visit(text.substr(0, end));
  }
  visit(text);
}

template <typename Items, typename Format>
std::string Join(const Items& items, std::string_view separator, Format format) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += format(item);
    first = false;
  }
  return text;
}

inline std::string Join(const std::vector<std::string>& items, std::string_view separator) {
  return Join(items, separator, [](const std::string& item) { return item; });
}

// Nothing unless all of `text` is a number that fits.
template <typename Integer>
std::optional<Integer> ParseInteger(std::string_view text, int base = 10) {
  Integer value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value, base);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

inline bool StartsWith(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

// Empty when the variable is unset.
std::string Environment(const char* name);

// Valid UTF-8 with no control character but newline; any other byte becomes \xNN.
std::string Printable(std::string_view text);
// In quotes, and cut short if long.
std::string Quoted(std::string_view text);
std::string JsonString(std::string_view text);
std::string FormatShape(const std::vector<int64_t>& shape);

}  // namespace jax_aclnn
