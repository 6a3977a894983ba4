#include "ffi/call.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/text.h"
#include "cann/error.h"
#include "ffi/arguments.h"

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

bool IsEmpty(const Array& array) { return std::count(array.dims, array.dims + array.rank, 0); }

// Never destroyed, because XLA's threads may outlive static destructors.
auto& image_kernels = *new std::set<std::string, std::less<>>;
std::mutex image_kernels_mutex;

bool TakesImages(std::string_view kernel) {
  std::lock_guard lock(image_kernels_mutex);
  return image_kernels.count(kernel);
}

}  // namespace

void NoteThatItTakesImages(std::string_view kernel) {
  std::lock_guard lock(image_kernels_mutex);
  image_kernels.emplace(kernel);
}

bool DecodeLaunch(Call& call) {
  CheckAttributes(call.attributes);
  call.launch.deterministic = call.attributes.deterministic;
  call.launch.chips = call.attributes.chips;
  call.launch.takes_images = TakesImages(call.attributes.kernel);
  const auto results = call.arrays.begin() + call.operand_count;
  const bool launches = !std::all_of(results, call.arrays.end(), IsEmpty);
  const std::string device_scalar = ParseArguments(call, launches);
  for (auto result = results; result != call.arrays.end(); ++result) {
    if (result->tensor_count == 1) continue;
    throw Error(Error::kMalformed, "result out" + std::to_string(result - results) + " is named " +
                                       std::to_string(result->tensor_count) +
                                       " times instead of once");
  }
  if (launches && !device_scalar.empty()) {
    throw Error(Error::kRefused,
                "the scalar " + device_scalar +
                    " is in device memory, and CANN needs it on the host. On the npu platform "
                    "the handler never copies to the host or waits",
                "Pass it as a Python number (static_argnames under jit), or run this operator "
                "under jax_aclnn.backend(\"xla\").");
  }
  return launches;
}

}  // namespace jax_aclnn
