// Reads what jax_aclnn/_npu/plugin/serialize.py writes: 64-bit words, and strings or lists that
// start with their length.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace jax_aclnn {

// Braces evaluate their contents in order, so a record can be read in one expression.
class Reader {
 public:
  struct Malformed {};

  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  static void Require(bool condition) {
    if (!condition) throw Malformed();
  }

  std::string_view rest() const { return rest_; }
  std::string_view Take(size_t size) {
    Require(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <typename T>
  T Number() {
    T value;
    std::memcpy(&value, Take(sizeof value).data(), sizeof value);
    return value;
  }
  int64_t Word() { return Number<int64_t>(); }
  size_t Size() { return Number<size_t>(); }
  bool Flag() { return Word() != 0; }
  std::string Text() { return std::string(Take(Size())); }

  size_t Below(size_t limit) {
    const size_t value = Size();
    Require(value < limit);
    return value;
  }

  template <typename Read>
  std::vector<std::invoke_result_t<Read>> List(Read read) {
    std::vector<std::invoke_result_t<Read>> members;
    for (size_t count = Size(); count > 0; --count) members.push_back(read());
    return members;
  }
  std::vector<int64_t> Words() {
    return List([&] { return Word(); });
  }

 private:
  std::string_view rest_;
};

}  // namespace jax_aclnn
