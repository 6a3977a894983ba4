#include "pjrt/follow_layout.h"

#include <algorithm>

#include "pjrt/launcher.h"

namespace jax_aclnn::pjrt {
namespace {

class Follower {
 public:
  Follower(const Instructions& program, const std::vector<Buffer>& homes, const Rank& rank,
           Stream& stream, std::vector<Launched>* log)
      : program_(program), homes_(homes), stream_(stream), log_(log), launcher_(program, rank) {}

  uint64_t Run() {
    size_t home = 0;
    for (; home < program_.parameters.size(); ++home) buffers_[home] = homes_[home];
    for (const auto& [slot, bytes] : program_.constants) buffers_[slot] = homes_[home++];
    while (next_ < program_.body.size()) {
      std::visit([&](const auto& instruction) { Step(instruction); }, program_.body[next_++]);
    }
    Require(next_place_ == layout_.places.size());
    for (const auto& [to, source, bytes] : layout_.copies) {
      stream_.EnqueueCopyOnDevice(At(to, bytes), At(source, bytes));
    }
    return largest_workspace_;
  }

 private:
  void Require(bool condition) const {
    if (!condition) throw Status(kInternal, program_.name + " does not follow its memory plan.");
  }

  Buffer At(Place place, size_t bytes) const {
    const Buffer& home = homes_[place.home];
    Require(place.offset <= home.bytes && bytes <= home.bytes - place.offset);
    return {bytes == 0 ? nullptr : static_cast<char*>(home.data) + place.offset, bytes};
  }

  Buffer TakePlace(size_t bytes) {
    Require(next_place_ < layout_.places.size());
    return At(layout_.places[next_place_++], bytes);
  }

  void Step(const Allocate& instruction) {
    buffers_[instruction.slot] = TakePlace(instruction.bytes);
  }
  void Step(const Free&) {}
  void Step(const Share& instruction) { buffers_[instruction.slot] = buffers_[instruction.source]; }
  void Step(const MakeUnique& instruction) {
    Buffer& buffer = buffers_[instruction.slot];
    const Buffer own = TakePlace(buffer.bytes);
    if (own.data != buffer.data) stream_.EnqueueCopyOnDevice(own, buffer);
    buffer = own;
  }
  void Step(const LaunchKernel& instruction) {
    const uint64_t workspace_bytes = launcher_.Enqueue(instruction, stream_);
    largest_workspace_ = std::max(largest_workspace_, workspace_bytes);
    if (log_) log_->push_back({&instruction.launch, workspace_bytes});
  }
  void Step(const Compute& instruction) { launcher_.Run(instruction); }
  void Step(const JumpIfEqual& instruction) {
    if (launcher_.IsTaken(instruction)) next_ = instruction.target;
  }
  template <typename NeedsTheHost>
  void Step(const NeedsTheHost&) {
    Require(false);
  }

  const Instructions& program_;
  const Layout& layout_ = *program_.layout;
  const std::vector<Buffer>& homes_;
  Stream& stream_;
  std::vector<Launched>* const log_;
  Launcher launcher_;
  std::vector<Buffer>& buffers_ = launcher_.buffers;
  size_t next_ = 0, next_place_ = 0;
  uint64_t largest_workspace_ = 0;
};

}  // namespace

uint64_t FollowLayout(const Instructions& program, const std::vector<Buffer>& homes,
                      const Rank& rank, Stream& stream, std::vector<Launched>* log) {
  return Follower(program, homes, rank, stream, log).Run();
}

}  // namespace jax_aclnn::pjrt
