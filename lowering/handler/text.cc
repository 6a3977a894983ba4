#include "handler/text.h"

#include <cstdlib>

namespace jax_aclnn {
namespace {

// The length of the printable character that starts `text`, or 0 if there is none.
size_t CharacterLength(std::string_view text) {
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

}  // namespace

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string Printable(std::string_view text) {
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

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 120;
  return '"' + std::string(text.substr(0, kLongest)) + (text.size() > kLongest ? "...\"" : "\"");
}

std::string JsonString(std::string_view text) {
  std::string result = "\"";
  for (const char c : Printable(text)) {
    if (c == '"' || c == '\\' || c == '\n') result += '\\';
    result += c == '\n' ? 'n' : c;
  }
  return result + '"';
}

std::string FormatShape(const std::vector<int64_t>& shape) {
  return '[' + Join(shape, ",", [](int64_t size) { return std::to_string(size); }) + ']';
}

}  // namespace jax_aclnn
