// A generated kernel, read from the text that the vendor's compiler would get.
//
// It takes only the forms that the compiler is known to turn into vector instructions, and repeats
// the mistakes that it is known to make.
#pragma once

#include "emulator/generated/core.h"

namespace emulator::generated {

class Function {
 public:
  // Throws std::exception if it refuses the text.
  explicit Function(std::string_view text);

  // From the block that the host passes, which starts with the hardware's sync address.
  std::vector<int64_t> read_arguments(std::string_view block, uint32_t blocks) const;
  // What a launch would read and write.
  std::vector<Range> ranges(const std::vector<int64_t>& arguments, uint32_t blocks) const;
  void run(const std::vector<int64_t>& arguments, uint32_t blocks) const;

  std::string name;

 private:
  friend class Parser;

  std::vector<Range> run(const std::vector<int64_t>& arguments, uint32_t blocks, bool is_dry) const;

  std::vector<Type> parameters_;  // They are the first values.
  std::vector<Step> body_;
  size_t value_count_ = 0, lane_count_ = 0, copy_count_ = 0;
};

// The device's address for signals between cores, which no kernel of ours uses.
uint64_t sync_address(int32_t device);

}  // namespace emulator::generated
