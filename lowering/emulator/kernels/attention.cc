// Fused attention and its gradient, as the A2 and A3 compute them. Scores exist a row at a time.
#include <cfloat>
#include <cstring>

#include "emulator/kernel.h"

using namespace emulator;

namespace {

enum SparseMode { kBand = 0, kWholeMask = 1, kCausalFromStart = 2, kCausalFromEnd = 3 };
constexpr int64_t kCompressedSide = 2048;
constexpr int64_t kCopies = 8;  // of each row's saved maximum and sum
constexpr float kMasked = -FLT_MAX;

void check_emulated(bool condition, const std::string& feature) {
  if (!condition) refuse(feature + " is not emulated", kUnsupported);
}

void check_features(const Tensor& bias, const Tensor& dropped, const std::vector<int64_t>& prefix,
                    double keep, int64_t mode, int tiling_status) {
  require(keep > 0 && keep <= 1, "keepProb must be above 0 and at most 1", tiling_status);
  require(mode >= 0 && mode <= 6, "sparseMode must be from 0 to 6", tiling_status);
  check_emulated(!bias, "a bias");
  check_emulated(!dropped && keep == 1, "dropout");
  check_emulated(prefix.empty(), "a prefix");
  check_emulated(mode <= kCausalFromEnd, "sparseMode " + std::to_string(mode));
}

// These kernels round to half precision with ties away from zero. Setting the last bit of a float32
// breaks a tie that way, and moves nothing else across one.
Values narrowed(aclDataType dtype, Values values) {
  if (dtype == ACL_FLOAT) return round_to(dtype, std::move(values));
  for (double& value : values) {
    float single = static_cast<float>(value);
    uint32_t bits;
    std::memcpy(&bits, &single, sizeof bits);
    bits |= std::isfinite(single);
    std::memcpy(&single, &bits, sizeof bits);
    value = single;
  }
  return round_to(dtype, std::move(values));
}

double dot(const double* a, const double* b, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += a[i] * b[i];
  return total;
}

// A factor of zero is not skipped: NaN or an infinity at a masked position spreads.
void add_scaled(double* totals, double factor, const double* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] += factor * terms[i];
}

// What both directions share. A row is one query of one head of one example.
struct Attention {
  // The wrappers' checks. They pad the head sizes themselves, so any size passes.
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const char* layout_name,
            int64_t head_count, double scale, int tiling_status)
      : dtype(query.dtype), scale(f32(scale)), status(tiling_status) {
    missing_on(k910 | k310P | k310B);
    check_same_floats({query, key, value});
    require(head_count > 0, "headNum must be positive");
    const std::string layout = layout_name;
    check_emulated(layout != "BSH" && layout != "SBH" && layout != "TND", "the layout " + layout);
    require(layout == "BSND" || layout == "BNSD", "inputLayout is unknown");
    for (const Tensor& tensor : Tensors{query, key, value}) check_rank(tensor, 4, 4);
    heads_first = layout == "BNSD";
    const Shape q = by_head(query).shape, k = by_head(key).shape;
    batch = q[0], heads = q[1], queries = q[2], width = q[3];
    key_heads = k[1], keys = k[2], value_width = value.shape[3];
    require(k[3] == width, "query and key must have one head size");
    require(value_width <= width, "the head size of value must not exceed that of key");
    require(width <= 768, "the head size must be at most 768");
    require(k[0] == batch, "query and key must have one batch size", status);
    require(heads == head_count, "headNum must be the number of query heads", status);
    if (dtype == ACL_FLOAT && (width % 4 != 0 || value_width % 4 != 0)) {
      distrust("torch_npu avoids float32 attention with a head size that is no multiple of 4");
    }
    // Only the pages ask for these.
    check_shape(value, {key.shape[0], key.shape[1], key.shape[2], value_width});
    require(heads <= 256, "there must be at most 256 heads");
    require(batch <= 2 << 20, "the batch size must be at most 2M");
    require(std::max(queries, keys) <= 1 << 20, "the lengths must be at most 1M");
    result_shape = {query.shape[0], query.shape[1], query.shape[2], value_width};
    saved_shape = {batch, heads, queries, kCopies};
    add_workspace(1);
  }

  // The checks that empty inputs escape. Without a mask, the mode and the band mean nothing.
  void plan(const Tensor& given, int64_t mode, int64_t pre_tokens, int64_t next_tokens) {
    require(heads % key_heads == 0, "the key heads must divide the query heads", status);
    require(value_width > 0, "the head size of value must be positive");
    if (!given) return;
    require(given.dtype == ACL_BOOL || given.dtype == ACL_UINT8, "the mask must be bool or uint8",
            status);
    const auto is = [&](const Shape& shape) { return given.shape == shape; };
    const bool is_whole = is({queries, keys}) || is({1, 1, queries, keys}) ||
                          is({batch, 1, queries, keys}) || is({batch, heads, queries, keys});
    compressed = mode == kCausalFromStart || mode == kCausalFromEnd;
    if (compressed) {
      require(is({kCompressedSide, kCompressedSide}) ||
                  (is_whole && queries == kCompressedSide && keys == kCompressedSide),
              "sparseMode 2 and 3 need a mask of 2048 by 2048", status);
      mask = given;
      after = mode == kCausalFromEnd ? keys - queries : 0;
      return;
    }
    require(is_whole, "the mask must be [S, T], [1, 1, S, T], [B, 1, S, T] or [B, N, S, T]",
            status);
    mask = broadcast_to(given, {batch, heads, queries, keys});
    if (mode == kBand) before = pre_tokens, after = next_tokens;
  }

  template <class View>
  View by_head(const View& tensor) const {
    return heads_first ? tensor : transpose(tensor, {0, 2, 1, 3});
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

  // The product is a float32 before it is scaled. The mask then replaces it, even if it is NaN.
  Values scores(int64_t row, const Values& query, const Values& key) const {
    Values result(keys);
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
      score[j] = flag != 0 ? kMasked : f32(f32(dot(q, k, width)) * scale);
    }
    return result;
  }

  aclDataType dtype;
  double scale;
  int status;  // of a refusal by the tiling
  bool heads_first, compressed = false;
  int64_t batch, heads, key_heads, queries, keys, width, value_width;
  int64_t before = INT64_MAX, after = INT64_MAX;  // how far from its own position a query may look
  Shape result_shape, saved_shape;
  Tensor mask;
};

void write_zeros(std::vector<Output> outputs) {
  run([=] {
    for (const Output& output : outputs) output.write(Values(output.size()));
  });
}

using Unused = Optional<Untouched<In>>;
using UnusedOut = Optional<Untouched<Const<Out>>>;

}  // namespace

ACLNN_KERNEL(aclnnFlashAttentionScore, In query, In key, In value, Unused realShiftOptional,
             Unused dropMaskOptional, [[maybe_unused]] Unused paddingMaskOptional,
             Optional<In> attenMaskOptional, Optional<InInts> prefixOptional, double scaleValue,
             double keepProb, int64_t preTokens, int64_t nextTokens, int64_t headNum,
             char* inputLayout, int64_t innerPrecise, int64_t sparseMode, Const<Out> softmaxMaxOut,
             Const<Out> softmaxSumOut, [[maybe_unused]] UnusedOut softmaxOutOut,
             Const<Out> attentionOutOut) {
  require(inputLayout, "inputLayout is NULL", kParamNull);
  if (softmaxMaxOut.empty() && softmaxSumOut.empty() && attentionOutOut.empty()) return;
  // The wrapper drops the tiling's status, so on a chip its refusals may come only in phase 2.
  Attention a(query, key, value, inputLayout, headNum, scaleValue, kTilingError);
  check_features(realShiftOptional, dropMaskOptional, prefixOptional, keepProb, sparseMode,
                 a.status);
  check_same_dtype({query, attentionOutOut});
  check_dtypes({softmaxMaxOut, softmaxSumOut}, ACL_FLOAT);
  check_shape(attentionOutOut, a.result_shape);
  check_shape(softmaxMaxOut, a.saved_shape);
  check_shape(softmaxSumOut, a.saved_shape);
  if (key.empty()) return write_zeros({softmaxMaxOut, softmaxSumOut, attentionOutOut});
  a.plan(attenMaskOptional, sparseMode, preTokens, nextTokens);
  require(a.before > -a.keys && a.after > -a.queries && a.before >= -a.after,
          "preTokens and nextTokens leave no band", a.status);
  // Other values of innerPrecise change nothing. A band that leaves a row empty turns this on too.
  const bool clears_empty_rows =
      static_cast<uint8_t>(innerPrecise) == 2 || a.after < 0 || a.before < a.queries - a.keys;

  run([=] {
    a.check_triangle();
    const Values q = a.by_head(query).read(), k = a.by_head(key).read(),
                 v = a.by_head(value).read();
    Values result(attentionOutOut.size()), maxima(softmaxMaxOut.size()), sums(maxima.size());
    for (int64_t row = 0; row < a.rows(); ++row) {
      Values weights = a.scores(row, q, k);
      const double largest = *std::max_element(weights.begin(), weights.end());
      double total = 0;
      for (double& weight : weights) total += weight = f32(std::exp(weight - largest));
      if (largest == kMasked && clears_empty_rows) {
        std::fill(weights.begin(), weights.end(), 0);
        total = FLT_MAX;
      } else if (largest == kMasked) {
        // Every key weighs 1. One of the tilings also counts the masked padding of the row.
        total = (a.keys + 63) / 64 * 64;
      }
      // The weights are rounded before they are normalised, and after they are summed.
      weights = narrowed(a.dtype, std::move(weights));
      double* const out = result.data() + row * a.value_width;
      const double* terms = v.data() + a.first_key(row) * a.value_width;
      for (double weight : weights) {
        add_scaled(out, weight, terms, a.value_width);
        terms += a.value_width;
      }
      for (int64_t i = 0; i < a.value_width; ++i) out[i] = f32(out[i]) / f32(total);
      std::fill_n(maxima.data() + row * kCopies, kCopies, largest);
      std::fill_n(sums.data() + row * kCopies, kCopies, total);
    }
    a.by_head<Output>(attentionOutOut).write(narrowed(a.dtype, std::move(result)));
    softmaxMaxOut.write(maxima);
    softmaxSumOut.write(sums);
  });
}

// Despite their names, the saved maximum, sum and result are required.
ACLNN_KERNEL(aclnnFlashAttentionScoreGrad, In query, In keyIn, In value, In dy,
             Unused pseShiftOptional, Unused dropMaskOptional,
             [[maybe_unused]] Unused paddingMaskOptional, Optional<In> attenMaskOptional,
             Optional<In> softmaxMaxOptional, Optional<In> softmaxSumOptional,
             [[maybe_unused]] Unused softmaxInOptional, In attentionInOptional,
             Optional<InInts> prefixOptional, double scaleValue, double keepProb, int64_t preTokens,
             int64_t nextTokens, int64_t headNum, char* inputLayout,
             [[maybe_unused]] int64_t innerPrecise, int64_t sparseMode, Const<Out> dqOut,
             Const<Out> dkOut, Const<Out> dvOut, UnusedOut dpseOut) {
  require(inputLayout, "inputLayout is NULL", kParamNull);
  if (dqOut.empty() && dkOut.empty() && dvOut.empty()) return;
  // The wrapper reports the tiling's refusals as a NULL result.
  Attention a(query, keyIn, value, inputLayout, headNum, scaleValue, kParamNull);
  check_features(pseShiftOptional, dropMaskOptional, prefixOptional, keepProb, sparseMode,
                 a.status);
  require(softmaxMaxOptional && softmaxSumOptional, "the saved maximum or sum is NULL", a.status);
  require(!dpseOut || dpseOut.empty() || dpseOut.dtype == ACL_FLOAT,
          "without a bias, dpseOut must be NULL or empty");
  check_same_dtype({query, dy, attentionInOptional, dqOut, dkOut, dvOut});
  check_shape(dy, a.result_shape);
  check_shape(attentionInOptional, a.result_shape);
  check_shape(dqOut, query.shape);
  check_shape(dkOut, keyIn.shape);
  check_shape(dvOut, value.shape);
  if (dqOut.empty() || dkOut.empty()) return write_zeros({dqOut, dkOut, dvOut});
  for (const Tensor& saved : Tensors{softmaxMaxOptional, softmaxSumOptional}) {
    require(saved.dtype == ACL_FLOAT && saved.shape == a.saved_shape,
            "the saved maximum and sum must be float32 of shape [B, N, S, 8]", a.status);
  }
  a.plan(attenMaskOptional, sparseMode, preTokens, nextTokens);
  // One tiling checks the band even without a mask, and cuts its ends to 32 bits.
  if (sparseMode == kBand) {
    require(preTokens >= -a.keys && nextTokens >= -a.queries && preTokens >= -nextTokens,
            "preTokens and nextTokens leave no band", a.status);
    require(std::max(preTokens, nextTokens) <= INT32_MAX,
            "preTokens and nextTokens must fit in 32 bits", a.status);
  }

  run([=] {
    a.check_triangle();
    const Values q = a.by_head(query).read(), k = a.by_head(keyIn).read(),
                 v = a.by_head(value).read(), slopes = a.by_head(dy).read(),
                 result = a.by_head(attentionInOptional).read(), maxima = softmaxMaxOptional.read(),
                 sums = softmaxSumOptional.read();
    Values dq(q.size()), dk(k.size()), dv(v.size());
    for (int64_t row = 0; row < a.rows(); ++row) {
      const int64_t first = a.first_key(row);
      const double* const slope = slopes.data() + row * a.value_width;
      const double mean = f32(dot(slope, result.data() + row * a.value_width, a.value_width));
      // Nothing masks these again, so a fully masked row has gradients unless its sum is huge.
      Values weights = a.scores(row, q, k), score_slopes(a.keys);
      for (int64_t j = 0; j < a.keys; ++j) {
        const int64_t saved = row * kCopies + j % kCopies;  // a vector operation reads every copy
        weights[j] = f32(f32(std::exp(weights[j] - maxima[saved])) / sums[saved]);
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
    a.by_head<Output>(dqOut).write(narrowed(a.dtype, std::move(dq)));
    a.by_head<Output>(dkOut).write(narrowed(a.dtype, std::move(dk)));
    a.by_head<Output>(dvOut).write(narrowed(a.dtype, std::move(dv)));
  });
}
