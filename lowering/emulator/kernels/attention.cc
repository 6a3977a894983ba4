// Fused attention and its gradient, as the A2 and A3 compute them. Scores exist a row at a time.
#include "emulator/kernels/attention.h"

#include <cfloat>

#include "emulator/kernel.h"

using namespace emulator;

namespace {

enum SparseMode { kBand, kWholeMask, kCausalFromStart, kCausalFromEnd, kBandFromEnd };
enum BiasType { kAddedAfterScaling, kAddedBeforeScaling };
constexpr int64_t kCompressedSide = 2048;
constexpr int64_t kCopies = 8;  // of each row's saved maximum and sum
constexpr float kMasked = -FLT_MAX;

// The arguments of both directions that are not tensors of heads.
struct Options {
  Tensor bias, dropped, mask;
  bool has_positions;  // a prefix, or where the queries or the keys start
  double scale, keep;
  int64_t pre_tokens, next_tokens, heads;
  const char* layout;
  int64_t mode, bias_type;
};

Layout checked_layout(const std::string& name) {
  check_emulated(name != "TND", "the layout TND");
  require(name == "BSND" || name == "BNSD" || name == "BSH" || name == "SBH",
          "inputLayout is unknown");
  return Layout(name);
}

// What both directions share. A row is one query of one head of one example.
struct Attention {
  // The wrappers' checks. They pad the head sizes themselves, so any size passes.
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const Options& options,
            int tiling_status)
      : layout(checked_layout(options.layout)),
        dtype(query.dtype),
        scale(f32(options.scale)),
        status(tiling_status) {
    missing_on(k910 | k310P | k310B);
    check_same_floats({query, key, value});
    require(options.heads > 0, "headNum must be positive");
    const Shape q = layout.by_head(query, options.heads).shape;
    batch = q[0], heads = q[1], queries = q[2], width = q[3];
    check_rank(key, layout.rank(), layout.rank());
    require(width > 0 || !layout.joins_heads(), "the head size must be positive");
    const Shape k = layout.by_head(key, key.shape.back() / std::max<int64_t>(width, 1)).shape;
    key_heads = k[1], keys = k[2];
    const Shape v = of_keys(value).shape;
    value_width = v[3];
    require(k[3] == width, "query and key must have one head size");
    require(value_width <= width, "the head size of value must not exceed that of key");
    require(width <= 768, "the head size must be at most 768");
    require(k[0] == batch, "query and key must have one batch size", status);
    require(heads == options.heads, "headNum must be the number of query heads", status);
    if (dtype == ACL_FLOAT && (width % 4 != 0 || value_width % 4 != 0)) {
      distrust("torch_npu avoids float32 attention with a head size that is no multiple of 4");
    }
    // Only the pages ask for these.
    require(v == Shape{batch, key_heads, keys, value_width}, "key and value differ in shape");
    require(heads <= 256, "there must be at most 256 heads");
    require(batch <= 2 << 20, "the batch size must be at most 2M");
    require(std::max(queries, keys) <= 1 << 20, "the lengths must be at most 1M");
    result_shape = query.shape;
    result_shape.back() = value_width * (layout.joins_heads() ? heads : 1);
    saved_shape = {batch, heads, queries, kCopies};
    check_features(options);
    add_workspace(1);
    copy_unless_dense({query, key, value, options.bias, options.mask});
  }

  void check_features(const Options& options) const {
    require(options.keep > 0 && options.keep <= 1, "keepProb must be above 0 and at most 1",
            status);
    require(options.mode >= 0 && options.mode <= 6, "sparseMode must be from 0 to 6", status);
    require(options.bias_type >= 0 && options.bias_type <= 3, "pseType must be from 0 to 3",
            status);
    require(options.bias || options.bias_type == kAddedBeforeScaling,
            "without a bias, pseType must be 1", status);
    check_emulated(options.bias_type <= kAddedBeforeScaling, "a bias that the kernel makes");
    check_emulated(!options.dropped && options.keep == 1, "dropout");
    check_emulated(!options.has_positions, "a prefix or a starting position");
    check_emulated(options.mode <= kBandFromEnd, "sparseMode " + std::to_string(options.mode));
    require(!options.bias || options.bias.dtype == dtype, "the bias must have the dtype of query");
  }

  // The checks that empty inputs escape.
  void plan(const Options& options) {
    require(heads % key_heads == 0, "the key heads must divide the query heads", status);
    require(value_width > 0, "the head size of value must be positive");
    if (options.bias) plan_bias(options.bias, options.bias_type);
    // Without a mask, the mode and the band mean nothing.
    if (options.mask)
      plan_mask(options.mask, options.mode, options.pre_tokens, options.next_tokens);
  }

  void plan_bias(const Tensor& given, int64_t type) {
    const Shape& shape = given.shape;
    check_emulated(given.rank() != 4 || shape[2] != 1024 || queries <= 1024,
                   "the ALiBi that a bias of 1024 rows stands for");
    require(given.rank() == 4 && (shape[0] == batch || shape[0] == 1) && shape[1] == heads &&
                (shape[2] == queries || shape[2] == 1) && shape[3] == keys,
            "the bias must be [B or 1, N, S or 1, T]", status);
    bias = broadcast_to(given, {batch, heads, queries, keys});
    scales_bias = type == kAddedBeforeScaling;
  }

  void plan_mask(const Tensor& given, int64_t mode, int64_t pre_tokens, int64_t next_tokens) {
    require(given.dtype == ACL_BOOL || given.dtype == ACL_UINT8, "the mask must be bool or uint8",
            status);
    const auto is = [&](const Shape& shape) { return given.shape == shape; };
    const bool is_whole = is({queries, keys}) || is({1, 1, queries, keys}) ||
                          is({batch, 1, queries, keys}) || is({batch, heads, queries, keys});
    compressed = mode >= kCausalFromStart;
    if (compressed) {
      require(is({kCompressedSide, kCompressedSide}) ||
                  (is_whole && queries == kCompressedSide && keys == kCompressedSide),
              "sparseMode 2, 3 and 4 need a mask of 2048 by 2048", status);
      mask = given;
    } else {
      require(is_whole, "the mask must be [S, T], [1, 1, S, T], [B, 1, S, T] or [B, N, S, T]",
              status);
      mask = broadcast_to(given, {batch, heads, queries, keys});
    }
    const int64_t shift = mode == kCausalFromEnd || mode == kBandFromEnd ? keys - queries : 0;
    if (mode == kBand || mode == kBandFromEnd) {
      before = pre_tokens - shift, after = next_tokens + shift;
    } else if (compressed) {
      after = shift;
    }
  }

  template <class View>
  View of_queries(const View& tensor) const {
    return layout.by_head(tensor, heads);
  }
  template <class View>
  View of_keys(const View& tensor) const {
    return layout.by_head(tensor, key_heads);
  }
  int64_t rows() const { return batch * heads * queries; }
  // Neighbouring query heads share a key head.
  int64_t first_key(int64_t row) const { return row / queries / (heads / key_heads) * keys; }

  // The kernels cut their tiles out of this corner of the triangle, and skip others unread. What
  // any other pattern gives depends on the tiling, so here it is a fault.
  void check_triangle() const {
    if (!compressed) return;
    const int64_t side = std::min(kCompressedSide, queries + keys);
    std::vector<uint64_t> line(side), expected(side, 1);
    for (int64_t i = 0; i < side; ++i) {
      expected[i] = 0;
      mask.load(ACL_UINT64, line.data(), i * kCompressedSide, side);
      if (line != expected) device_fault("the mask must be 1 above the diagonal and 0 elsewhere");
    }
  }

  // The product is a float32 before it is scaled and biased. The mask then replaces it, even if it
  // is NaN.
  Values scores(int64_t row, const Values& query, const Values& key) const {
    Values result(keys), addends(keys);
    if (bias) bias.load(ACL_DOUBLE, addends.data(), row * keys, keys);
    double* const score = result.data();
    if (mask && !compressed) mask.load(ACL_DOUBLE, score, row * keys, keys);
    const double *const q = query.data() + row * width, *k = key.data() + first_key(row) * width;
    const int64_t position = row % queries;
    for (int64_t j = 0; j < keys; ++j, k += width) {
      const bool in_band = position - j <= before && j - position <= after;
      const double flag = compressed ? !in_band : score[j];
      // Neither is defined: only whole tiles outside the band are skipped.
      if (flag == 0 && !in_band) device_fault("the mask is 0 outside preTokens and nextTokens");
      if (flag > 1) device_fault("the mask holds a value other than 0 and 1");
      if (flag != 0) {
        score[j] = kMasked;
      } else if (scales_bias) {
        score[j] = f32(f32(f32(dot(q, k, width)) + addends[j]) * scale);
      } else {
        score[j] = f32(f32(f32(dot(q, k, width)) * scale) + addends[j]);
      }
    }
    return result;
  }

  Layout layout;
  aclDataType dtype;
  double scale;
  int status;  // of a refusal by the tiling
  bool compressed = false, scales_bias = false;
  int64_t batch, heads, key_heads, queries, keys, width, value_width;
  int64_t before = INT64_MAX, after = INT64_MAX;  // how far from its own position a query may look
  Shape result_shape, saved_shape;
  Tensor bias, mask;
};

void write_zeros(std::vector<Output> outputs) {
  run([=] {
    for (const Output& output : outputs) output.write(Values(output.size()));
  });
}

// What the forward kernel writes, and the backward one reads.
template <class View>
struct Saved {
  View maxima, sums, result;
};

void attend(const Tensor& query, const Tensor& key, const Tensor& value, const Options& options,
            int64_t inner_precise, const Saved<Output>& out) {
  require(options.layout, "inputLayout is NULL", kParamNull);
  if (out.maxima.empty() && out.sums.empty() && out.result.empty()) return;
  // The wrapper drops the tiling's status, so on a chip its refusals may come only in phase 2.
  Attention a(query, key, value, options, kTilingError);
  check_same_dtype({query, out.result});
  check_dtypes({out.maxima, out.sums}, ACL_FLOAT);
  check_shape(out.result, a.result_shape);
  check_shape(out.maxima, a.saved_shape);
  check_shape(out.sums, a.saved_shape);
  if (key.empty()) return write_zeros({out.maxima, out.sums, out.result});
  a.plan(options);
  copy_unless_dense({out.result});
  if (a.mask && (options.mode == kBand || options.mode == kBandFromEnd)) {
    require(options.pre_tokens > -a.keys && options.next_tokens > -a.queries &&
                options.pre_tokens >= -options.next_tokens,
            "preTokens and nextTokens leave no band", a.status);
  }
  // Other values of innerPrecise change nothing. A band that leaves a row empty turns this on too.
  const bool clears_empty_rows =
      static_cast<uint8_t>(inner_precise) == 2 || a.after < 0 || a.before < a.queries - a.keys;

  run([=] {
    a.check_triangle();
    const Values q = a.of_queries(query).read(), k = a.of_keys(key).read(),
                 v = a.of_keys(value).read();
    Values result(out.result.size()), maxima(out.maxima.size()), sums(maxima.size());
    for (int64_t row = 0; row < a.rows(); ++row) {
      Values weights = a.scores(row, q, k);
      const double largest = *std::max_element(weights.begin(), weights.end());
      const int64_t first_read = std::max<int64_t>(row % a.queries - a.before, 0);
      double total = exponentiate(weights, largest, first_read);
      if (largest == kMasked && clears_empty_rows) {
        std::fill(weights.begin(), weights.end(), 0);
        total = FLT_MAX;
      } else if (largest == kMasked) {
        total = total_of_masked_row(a.keys);
      }
      // The weights are rounded before they are normalised, and after they are summed.
      weights = narrowed(a.dtype, std::move(weights));
      double* const mixed = result.data() + row * a.value_width;
      const double* terms = v.data() + a.first_key(row) * a.value_width;
      for (double weight : weights) {
        add_scaled(mixed, weight, terms, a.value_width);
        terms += a.value_width;
      }
      for (int64_t i = 0; i < a.value_width; ++i) mixed[i] = f32(mixed[i]) / f32(total);
      std::fill_n(maxima.data() + row * kCopies, kCopies, largest);
      std::fill_n(sums.data() + row * kCopies, kCopies, total);
    }
    a.of_queries(out.result).write(narrowed(a.dtype, std::move(result)));
    out.maxima.write(maxima);
    out.sums.write(sums);
  });
}

// The tilings check the band even without a mask, and one cuts its ends to 32 bits.
void check_band_of_gradient(const Attention& a, const Options& options) {
  if (options.mode != kBand && options.mode != kBandFromEnd) return;
  const int64_t shift = options.mode == kBandFromEnd ? a.keys - a.queries : 0;
  const int64_t before = options.pre_tokens - shift, after = options.next_tokens + shift;
  require(std::max({options.pre_tokens, options.next_tokens, before, after}) <= INT32_MAX,
          "preTokens and nextTokens must fit in 32 bits", a.status);
  require(before >= -a.keys && after >= -a.queries && before >= -after &&
              (options.mode == kBand ||
               (options.pre_tokens >= -a.queries && options.next_tokens >= -a.keys)),
          "preTokens and nextTokens leave no band", a.status);
}

// No kernel writes the gradient of the bias.
struct Gradients {
  Output query, key, value, bias;
};

void differentiate(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& dy,
                   const Saved<Tensor>& saved, const Options& options, const Gradients& out) {
  require(options.layout, "inputLayout is NULL", kParamNull);
  if (out.query.empty() && out.key.empty() && out.value.empty()) return;
  // The wrapper reports the tiling's refusals as a NULL result.
  Attention a(query, key, value, options, kParamNull);
  require(saved.maxima && saved.sums, "the saved maximum or sum is NULL", a.status);
  if (out.bias && out.bias.dtype != ACL_FLOAT) {
    require(options.bias ? out.bias.shape == options.bias.shape : out.bias.empty(),
            "dpseOut must be NULL or have the shape of the bias");
  }
  check_same_dtype({query, dy, saved.result, out.query, out.key, out.value});
  check_shape(dy, a.result_shape);
  check_shape(saved.result, a.result_shape);
  check_shape(out.query, query.shape);
  check_shape(out.key, key.shape);
  check_shape(out.value, value.shape);
  if (out.query.empty() || out.key.empty()) return write_zeros({out.query, out.key, out.value});
  for (const Tensor& statistic : Tensors{saved.maxima, saved.sums}) {
    require(statistic.dtype == ACL_FLOAT && statistic.shape == a.saved_shape,
            "the saved maximum and sum must be float32 of shape [B, N, S, 8]", a.status);
  }
  a.plan(options);
  require(!a.bias || options.bias.shape[0] == a.batch || options.bias.shape[2] == a.queries,
          "the bias must not be [1, N, 1, T]", a.status);
  check_band_of_gradient(a, options);
  copy_unless_dense({dy, saved.maxima, saved.sums, saved.result, out.query, out.key, out.value});

  run([=] {
    a.check_triangle();
    const Values q = a.of_queries(query).read(), k = a.of_keys(key).read(),
                 v = a.of_keys(value).read(), slopes = a.of_queries(dy).read(),
                 result = a.of_queries(saved.result).read(), maxima = saved.maxima.read(),
                 sums = saved.sums.read();
    Values dq(q.size()), dk(k.size()), dv(v.size());
    for (int64_t row = 0; row < a.rows(); ++row) {
      const int64_t first = a.first_key(row);
      const double* const slope = slopes.data() + row * a.value_width;
      const double mean = f32(dot(slope, result.data() + row * a.value_width, a.value_width));
      // Nothing masks these again, so a fully masked row has gradients unless its sum is huge.
      Values weights = a.scores(row, q, k), score_slopes(a.keys);
      for (int64_t j = 0; j < a.keys; ++j) {
        const int64_t copy = row * kCopies + j % kCopies;  // a vector operation reads every copy
        weights[j] = f32(f32(std::exp(weights[j] - maxima[copy])) / sums[copy]);
        const double* const terms = v.data() + (first + j) * a.value_width;
        score_slopes[j] = weights[j] * (f32(dot(slope, terms, a.value_width)) - mean);
      }
      // Both are rounded for the matrix unit. The scale comes last, so float16 can overflow here.
      weights = narrowed(a.dtype, std::move(weights));
      score_slopes = narrowed(a.dtype, std::move(score_slopes));
      for (int64_t j = 0; j < a.keys; ++j) {
        const int64_t at_query = row * a.width, at_key = (first + j) * a.width;
        add_scaled(dq.data() + at_query, score_slopes[j], k.data() + at_key, a.width);
        add_scaled(dk.data() + at_key, score_slopes[j], q.data() + at_query, a.width);
        add_scaled(dv.data() + (first + j) * a.value_width, weights[j], slope, a.value_width);
      }
    }
    for (double& slope : dq) slope = f32(slope) * a.scale;
    for (double& slope : dk) slope = f32(slope) * a.scale;
    a.of_queries(out.query).write(narrowed(a.dtype, std::move(dq)));
    a.of_keys(out.key).write(narrowed(a.dtype, std::move(dk)));
    a.of_keys(out.value).write(narrowed(a.dtype, std::move(dv)));
  });
}

using UnusedOut = Optional<Untouched<Const<Out>>>;

}  // namespace

ACLNN_KERNEL(aclnnFlashAttentionScore, In query, In key, In value, Optional<In> realShiftOptional,
             Unused dropMaskOptional, [[maybe_unused]] Unused paddingMaskOptional,
             Optional<In> attenMaskOptional, Optional<InInts> prefixOptional, double scaleValue,
             double keepProb, int64_t preTokens, int64_t nextTokens, int64_t headNum,
             char* inputLayout, int64_t innerPrecise, int64_t sparseMode, Const<Out> softmaxMaxOut,
             Const<Out> softmaxSumOut, [[maybe_unused]] UnusedOut softmaxOutOut,
             Const<Out> attentionOutOut) {
  const Options options{
      realShiftOptional, dropMaskOptional, attenMaskOptional, !prefixOptional.empty(),
      scaleValue,        keepProb,         preTokens,         nextTokens,
      headNum,           inputLayout,      sparseMode,        kAddedBeforeScaling};
  attend(query, key, value, options, innerPrecise, {softmaxMaxOut, softmaxSumOut, attentionOutOut});
}

// Despite their names, the saved maximum, sum and result are required.
ACLNN_KERNEL(aclnnFlashAttentionScoreGrad, In query, In keyIn, In value, In dy,
             Optional<In> pseShiftOptional, Unused dropMaskOptional,
             [[maybe_unused]] Unused paddingMaskOptional, Optional<In> attenMaskOptional,
             Optional<In> softmaxMaxOptional, Optional<In> softmaxSumOptional,
             [[maybe_unused]] Unused softmaxInOptional, In attentionInOptional,
             Optional<InInts> prefixOptional, double scaleValue, double keepProb, int64_t preTokens,
             int64_t nextTokens, int64_t headNum, char* inputLayout,
             [[maybe_unused]] int64_t innerPrecise, int64_t sparseMode, Const<Out> dqOut,
             Const<Out> dkOut, Const<Out> dvOut, Optional<Const<Out>> dpseOut) {
  const Options options{
      pseShiftOptional, dropMaskOptional, attenMaskOptional, !prefixOptional.empty(),
      scaleValue,       keepProb,         preTokens,         nextTokens,
      headNum,          inputLayout,      sparseMode,        kAddedBeforeScaling};
  differentiate(query, keyIn, value, dy,
                {softmaxMaxOptional, softmaxSumOptional, attentionInOptional}, options,
                {dqOut, dkOut, dvOut, dpseOut});
}

// The second versions can add the bias after scaling.
ACLNN_KERNEL(aclnnFlashAttentionScoreV2, In query, In key, In value, Optional<In> realShiftOptional,
             Unused dropMaskOptional, [[maybe_unused]] Unused paddingMaskOptional,
             Optional<In> attenMaskOptional, Optional<InInts> prefixOptional,
             Optional<InInts> qStartIdxOptional, Optional<InInts> kvStartIdxOptional,
             double scaleValue, double keepProb, int64_t preTokens, int64_t nextTokens,
             int64_t headNum, char* inputLayout, int64_t innerPrecise, int64_t sparseMode,
             int64_t pseType, Const<Out> softmaxMaxOut, Const<Out> softmaxSumOut,
             [[maybe_unused]] UnusedOut softmaxOutOut, Const<Out> attentionOutOut) {
  const bool has_positions =
      !prefixOptional.empty() || !qStartIdxOptional.empty() || !kvStartIdxOptional.empty();
  const Options options{realShiftOptional, dropMaskOptional, attenMaskOptional, has_positions,
                        scaleValue,        keepProb,         preTokens,         nextTokens,
                        headNum,           inputLayout,      sparseMode,        pseType};
  attend(query, key, value, options, innerPrecise, {softmaxMaxOut, softmaxSumOut, attentionOutOut});
}

ACLNN_KERNEL(aclnnFlashAttentionScoreGradV2, In query, In keyIn, In value, In dy,
             Optional<In> pseShiftOptional, Unused dropMaskOptional,
             [[maybe_unused]] Unused paddingMaskOptional, Optional<In> attenMaskOptional,
             Optional<In> softmaxMaxOptional, Optional<In> softmaxSumOptional,
             [[maybe_unused]] Unused softmaxInOptional, In attentionInOptional,
             Optional<InInts> prefixOptional, Optional<InInts> qStartIdxOptional,
             Optional<InInts> kvStartIdxOptional, double scaleValue, double keepProb,
             int64_t preTokens, int64_t nextTokens, int64_t headNum, char* inputLayout,
             [[maybe_unused]] int64_t innerPrecise, int64_t sparseMode, int64_t pseType,
             Const<Out> dqOut, Const<Out> dkOut, Const<Out> dvOut, Optional<Const<Out>> dpseOut) {
  const bool has_positions =
      !prefixOptional.empty() || !qStartIdxOptional.empty() || !kvStartIdxOptional.empty();
  const Options options{pseShiftOptional, dropMaskOptional, attenMaskOptional, has_positions,
                        scaleValue,       keepProb,         preTokens,         nextTokens,
                        headNum,          inputLayout,      sparseMode,        pseType};
  differentiate(query, keyIn, value, dy,
                {softmaxMaxOptional, softmaxSumOptional, attentionInOptional}, options,
                {dqOut, dkOut, dvOut, dpseOut});
}
