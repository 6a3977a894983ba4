// Attention of one query position to a cache, as the A2 and A3 compute it. Its tiling makes
// nearly all the checks.
#include "emulator/kernel.h"
#include "emulator/kernels/attention.h"

using namespace emulator;

namespace {

enum ScaleMode { kByChannel, kByToken, kByHead, kByTokenAndHead };
constexpr float kMasked = -1e12f;

void check(bool condition, const char* message) { require(condition, message, kTilingError); }

// What turns an int8 cache into numbers: (element + offset) * scale.
struct Scaling {
  Tensor scale, offset;
  int64_t mode = kByChannel;
  // Where the keys' and the values' are stacked on the first axis, which of them this is.
  int64_t part = 0, parts = 1;
  bool is_by_token() const { return mode == kByToken || mode == kByTokenAndHead; }
};

// A scale or an offset of one cache, and how it spreads over that cache's [B, N, S, D].
class Table {
 public:
  Table() = default;
  Table(const Tensor& given, const Scaling& scaling, const Shape& cache) : given_(given) {
    const int64_t batch = cache[0], heads = cache[1], width = cache[3], parts = scaling.parts;
    const int64_t tokens = given.rank() ? given.shape.back() : 0;
    const auto is = [&](const Shape& shape) { return given.shape == shape; };
    bool fits = true;
    if (scaling.mode == kByChannel && is({parts})) {
      strides_ = {0, 0, 0, 0};
    } else if (scaling.mode == kByChannel) {
      fits = is({parts, heads, 1, width}) || is({parts, 1, heads, width}) ||
             is({parts, heads, width}) || is({parts, heads * width});
      strides_ = {0, width, 0, 1};
    } else if (scaling.mode == kByHead) {
      fits = is({heads});
      strides_ = {0, 1, 0, 0};
    } else if (scaling.mode == kByToken) {
      fits = is({parts, batch, tokens}) || (parts == 1 && is({batch, tokens}));
      strides_ = {tokens, 0, 1, 0};
    } else {
      fits = is({batch, heads, tokens});
      strides_ = {heads * tokens, tokens, 1, 0};
    }
    check(fits && (!scaling.is_by_token() || tokens >= cache[2]),
          "the shape of a scale or an offset does not suit its mode");
    first_ = given.size() / parts * scaling.part;
    copy_unless_dense({given});
  }

  // Device work: the entries for one head of one example, as a function of token and channel.
  auto of_head(int64_t example, int64_t head, const Values& entries) const {
    return [&entries, first = first_ + example * strides_[0] + head * strides_[1],
            by_token = strides_[2], by_channel = strides_[3]](int64_t token, int64_t channel) {
      return entries[first + token * by_token + channel * by_channel];
    };
  }
  Values read(double if_absent) const { return given_ ? given_.read() : Values{if_absent}; }

 private:
  Tensor given_;
  Shape strides_ = {0, 0, 0, 0};
  int64_t first_ = 0;
};

// The keys or the values, as [B, N, S, D].
struct Cache {
  Cache(const Tensor& by_head, const Scaling& scaling, aclDataType query_dtype)
      : elements(by_head), is_by_token(scaling.is_by_token()) {
    check((by_head.dtype == ACL_INT8) == bool(scaling.scale) && (scaling.scale || !scaling.offset),
          "an int8 cache needs a scale, and no other takes one");
    if (!scaling.scale) return;
    check(scaling.scale.dtype == (is_by_token ? ACL_FLOAT : query_dtype),
          "a scale by token must be float32, and any other must have the dtype of query");
    scale = Table(scaling.scale, scaling, by_head.shape);
    if (!scaling.offset) return;
    check(
        scaling.offset.dtype == scaling.scale.dtype && scaling.offset.shape == scaling.scale.shape,
        "an offset must have the dtype and the shape of its scale");
    offset = Table(scaling.offset, scaling, by_head.shape);
  }

  // Device work: the first tokens of one head of one example, with their offsets but unscaled.
  Values read(int64_t example, int64_t head, int64_t tokens, const Values& offsets) const {
    const int64_t width = elements.shape[3];
    Values values = slice(slice(slice(elements, 0, example, 1), 1, head, 1), 2, 0, tokens).read();
    const auto offset_at = offset.of_head(example, head, offsets);
    if (elements.dtype != ACL_INT8) return values;
    for (int64_t i = 0; i < values.count(); ++i) values[i] += offset_at(i / width, i % width);
    return values;
  }

  Tensor elements;
  bool is_by_token;
  Table scale, offset;
};

struct Arguments {
  Tensor query;
  TensorList keys, values;
  Tensor bias, mask;
  std::vector<int64_t> lengths;
  Scaling key_scaling, value_scaling;
  int64_t heads, key_heads;
  double scale;
  const char* layout;
  int64_t inner_precise;
  Output out, log_sum;
};

Layout checked_layout(const char* name) {
  require(name, "inputLayout is NULL", kParamNull);
  const std::string layout = name;
  check(layout == "BSH" || layout == "BSND" || layout == "BNSD",
        "inputLayout must be BSH, BSND or BNSD");
  return Layout(layout);
}

// How many tokens of each example's cache are read.
std::vector<int64_t> checked_lengths(std::vector<int64_t> lengths, int64_t batch, int64_t tokens) {
  check(lengths.size() <= 1 || static_cast<int64_t>(lengths.size()) >= batch,
        "there must be one length, or one for each example");
  lengths.resize(batch, lengths.empty() ? tokens : lengths[0]);
  for (int64_t length : lengths) check(length >= 0 && length <= tokens, "a length is out of range");
  return lengths;
}

void attend(const Arguments& a) {
  mark_generated();
  missing_on(k910 | k950 | k310P | k310B);
  const Layout layout = checked_layout(a.layout);
  check_emulated(a.keys.size() == 1 && a.values.size() == 1, "a cache tensor for each example");
  check_emulated(a.keys[0].dtype != ACL_INT32, "an int4 cache");
  const aclDataType dtype = a.query.dtype;
  check_dtypes({a.query}, {ACL_FLOAT16, ACL_BF16});
  check_dtypes({a.keys[0]}, {dtype, ACL_INT8});
  check_same_dtype({a.keys[0], a.values[0]});
  check_same_dtype({a.query, a.bias, a.out});
  check(a.inner_precise == 0 || a.inner_precise == 1, "innerPrecise must be 0 or 1");

  const int64_t heads = a.heads, key_heads = a.key_heads ? a.key_heads : heads;
  check(heads > 0 && heads <= 256, "there must be 1 to 256 heads");
  check(key_heads > 0 && heads % key_heads == 0 && heads / key_heads <= 64,
        "each key head must serve the same number of query heads, at most 64");
  const Tensor query = layout.by_head(a.query, heads), keys = layout.by_head(a.keys[0], key_heads);
  const int64_t batch = query.shape[0], width = query.shape[3], tokens = keys.shape[2];
  check(query.shape[1] == heads, "numHeads must be the number of query heads");
  check(query.shape[2] == 1, "query must have one position");
  check(batch <= 65536 && width <= 512,
        "the batch size is above 65536, or the head size above 512");
  check(keys.shape == Shape{batch, key_heads, tokens, width}, "key does not suit query");
  check(a.values[0].shape == a.keys[0].shape, "key and value must have one shape");
  check(a.out.shape == a.query.shape && a.out.strides.empty(),
        "attentionOut must be dense, with the shape of query");
  if (a.log_sum) {
    check(a.log_sum.dtype == ACL_FLOAT && a.log_sum.shape == Shape{batch, heads, 1, 1},
          "softmaxLse must be float32 of shape [B, N, 1, 1]");
  }
  if (query.empty()) return;
  if (tokens == 0) return run([out = a.out] { out.write(Values(out.size())); });

  const std::vector<int64_t> lengths = checked_lengths(a.lengths, batch, tokens);
  const Cache key(keys, a.key_scaling, dtype);
  const Cache value(layout.by_head(a.values[0], key_heads), a.value_scaling, dtype);
  Tensor bias = a.bias;
  if (bias) {
    check(bias.rank() == 4 && (bias.shape[0] == batch || bias.shape[0] == 1) &&
              bias.shape[1] == heads && bias.shape[2] == 1 && bias.shape[3] >= tokens,
          "the bias must be [B or 1, N, 1, at least S]");
    bias = broadcast_to(bias, {batch, heads, 1, bias.shape[3]});
  }
  const bool has_mask = a.mask && !a.mask.empty();
  if (has_mask) {
    check(Dtypes{ACL_BOOL, ACL_INT8, ACL_UINT8}.contains(a.mask.dtype),
          "the mask must be bool, int8 or uint8");
    check(a.mask.rank() >= 2 && a.mask.shape[0] == batch &&
              a.mask.shape.back() >= *std::max_element(lengths.begin(), lengths.end()),
          "the mask must have a row for each example, as long as the longest");
  }
  const bool is_int8 = keys.dtype == ACL_INT8;
  const IntegerTerms terms{a.inner_precise == 0 ? 3 : 2, 127, 254};
  add_workspace(1);
  copy_unless_dense({a.query, a.keys[0], a.values[0], a.bias, a.mask});

  run([=, mask = a.mask, scale = f32(a.scale), out = a.out, log_sum = a.log_sum] {
    const Values key_scales = key.scale.read(1), key_offsets = key.offset.read(0),
                 value_scales = value.scale.read(1), value_offsets = value.offset.read(0);
    Values queries = query.read(), result(queries.size()), log_sums(batch * heads, NAN);
    for (int64_t group = 0; group < batch * key_heads; ++group) {
      const int64_t example = group / key_heads, head = group % key_heads;
      const int64_t length = lengths[example];
      if (length == 0) continue;
      const Values k = key.read(example, head, length, key_offsets),
                   v = value.read(example, head, length, value_offsets);
      const auto key_scale = key.scale.of_head(example, head, key_scales);
      const auto value_scale = value.scale.of_head(example, head, value_scales);
      // The axes between the first and the last are not looked at, so they misplace these rows.
      Values hidden(length), addends(length), weights(length);
      if (has_mask) mask.load(ACL_DOUBLE, hidden.data(), example * mask.shape.back(), length);

      const int64_t rows = heads / key_heads;
      for (int64_t row = group * rows; row < (group + 1) * rows; ++row) {
        double *const q = queries.data() + row * width, *const mixed = result.data() + row * width;
        if (bias) bias.load(ACL_DOUBLE, addends.data(), row * bias.shape[3], length);
        // A scale by channel goes into the query or the result, and one by token into the scores
        // or the weights.
        for (int64_t d = 0; d < width && !key.is_by_token; ++d) q[d] = f32(q[d] * key_scale(0, d));
        if (is_int8) terms.approximate(q, width);
        for (int64_t j = 0; j < length; ++j) {
          if (hidden[j] != 0 && hidden[j] != 1) {
            device_fault("the mask holds a value other than 0 and 1");
          }
          double score = f32(dot(q, k.data() + j * width, width));
          if (key.is_by_token) score = f32(score * key_scale(j, 0));
          weights[j] = hidden[j] != 0 ? kMasked : f32(f32(score * scale) + addends[j]);
        }
        const double largest = *std::max_element(weights.begin(), weights.end());
        double total = exponentiate(weights, largest, 0);
        if (largest == kMasked) total = total_of_masked_row(length);
        for (int64_t j = 0; j < length && value.is_by_token; ++j) weights[j] *= value_scale(j, 0);
        if (is_int8) {
          terms.approximate(weights.data(), length);
        } else {
          weights = narrowed(dtype, std::move(weights));
        }
        for (int64_t j = 0; j < length; ++j) {
          add_scaled(mixed, weights[j], v.data() + j * width, width);
        }
        for (int64_t d = 0; d < width; ++d) {
          mixed[d] = f32(mixed[d]) / f32(total) * (value.is_by_token ? 1 : value_scale(0, d));
        }
        log_sums[row] = largest + std::log(total);
      }
    }
    // With one position, every layout has the same order.
    out.write(narrowed(dtype, std::move(result)));
    if (log_sum) log_sum.write(log_sums);
  });
}

void check_absent(Tensors tensors) {
  for (const Tensor& tensor : tensors) check_emulated(!tensor, tensor.name);
}

}  // namespace

// With one query position it ignores the band, and the lengths of the queries.
ACLNN_KERNEL(aclnnFusedInferAttentionScoreV2, In query, InList key, InList value,
             Optional<In> pseShiftOptional, Optional<In> attenMaskOptional,
             [[maybe_unused]] Optional<InInts> actualSeqLengthsOptional,
             Optional<InInts> actualSeqLengthsKvOptional, Unused deqScale1Optional,
             Unused quantScale1Optional, Unused deqScale2Optional, Unused quantScale2Optional,
             Unused quantOffset2Optional, Optional<In> antiquantScaleOptional,
             Optional<In> antiquantOffsetOptional, Unused blockTableOptional,
             Unused queryPaddingSizeOptional, Unused kvPaddingSizeOptional,
             Optional<In> keyAntiquantScaleOptional, Optional<In> keyAntiquantOffsetOptional,
             Optional<In> valueAntiquantScaleOptional, Optional<In> valueAntiquantOffsetOptional,
             Unused keySharedPrefixOptional, Unused valueSharedPrefixOptional,
             [[maybe_unused]] Optional<InInts> actualSharedPrefixLenOptional, int64_t numHeads,
             double scaleValue, [[maybe_unused]] int64_t preTokens,
             [[maybe_unused]] int64_t nextTokens, char* inputLayout, int64_t numKeyValueHeads,
             int64_t sparseMode, int64_t innerPrecise, [[maybe_unused]] int64_t blockSize,
             int64_t antiquantMode, bool softmaxLseFlag, int64_t keyAntiquantMode,
             int64_t valueAntiquantMode, Const<Out> attentionOut, Optional<Const<Out>> softmaxLse) {
  check_absent({deqScale1Optional, quantScale1Optional, deqScale2Optional, quantScale2Optional,
                quantOffset2Optional, blockTableOptional, queryPaddingSizeOptional,
                kvPaddingSizeOptional, keySharedPrefixOptional, valueSharedPrefixOptional});
  check_emulated(checked_layout(inputLayout).by_head<Tensor>(query, numHeads).shape[2] == 1,
                 "more than one query position");
  check_emulated(!attenMaskOptional || sparseMode == 0 || sparseMode == 1, "a compressed mask");
  require(!softmaxLseFlag || softmaxLse, "softmaxLse is NULL", kParamNull);

  Scaling of_keys{antiquantScaleOptional, antiquantOffsetOptional, antiquantMode, 0, 2};
  Scaling of_values{antiquantScaleOptional, antiquantOffsetOptional, antiquantMode, 1, 2};
  // Separate scales take the place of the stacked ones.
  if (keyAntiquantScaleOptional || keyAntiquantOffsetOptional || valueAntiquantScaleOptional ||
      valueAntiquantOffsetOptional) {
    of_keys = {keyAntiquantScaleOptional, keyAntiquantOffsetOptional, keyAntiquantMode};
    of_values = {valueAntiquantScaleOptional, valueAntiquantOffsetOptional, valueAntiquantMode};
    check(keyAntiquantMode >= kByChannel && keyAntiquantMode <= kByTokenAndHead,
          "without a paged cache, keyAntiquantMode must be from 0 to 3");
    const bool is_mixed = keyAntiquantMode == kByChannel && valueAntiquantMode == kByToken;
    check(is_mixed ? query.dtype == ACL_FLOAT16
                   : keyAntiquantMode == valueAntiquantMode &&
                         of_keys.scale.shape == of_values.scale.shape,
          "key and value must be scaled alike, or in float16 by channel and by token");
    check(bool(of_keys.offset) == bool(of_values.offset),
          "only one of key and value has an offset");
  } else if (antiquantScaleOptional) {
    check(antiquantMode == kByChannel || antiquantMode == kByToken, "antiquantMode must be 0 or 1");
  }
  attend({query, key, value, pseShiftOptional, attenMaskOptional, actualSeqLengthsKvOptional,
          of_keys, of_values, numHeads, numKeyValueHeads, scaleValue, inputLayout, innerPrecise,
          attentionOut, softmaxLseFlag ? Output(softmaxLse) : Output()});
}
