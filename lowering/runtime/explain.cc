#include "runtime/explain.h"

#include <limits>
#include <sstream>

#include "base/text.h"
#include "cann/chip.h"
#include "cann/status.h"

namespace jax_aclnn {
namespace {

template <typename Number>
std::string Format(Number value) {
  std::ostringstream text;
  text.precision(std::numeric_limits<Number>::digits10 + 1);
  text << value;
  return text.str();
}

std::string Format(std::nullptr_t) { return "null"; }
std::string Format(const std::string& text) { return Quoted(text); }

std::string Format(const Tensor& tensor) {
  std::string text = tensor.dtype->name + FormatShape(tensor.shape);
  if (!tensor.strides.empty()) text += " with strides " + FormatShape(tensor.strides);
  if (tensor.offset != 0) text += " at offset " + std::to_string(tensor.offset);
  return text;
}

std::string Format(const Scalar& scalar) {
  const auto as = [&](auto value) {
    std::memcpy(&value, scalar.bytes.data(), sizeof value);
    return Format(+value);
  };
  if (scalar.dtype == &kFloat32) return as(float{});
  if (scalar.dtype == &kFloat64) return as(double{});
  if (scalar.dtype == &kInt32) return as(int32_t{});
  if (scalar.dtype == &kInt64) return as(int64_t{});
  if (scalar.dtype == &kBool) return as(uint8_t{});
  return std::string("a scalar of ") + scalar.dtype->name;
}

template <typename Member>
std::string Format(const std::vector<Member>& list) {
  constexpr size_t kShown = std::is_arithmetic_v<Member> ? 8 : 4;
  std::string text;
  for (size_t i = 0; i < std::min(list.size(), kShown); ++i) {
    text += (i ? ", " : "") + Format(list[i]);
  }
  if (list.size() > kShown) text += ", ... " + std::to_string(list.size()) + " in all";
  return '(' + text + ')';
}

std::string Format(const Argument& argument) {
  return argument.name + '=' +
         std::visit([](const auto& value) { return Format(value); }, argument.value);
}

std::string Problem(const Error& error) {
  if (error.kind != Error::kCann) return error.problem;
  if (error.status == acl::kSuccess) return error.problem + " returned NULL";
  return error.problem + " returned " + DescribeStatus(error.status).name + " (" +
         std::to_string(error.status) + ")";
}

std::string Fix(const Error& error) {
  return error.kind == Error::kCann ? DescribeStatus(error.status).fix : error.fix;
}

// The vendor's lists are sometimes wrong, so they only explain a refusal that CANN itself made.
bool ChipLikelyLacksKernel(const Error& error, const Launch& launch, std::string_view label) {
  const bool kernel_refused = error.status / 1000 == 161 || error.status / 1000 == 561;
  if (error.kind != Error::kMissingKernel && !kernel_refused) return false;
  if (label.empty() || launch.chips.empty()) return false;
  bool listed = false;
  ForEachPiece(launch.chips, ' ', [&](std::string_view chip) { listed |= chip == label; });
  return !listed;
}

std::string Line(const char* heading, const std::string& text) {
  const size_t last = text.find_last_not_of(" \t\r\n");
  return last == text.npos ? "" : "\n  " + std::string(heading) + ": " + text.substr(0, last + 1);
}

}  // namespace

std::string FormatArguments(const Launch& launch) {
  return Join(launch.arguments, ", ", [](const Argument& argument) { return Format(argument); });
}

std::string Explain(const Error& error, const Launch& launch, const std::string& soc,
                    bool emulated) {
  const std::string kernel = launch.kernel.empty() ? "jax_aclnn" : launch.kernel;
  const std::string_view label = IdentifyChip(soc).label;
  const std::string chip = soc + (label.empty() ? "" : " (" + std::string(label) + ")");
  std::string fix = Fix(error);
  if (!emulated && error.status / 1000 == 561 && !CannFindsOperatorPackage()) {
    fix = fix::kPackagePath;
  } else if (ChipLikelyLacksKernel(error, launch, label)) {
    fix = soc + " probably lacks " + kernel + ", which the vendor lists only for " +
          Quoted(launch.chips) + ". Run this operator under jax_aclnn.backend(\"xla\").";
  }
  return Printable(
      kernel + ": " + Problem(error) + '.' + Line("arguments", FormatArguments(launch)) +
      Line("called from", launch.source) + Line(emulated ? "emulated chip" : "chip", chip) +
      Line(emulated ? "the emulator says" : "CANN says", error.cann_message) + Line("fix", fix));
}

std::string Explain(const Error& error) {
  return Printable(Problem(error) + '.' + Line("CANN says", error.cann_message) +
                   Line("fix", Fix(error)));
}

}  // namespace jax_aclnn
