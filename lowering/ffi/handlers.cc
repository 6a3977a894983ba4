// The boundary with XLA: decodes a call frame, and turns every exception into an FFI error.
#include <algorithm>
#include <shared_mutex>

#include "base/text.h"
#include "ffi/arguments.h"
#include "ffi/exports.h"
#include "ffi/run.h"
#include "runtime/explain.h"
#include "xla/ffi/api/ffi.h"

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

void DecodeAttributes(const ffi::Dictionary& dictionary, Call& call) {
  Attributes& attributes = call.attributes;
  // First, because another version may have other attributes.
  if (const auto version = Attribute<int64_t>(dictionary, "version"); version != kFormatVersion) {
    throw Error(Error::kMalformed, "it has format version " + std::to_string(version) +
                                       ", and this handler reads version " +
                                       std::to_string(kFormatVersion));
  }
  attributes.kernel = Attribute<std::string_view>(dictionary, "kernel");
  if (IsIdentifier(attributes.kernel)) call.launch.kernel = attributes.kernel;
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

Array DecodeArray(const ffi::AnyBuffer& source, const char* role, size_t index) {
  const auto dims = source.dimensions();
  const int type = static_cast<int>(source.element_type());
  if (const Dtype* dtype = FindDtype(&Dtype::ffi, type)) {
    return {dtype, dims.begin(), dims.size(), source.untyped_data()};
  }
  throw Error(Error::kRefused,
              role + (' ' + std::to_string(index)) +
                  " has a dtype that cannot be passed to CANN (XLA's element type " +
                  std::to_string(type) + ")",
              "Use one of " + Join(kDtypes, ", ", std::mem_fn(&Dtype::name)) + '.');
}

void DecodeArrays(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
                  Call& call) {
  call.operand_count = operands.size();
  call.arrays.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    call.arrays.push_back(DecodeArray(operands.get<ffi::AnyBuffer>(i).value(), "operand", i));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    call.arrays.push_back(DecodeArray(*results.get<ffi::AnyBuffer>(i).value(), "result", i));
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
                  const ffi::Dictionary& attributes, bool arrays_on_host, Run run) {
  Call call;
  call.arrays_on_host = arrays_on_host;
  std::string soc;
  const auto explain = [&](const Error& error) {
    return Explain(error, call.launch, soc, call.attributes.library == "emulator");
  };
  std::string unexpected = "of unknown type";
  try {
    DecodeAttributes(attributes, call);
    DecodeArrays(operands, results, call);
    if (!DecodeLaunch(call)) return ffi::Error::Success();
    Runtime& runtime = Runtime::Get(call.attributes.library);
    std::shared_lock lock(runtime.in_use);
    const auto start = std::chrono::steady_clock::now();
    if (arrays_on_host) runtime.Initialize();  // A plugin has done this itself.
    soc = runtime.machine().soc;
    runtime.Prepare(call.launch);
    Outcome outcome = run(runtime, call);
    outcome.emulated = runtime.loader.is_emulator();
    outcome.host_time = std::chrono::steady_clock::now() - start;
    RecordLaunch(call.launch, outcome);
    return ffi::Error::Success();
  } catch (Error& error) {
    if (error.kind == Error::kMalformed) {
      error.problem = "the custom call is malformed: " + error.problem;
      error.fix =
          "If this program was exported, it is damaged or comes from another version of "
          "jax_aclnn; export it again.";
    }
    return ffi::Error(CodeOf(error), explain(error));
  } catch (const std::exception& error) {
    unexpected = Quoted(error.what());
  } catch (...) {
  }
  return ffi::Error::Internal(
      explain(Error(Error::kRefused, "a C++ exception " + unexpected + " stopped the call")));
}

ffi::Error HostCall(ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary attributes, int32_t ordinal) {
  return Handle(operands, results, attributes, /*arrays_on_host=*/true,
                [&](Runtime& runtime, Call& call) { return RunFromHost(runtime, call, ordinal); });
}

ffi::Error StreamCall(ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes, int32_t ordinal, acl::Stream stream) {
  return Handle(
      operands, results, attributes, /*arrays_on_host=*/false,
      [&](Runtime& runtime, Call& call) { return RunOnStream(runtime, call, ordinal, stream); });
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
