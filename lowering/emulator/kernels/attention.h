// What the attention kernels for training and for decoding share.
#pragma once

#include "emulator/kernel.h"
#include "emulator/kernels/cube.h"

namespace emulator {

// The order of a tensor's axes: B for the batch, S for the positions, and N for the heads of D
// elements each, or H for both of those at once.
class Layout {
 public:
  explicit Layout(std::string name) : name_(std::move(name)) {}
  int64_t rank() const { return static_cast<int64_t>(name_.size()); }
  bool joins_heads() const { return name_.back() == 'H'; }

  // A view of shape [B, N, S, D]. The count of heads matters only where they are joined.
  template <class View>
  View by_head(View tensor, int64_t heads) const {
    check_rank(tensor, rank(), rank());
    if (name_ == "BNSD") return tensor;
    if (joins_heads()) {
      require(heads > 0 && tensor.shape[2] % heads == 0, "the heads do not divide the last axis");
      tensor = with_unit_axis(tensor, 2);
      tensor.shape[2] = heads;
      tensor.shape[3] /= heads;
      tensor.strides[2] = tensor.shape[3] * tensor.strides[3];
    }
    return transpose(tensor, name_ == "SBH" ? Shape{1, 2, 0, 3} : Shape{0, 2, 1, 3});
  }

 private:
  std::string name_;
};

inline double dot(const double* a, const double* b, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += a[i] * b[i];
  return total;
}

// A factor of zero is not skipped: NaN or an infinity at a masked position spreads.
inline void add_scaled(double* totals, double factor, const double* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] += factor * terms[i];
}

// Turns scores into exp(score - largest), and returns their sum. A chip does so a tile at a time,
// so a first tile of nothing but -inf gives NaN. Here the first score to be read stands for that
// tile.
inline double exponentiate(Values& scores, double largest, int64_t first_read) {
  if (first_read < scores.count() && scores[first_read] == -INFINITY) largest = NAN;
  double total = 0;
  for (double& score : scores) total += score = f32(std::exp(score - largest));
  return total;
}

// In a wholly masked row every key weighs 1. A tiling may also count the row's masked padding.
inline double total_of_masked_row(int64_t keys) { return (keys + 63) / 64 * 64; }

}  // namespace emulator
