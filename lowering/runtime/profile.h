// Has MSPTI time the devices' work, and tells which launch of which program each record is from.
#pragma once

#include <deque>
#include <set>

#include "cann/mspti.h"
#include "runtime/runtime.h"

namespace jax_aclnn {

class Profile {
 public:
  // One run of a program. It is false outside a profile.
  struct Run {
    explicit operator bool() const { return profile != nullptr; }
    void Kernel(Device& device, const Launch& launch, const std::string& scope,
                const std::function<void()>& enqueue) const;
    // Call it once that is enqueued.
    void Collective(Device& device, const Launch& launch, const std::string& scope) const;

    std::shared_ptr<Profile> profile;
    uint64_t program = 0, number = 0;
  };

  // A launch in a program.
  struct Site {
    std::string kernel, arguments, scope, source;
  };
  // What ran on a device. One launch may make several.
  struct Activity {
    bool is_collective;
    uint32_t device, stream;
    uint64_t start, end, correlation;
    std::string_view name, unit;  // MSPTI's. The unit is a kind of core, or an algorithm.
    const Site* site = nullptr;   // If it is from one of our programs,
    uint64_t run = 0;             // and then the run's number.
  };

  // Throws if MSPTI is missing, or in use.
  static std::shared_ptr<Profile> Start(Runtime& runtime);
  // `program` is a number that no other has.
  static Run BeginRun(uint64_t program, const std::string& name);
  // Waits for what the programs have enqueued. Throws if some of the records are missing.
  void Stop();

  // These are for afterwards.
  const std::vector<Activity>& activities() const { return activities_; }
  const std::string& ProgramOf(uint64_t run) const { return runs_[run]; }

  explicit Profile(Runtime& runtime) : api_(runtime.loader) {}

 private:
  struct Label {
    const Site* site;
    uint64_t run;
    uint32_t device;
  };

  static void TakeBuffer(uint8_t* buffer, size_t size, size_t valid_size);
  void Take(const mspti::Kind* record);
  Label LabelFor(const Run& run, Device& device, const Launch& launch, const std::string& scope);
  void Drain();
  void Unsubscribe();
  void Attribute();

  const mspti::Api api_;
  void* subscriber_ = nullptr;

  // MSPTI has one stack of ids for all threads, so this is held for the whole of a launch.
  std::mutex launch_mutex_;
  bool is_stopped_ = false;
  std::vector<std::string> runs_;
  std::map<std::pair<uint64_t, const Launch*>, Site> sites_;
  std::vector<Label> kernels_;                          // By the id that was pushed.
  std::map<uint32_t, std::vector<Label>> collectives_;  // In each device's order.
  std::set<Device*> devices_;

  std::mutex record_mutex_;
  std::vector<Activity> activities_;
  std::map<uint64_t, uint64_t> ids_;  // By MSPTI's own number for a kernel.
  std::set<std::string, std::less<>> names_;
};

}  // namespace jax_aclnn
