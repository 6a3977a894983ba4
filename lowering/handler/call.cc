#include "handler/call.h"

#include <algorithm>

#include "handler/error.h"
#include "handler/parameters.h"
#include "handler/text.h"

namespace jax_aclnn {
namespace {

constexpr std::array<uint32_t, 256> kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t remainder = byte;
    for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1 ? 0xEDB88320 : 0);
    table[byte] = remainder;
  }
  return table;
}();

uint32_t Crc32(std::initializer_list<std::string_view> pieces) {
  uint32_t crc = ~0u;
  for (const std::string_view piece : pieces) {
    for (const uint8_t byte : piece) crc = crc >> 8 ^ kCrcTable[(crc ^ byte) & 0xFF];
  }
  return ~crc;
}

void CheckAttributes(const Attributes& attributes) {
  if (attributes.library != "cann" && attributes.library != "emulator") {
    throw Error(Error::kMalformed,
                "library is " + Quoted(attributes.library) + ", not \"cann\" or \"emulator\"");
  }
  if (!StartsWith(attributes.kernel, "aclnn") || !IsIdentifier(attributes.kernel)) {
    throw Error(Error::kMalformed, Quoted(attributes.kernel) + " is not an aclnn kernel's name");
  }
  if (attributes.checksum != Crc32({attributes.kernel, "\n", attributes.arguments})) {
    throw Error(Error::kMalformed, "the checksum does not match the kernel and its arguments");
  }
  if (attributes.device < -1) {
    throw Error(Error::kMalformed,
                "device is " + std::to_string(attributes.device) + ", not -1 or an NPU's index");
  }
}

bool IsEmpty(const Buffer& buffer) { return std::count(buffer.dims, buffer.dims + buffer.rank, 0); }

}  // namespace

bool Bind(Call& call) {
  CheckAttributes(call.attributes);
  const bool launches = !std::all_of(call.results.begin(), call.results.end(), IsEmpty);
  call.parameters = ParseParameters(call, launches);
  for (size_t i = 0; i < call.results.size(); ++i) {
    if (const size_t count = call.results[i].tensor_count; count != 1) {
      throw Error(Error::kMalformed, "result out" + std::to_string(i) + " is named " +
                                         std::to_string(count) + " times instead of once");
    }
  }
  return launches;
}

}  // namespace jax_aclnn
