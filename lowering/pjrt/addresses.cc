#include "pjrt/addresses.h"

#include <algorithm>

namespace jax_aclnn::pjrt {
namespace {

constexpr size_t kMissesKept = 8;

bool HasTwoBits(uint64_t bits) { return (bits & (bits - 1)) != 0; }

}  // namespace

bool Binding::Fits(const std::vector<Buffer>& homes) const {
  for (size_t i = 0; i < homes.size(); ++i) {
    if (frozen[i] && frozen[i] != homes[i].data) return false;
  }
  return true;
}

// A parameter counts as moving after two moves. One is enough in the second run, or if few others
// move with it. So a new batch counts at once, and a state that is restored from a file does not.
void AddressHistory::NoteMoves(const std::vector<Buffer>& homes) {
  if (++runs_ == 1) previous_ = homes;
  moves_.resize(program_.parameters.size());
  const auto has_moved = [&](size_t i) { return homes[i].data != previous_[i].data; };
  size_t count = 0;
  for (size_t i = 0; i < moves_.size(); ++i) count += has_moved(i) && !HasTwoBits(moves_[i]);
  const uint64_t weight = runs_ == 2 || count <= kFew ? 0b11 : 0b1;
  for (size_t i = 0; i < moves_.size(); ++i) moves_[i] = moves_[i] << 1 | has_moved(i) * weight;
  previous_ = homes;
}

Binding AddressHistory::Observe(const std::vector<Buffer>& homes) {
  NoteMoves(homes);
  Binding binding;
  std::vector<size_t> moving;
  binding.frozen.reserve(homes.size());
  for (size_t i = 0; i < homes.size(); ++i) {
    binding.frozen.push_back(homes[i].data);
    // A new result lies wherever the pool puts it.
    const bool moves = i < moves_.size() ? HasTwoBits(moves_[i]) : i > program_.arena_home();
    if (moves && homes[i].bytes > 0) moving.push_back(i);
  }
  std::stable_sort(moving.begin(), moving.end(),
                   [&](size_t a, size_t b) { return homes[a].bytes < homes[b].bytes; });
  size_t room = std::max(kMostCopiedBytes, program_.layout->arena.bytes / 8);
  for (const size_t i : moving) {
    if (homes[i].bytes > room || binding.copied.size() == program_.layout->launches) break;
    room -= homes[i].bytes;
    binding.frozen[i] = nullptr;
    binding.copied.push_back(i);
  }
  return binding;
}

bool AddressHistory::NoteMiss(const Binding& binding, const std::vector<Buffer>& homes) {
  const bool repeats = std::any_of(misses_.begin(), misses_.end(),
                                   [&](const auto& earlier) { return binding.Fits(earlier); });
  if (misses_.size() == kMissesKept) misses_.pop_front();
  misses_.push_back(homes);
  return repeats;
}

}  // namespace jax_aclnn::pjrt
