// A JAX array's buffer on one device. It is always dense and row-major.
#pragma once

#include <vector>

#include "pjrt/event.h"

namespace jax_aclnn::pjrt {

// By the name that JAX has for it.
ElementType ElementNamed(std::string_view name);

struct ArrayType {
  // Refuses an element type that the platform lacks.
  size_t bytes() const;
  std::string Describe() const;

  ElementType element;
  std::vector<int64_t> dims;
  bool is_on_host = false;
};

class Array {
 public:
  Array(ArrayType type, Allocation memory, Event ready)
      : type(std::move(type)), ready(std::move(ready)), memory_(std::move(memory)) {}

  Device& device() const { return *ready.device; }
  // Throws if the array was deleted or donated.
  Allocation memory() const;
  // The caller owns the result.
  Array* CopyTo(const MemorySpace& space) const;
  bool IsDeleted() const;
  void Delete();
  // Takes back a donation that was never used.
  void Restore(Allocation memory);

  const ArrayType type;
  const Event ready;

 private:
  mutable std::mutex mutex_;
  Allocation memory_;
};

}  // namespace jax_aclnn::pjrt
