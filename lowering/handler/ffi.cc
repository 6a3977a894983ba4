// The boundary with XLA: decodes a call frame, and turns every exception into an FFI error.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <shared_mutex>

#include "handler/explain.h"
#include "handler/exports.h"
#include "handler/runtime.h"
#include "handler/text.h"
#include "handler/trace.h"

namespace jax_aclnn {
namespace {

namespace ffi = xla::ffi;

template <typename T>
T Attribute(const ffi::Dictionary& dictionary, std::string_view name) {
  const auto value = dictionary.get<T>(name);
  if (value.has_value()) return *value;
  throw Error(Error::kMalformed,
              "attribute " + Quoted(name) +
                  (dictionary.contains(name) ? " has the wrong type" : " is missing"));
}

void DecodeAttributes(const ffi::Dictionary& dictionary, Attributes& attributes) {
  // First, because another version may have other attributes.
  if (const auto version = Attribute<int64_t>(dictionary, "version"); version != kFormatVersion) {
    throw Error(Error::kMalformed, "it has format version " + std::to_string(version) +
                                       ", and this handler reads version " +
                                       std::to_string(kFormatVersion));
  }
  attributes.kernel = Attribute<std::string_view>(dictionary, "kernel");
  attributes.library = Attribute<std::string_view>(dictionary, "library");
  attributes.arguments = Attribute<std::string_view>(dictionary, "arguments");
  attributes.checksum = Attribute<int64_t>(dictionary, "checksum");
  attributes.chips = Attribute<std::string_view>(dictionary, "chips");
  attributes.device = Attribute<int64_t>(dictionary, "device");
  attributes.deterministic = Attribute<bool>(dictionary, "deterministic");

  constexpr std::array<std::string_view, 8> kNames = {
      "version", "kernel", "library", "arguments", "checksum", "chips", "device", "deterministic"};
  if (dictionary.size() == kNames.size()) return;
  for (const std::string_view name : dictionary) {
    if (std::find(kNames.begin(), kNames.end(), name) == kNames.end()) {
      throw Error(Error::kMalformed, "attribute " + Quoted(name) + " is unknown");
    }
  }
}

Buffer DecodeBuffer(const ffi::AnyBuffer& source, bool is_result, size_t index) {
  const Dtype* dtype = FindDtype(static_cast<XLA_FFI_DataType>(source.element_type()));
  if (!dtype) {
    throw Error(Error::kRefused,
                (is_result ? "result " : "operand ") + std::to_string(index) +
                    " has a dtype that cannot be passed to CANN (XLA's element type " +
                    std::to_string(static_cast<int>(source.element_type())) + ")",
                "Use one of " + Join(kDtypes, ", ", [](const Dtype& d) { return d.name; }) + '.');
  }
  const auto dims = source.dimensions();
  return {dtype, dims.begin(), dims.size(), source.untyped_data(), is_result};
}

void DecodeBuffers(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
                   Call& call) {
  call.operands.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    call.operands.push_back(DecodeBuffer(operands.get<ffi::AnyBuffer>(i).value(), false, i));
  }
  call.results.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    call.results.push_back(DecodeBuffer(*results.get<ffi::AnyBuffer>(i).value(), true, i));
  }
}

ffi::ErrorCode CodeOf(const Error& error) {
  if (error.kind == Error::kMalformed) return ffi::ErrorCode::kInvalidArgument;
  if (error.kind != Error::kCann) return ffi::ErrorCode::kFailedPrecondition;
  return error.status == acl::kOutOfMemory ? ffi::ErrorCode::kResourceExhausted
                                           : ffi::ErrorCode::kInternal;
}

template <typename Run>
ffi::Error Handle(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
                  const ffi::Dictionary& attributes, Run run) {
  Call call;
  std::string unexpected = "of unknown type";
  try {
    DecodeAttributes(attributes, call.attributes);
    DecodeBuffers(operands, results, call);
    if (!Bind(call)) return ffi::Error::Success();
    Runtime& runtime = Runtime::Get(call.attributes.library);
    std::shared_lock lock(runtime.in_use);
    const auto start = std::chrono::steady_clock::now();
    RecordLaunch(call, run(runtime, call), start);
    return ffi::Error::Success();
  } catch (const Error& error) {
    return ffi::Error(CodeOf(error), Explain(error, call));
  } catch (const std::exception& error) {
    unexpected = Quoted(error.what());
  } catch (...) {
  }
  return ffi::Error::Internal(
      Explain(Error(Error::kRefused, "a C++ exception " + unexpected + " stopped the call"), call));
}

ffi::Error HostCall(ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary attributes, int32_t ordinal) {
  return Handle(operands, results, attributes,
                [&](Runtime& runtime, Call& call) { return RunFromHost(runtime, call, ordinal); });
}

ffi::Error StreamCall(ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes, int32_t ordinal, acl::Stream stream) {
  return Handle(operands, results, attributes, [&](Runtime& runtime, Call& call) {
    return RunOnStream(runtime, call, ordinal, stream);
  });
}

auto Binding() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().Ctx<ffi::DeviceOrdinal>();
}

}  // namespace
}  // namespace jax_aclnn

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxAclnnHostCall, jax_aclnn::HostCall, jax_aclnn::Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxAclnnStreamCall, jax_aclnn::StreamCall,
    jax_aclnn::Binding().Ctx<xla::ffi::PlatformStream<jax_aclnn::acl::Stream>>());
