// Writes the JSON in which the handler and the emulator answer Python.
#pragma once

#include <chrono>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/text.h"

namespace jax_aclnn {

class Json {
 public:
  Json(std::nullptr_t) : text_("null") {}
  Json(bool value) : text_(value ? "true" : "false") {}
  template <typename Integer, typename = std::enable_if_t<std::is_integral_v<Integer>>>
  Json(Integer value) : text_(std::to_string(value)) {}
  Json(const char* value) : Json(std::string_view(value)) {}
  Json(const std::string& value) : Json(std::string_view(value)) {}
  Json(std::string_view value) : text_("\"") {
    for (const char c : Printable(value)) {
      if (c == '"' || c == '\\' || c == '\n') text_ += '\\';
      text_ += c == '\n' ? 'n' : c;
    }
    text_ += '"';
  }

  static Json StringOrNull(std::string_view text) { return text.empty() ? Json(nullptr) : text; }
  static Json Seconds(std::chrono::nanoseconds time) {
    Json json(time.count());
    json.text_ += "e-9";
    return json;
  }

  template <typename Items, typename Convert>
  static Json Array(const Items& items, Convert convert) {
    return Enclose('[', items, ']', [&](const auto& item) { return Json(convert(item)).text_; });
  }
  template <typename Items>
  static Json Array(const Items& items) {
    return Array(items, [](const auto& item) { return item; });
  }

  // From pairs of a name and a value.
  template <typename Pairs, typename Convert>
  static Json Object(const Pairs& pairs, Convert convert) {
    return Enclose('{', pairs, '}', [&](const auto& pair) {
      return Json(pair.first).text_ + ':' + Json(convert(pair.second)).text_;
    });
  }
  template <typename Pairs = std::initializer_list<std::pair<const char*, Json>>>
  static Json Object(const Pairs& pairs) {
    return Object(pairs, [](const auto& value) { return value; });
  }

  // For a C function to return. It lives until the thread's next call of this.
  const char* Keep() const {
    thread_local std::string kept;
    kept = text_;
    return kept.c_str();
  }

 private:
  template <typename Items, typename Format>
  static Json Enclose(char open, const Items& items, char close, Format format) {
    Json json(nullptr);
    json.text_.assign(1, open);
    for (const auto& item : items) json.text_ += (json.text_.size() > 1 ? "," : "") + format(item);
    json.text_ += close;
    return json;
  }

  std::string text_;
};

}  // namespace jax_aclnn
