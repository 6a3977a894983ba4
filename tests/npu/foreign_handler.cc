// Someone else's FFI handler, which knows nothing of jax_aclnn. It enqueues copies on the stream.
#include <string>

#include "emulator/acl.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Moves blocks of 64 bytes: out[i] = x[order[i]] in memory order, by way of scratch memory.
ffi::Error Pick(aclrtStream stream, ffi::ScratchAllocator scratch, ffi::Buffer<ffi::F32> x,
                ffi::ResultBuffer<ffi::F32> out, ffi::Span<const int32_t> order,
                std::string_view complaint, ffi::Dictionary options) {
  if (!complaint.empty()) {
    const std::string level = std::to_string(*options.get<uint8_t>("level"));
    return ffi::Error::InvalidArgument(std::string(complaint) + " at level " + level);
  }
  const size_t bytes = out->size_bytes();
  const auto memory = scratch.Allocate(bytes, 256);
  if (!memory) return ffi::Error(ffi::ErrorCode::kResourceExhausted, "no scratch memory");
  float* const spare = static_cast<float*>(*memory);
  for (size_t i = 0; i < order.size(); ++i) {
    aclrtMemcpyAsync(spare + 16 * i, 64, x.typed_data() + 16 * order[i], 64, ACL_MEMCPY_DEVICE_TO_DEVICE, stream);
  }
  aclrtMemcpyAsync(out->typed_data(), bytes, spare, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, stream);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(PickHandler, Pick,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<aclrtStream>>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<ffi::Span<const int32_t>>("order")
                                  .Attr<std::string_view>("complaint")
                                  .Attr<ffi::Dictionary>("options"));
