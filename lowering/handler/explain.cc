#include "handler/explain.h"

#include "handler/chip.h"
#include "handler/parameters.h"
#include "handler/status.h"
#include "handler/text.h"

namespace jax_aclnn {
namespace {

std::string FormatTensor(const Tensor& tensor) {
  return tensor.buffer->dtype->name + FormatShape(tensor.shape);
}

std::string FormatValue(const Parameter& parameter) {
  if (const auto* tensor = std::get_if<Tensor>(&parameter.value)) return FormatTensor(*tensor);
  if (const auto* list = std::get_if<std::vector<Tensor>>(&parameter.value)) {
    constexpr size_t kShown = 4;
    if (list->size() <= kShown) return '(' + Join(*list, ", ", FormatTensor) + ')';
    const std::vector<Tensor> first(list->begin(), list->begin() + kShown);
    return '(' + Join(first, ", ", FormatTensor) + ", ... " + std::to_string(list->size()) +
           " in all)";
  }
  constexpr size_t kLongest = 48;
  return std::string(parameter.text.substr(0, kLongest)) +
         (parameter.text.size() > kLongest ? "..." : "");
}

std::string Problem(const Error& error) {
  if (error.kind == Error::kMalformed) return "the custom call is malformed: " + error.problem;
  if (error.kind != Error::kCann) return error.problem;
  if (error.status == acl::kSuccess) return error.problem + " returned NULL";
  return error.problem + " returned " + DescribeStatus(error.status).name + " (" +
         std::to_string(error.status) + ")";
}

std::string Fix(const Error& error) {
  if (error.kind == Error::kMalformed) {
    return "If this program was exported, it is damaged or comes from another version of "
           "jax_aclnn; export it again.";
  }
  return error.kind == Error::kCann ? DescribeStatus(error.status).fix : error.fix;
}

// The vendor's lists are sometimes wrong, so they only explain a refusal that CANN itself made.
bool ChipLikelyLacksKernel(const Error& error, const Call& call) {
  const bool kernel_refused = error.status / 1000 == 161 || error.status / 1000 == 561;
  if (error.kind != Error::kMissingKernel && !kernel_refused) return false;
  const std::string_view label = IdentifyChip(call.soc).label;
  if (label.empty() || call.attributes.chips.empty()) return false;
  bool listed = false;
  ForEachPiece(call.attributes.chips, ' ', [&](std::string_view chip) { listed |= chip == label; });
  return !listed;
}

std::string Line(const char* heading, const std::string& text) {
  const size_t last = text.find_last_not_of(" \t\r\n");
  return last == text.npos ? "" : "\n  " + std::string(heading) + ": " + text.substr(0, last + 1);
}

}  // namespace

std::string Explain(const Error& error, const Call& call) {
  const Attributes& attributes = call.attributes;
  const std::string kernel(IsIdentifier(attributes.kernel) ? attributes.kernel : "jax_aclnn");
  const std::string_view label = IdentifyChip(call.soc).label;
  const std::string chip = call.soc + (label.empty() ? "" : " (" + std::string(label) + ")");
  const std::string arguments = Join(call.parameters, ", ", [](const Parameter& parameter) {
    return std::string(parameter.name) + '=' + FormatValue(parameter);
  });
  const std::string fix =
      ChipLikelyLacksKernel(error, call)
          ? call.soc + " probably lacks " + kernel + ", which the vendor lists only for " +
                Quoted(attributes.chips) + ". Run this operator under jax_aclnn.backend(\"xla\")."
          : Fix(error);
  const bool emulated = attributes.library == "emulator";
  return Printable(kernel + ": " + Problem(error) + '.' + Line("arguments", arguments) +
                   Line(emulated ? "emulated chip" : "chip", chip) +
                   Line(emulated ? "the emulator says" : "CANN says", error.cann_message) +
                   Line("fix", fix));
}

std::string Explain(const Error& error) {
  return Printable(Problem(error) + '.' + Line("CANN says", error.cann_message) +
                   Line("fix", Fix(error)));
}

}  // namespace jax_aclnn
