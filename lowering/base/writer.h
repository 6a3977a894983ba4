// Writes what Reader reads.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace jax_aclnn {

struct Writer {
  Writer& Word(int64_t value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  Writer& Text(std::string_view text) {
    Word(text.size()).bytes += text;
    return *this;
  }

  std::string bytes;
};

}  // namespace jax_aclnn
