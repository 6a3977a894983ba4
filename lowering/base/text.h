// Small string helpers.
#pragma once

#include <charconv>
#include <cstdint>
#include <cstdlib>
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
inline std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The length of the printable character that starts `text`, or 0 if there is none.
inline size_t CharacterLength(std::string_view text) {
  const uint8_t lead = text[0];
  if (lead < 0x80) return (lead >= ' ' && lead != 0x7F) || lead == '\n';
  if (lead < 0xC0 || lead >= 0xF8) return 0;
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (text.size() < length) return 0;
  uint32_t code = lead & (0x7F >> length);
  for (const uint8_t byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code >= kSmallest[length] && code <= 0x10FFFF && !surrogate ? length : 0;
}

// Valid UTF-8 with no control character but newline; any other byte becomes \xNN.
inline std::string Printable(std::string_view text) {
  constexpr char kDigits[] = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    if (const size_t length = CharacterLength(text)) {
      result += text.substr(0, length);
      text.remove_prefix(length);
    } else {
      const uint8_t byte = text[0];
      result += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
      text.remove_prefix(1);
    }
  }
  return result;
}

// In quotes, and cut short if long.
inline std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 120;
  return '"' + std::string(text.substr(0, kLongest)) + (text.size() > kLongest ? "...\"" : "\"");
}

inline std::string FormatShape(const std::vector<int64_t>& shape) {
  return '[' + Join(shape, ",", [](int64_t size) { return std::to_string(size); }) + ']';
}

}  // namespace jax_aclnn
