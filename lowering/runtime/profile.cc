#include "runtime/profile.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "runtime/explain.h"

namespace jax_aclnn {
namespace {

constexpr mspti::Kind kKinds[] = {mspti::kKernel, mspti::kCommunication,
                                  mspti::kExternalCorrelation};
constexpr size_t kBufferBytes = size_t{8} << 20;
// Many more would not fit the 2 GB of a protocol buffer.
constexpr size_t kMostActivities = 4'000'000;

// MSPTI's callbacks take no argument of ours. It is never destroyed, since they may come at exit.
std::shared_ptr<Profile>& current() {
  static auto& profile = *new std::shared_ptr<Profile>;
  return profile;
}
std::atomic<bool> is_profiling{false};  // So that a run outside a profile takes no lock.

void GiveBuffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  *size = *buffer ? kBufferBytes : 0;
  *most_records = 0;
}

}  // namespace

std::shared_ptr<Profile> Profile::Start(Runtime& runtime) {
  const auto profile = std::make_shared<Profile>(runtime);
  const mspti::Api& api = profile->api_;
  JAX_ACLNN_CALL_MSPTI(api, msptiSubscribe, &profile->subscriber_, nullptr, nullptr);
  std::atomic_store(&current(), profile);
  Cleanup undo([&] {
    if (!is_profiling) profile->Unsubscribe();
  });
  JAX_ACLNN_CALL_MSPTI(api, msptiActivityRegisterCallbacks, GiveBuffer, TakeBuffer);
  for (const mspti::Kind kind : kKinds) JAX_ACLNN_CALL_MSPTI(api, msptiActivityEnable, kind);
  is_profiling = true;
  return profile;
}

Profile::Run Profile::BeginRun(uint64_t program, const std::string& name) {
  const auto profile = is_profiling ? std::atomic_load(&current()) : nullptr;
  if (!profile) return {};
  std::lock_guard lock(profile->launch_mutex_);
  if (profile->is_stopped_ || profile->kernels_.size() >= kMostActivities) return {};
  profile->runs_.push_back(name);
  return {profile, program, profile->runs_.size() - 1};
}

Profile::Label Profile::LabelFor(const Run& run, Device& device, const Launch& launch,
                                 const std::string& scope) {
  const auto [site, is_new] = sites_.try_emplace({run.program, &launch});
  if (is_new) site->second = {launch.kernel, FormatArguments(launch), scope, launch.source};
  devices_.insert(&device);
  return {&site->second, run.number, static_cast<uint32_t>(device.hardware_id)};
}

// A failure to push only leaves the kernel without its label.
void Profile::Run::Kernel(Device& device, const Launch& launch, const std::string& scope,
                          const std::function<void()>& enqueue) const {
  std::lock_guard lock(profile->launch_mutex_);
  uint64_t id = profile->kernels_.size();
  if (profile->is_stopped_ || id >= kMostActivities) return enqueue();
  profile->kernels_.push_back(profile->LabelFor(*this, device, launch, scope));
  const mspti::Api& api = profile->api_;
  const int status = api.msptiActivityPushExternalCorrelationId(mspti::kFirstCustomId, id);
  Cleanup pop([&] {
    if (status == mspti::kSuccess)
      api.msptiActivityPopExternalCorrelationId(mspti::kFirstCustomId, &id);
  });
  enqueue();
}

// Its call may wait for other threads, so it can hold no id on the stack.
void Profile::Run::Collective(Device& device, const Launch& launch,
                              const std::string& scope) const {
  std::lock_guard lock(profile->launch_mutex_);
  if (profile->is_stopped_) return;
  const Label label = profile->LabelFor(*this, device, launch, scope);
  profile->collectives_[label.device].push_back(label);
}

void Profile::TakeBuffer(uint8_t* buffer, size_t, size_t valid_size) {
  const auto profile = buffer ? std::atomic_load(&current()) : nullptr;
  // MSPTI keeps its place in the thread until the end of a buffer, so all must be read.
  for (mspti::Kind* record = nullptr;
       profile &&
       profile->api_.msptiActivityGetNextRecord(buffer, valid_size, &record) == mspti::kSuccess;) {
    FirstFailure ignored;  // The host is out of memory, and this thread is not ours.
    ignored.Try([&] { profile->Take(record); });
  }
  std::free(buffer);
}

void Profile::Take(const mspti::Kind* record) {
  std::lock_guard lock(record_mutex_);
  if (activities_.size() >= kMostActivities) return;
  const auto keep = [&](const char* name) -> std::string_view {
    return *names_.emplace(name ? name : "").first;
  };
  const auto add = [&](const auto& each, const char* unit) {
    activities_.push_back({each.kind == mspti::kCommunication, each.device, each.stream, each.start,
                           std::max<uint64_t>(+each.start, +each.end), each.correlation,
                           keep(each.name), keep(unit)});
  };
  if (*record == mspti::kKernel) {
    const auto& kernel = *reinterpret_cast<const mspti::KernelRecord*>(record);
    add(kernel, kernel.type);
  } else if (*record == mspti::kCommunication) {
    const auto& collective = *reinterpret_cast<const mspti::CommunicationRecord*>(record);
    add(collective, collective.algorithm);
  } else if (*record == mspti::kExternalCorrelation) {
    const auto& link = *reinterpret_cast<const mspti::CorrelationRecord*>(record);
    if (link.external_kind == mspti::kFirstCustomId) ids_[+link.correlation] = link.external;
  }
}

// MSPTI's own threads read the devices, and nothing tells when they have caught up.
void Profile::Drain() {
  constexpr int kQuietRounds = 3, kMostRounds = 400;
  size_t count = 0;
  for (int round = 0, quiet = 0; quiet < kQuietRounds && round < kMostRounds; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(25));
    api_.msptiActivityFlushAll(1);
    std::lock_guard lock(record_mutex_);
    quiet = std::exchange(count, activities_.size()) == activities_.size() ? quiet + 1 : 0;
  }
}

// Disabling fetches what the devices still hold, so the last flush comes after it.
void Profile::Unsubscribe() {
  for (const mspti::Kind kind : kKinds) api_.msptiActivityDisable(kind);
  api_.msptiUnsubscribe(subscriber_);
  api_.msptiActivityFlushAll(1);
  std::atomic_store(&current(), {});
}

void Profile::Stop() {
  is_profiling = false;
  {
    std::lock_guard lock(launch_mutex_);
    is_stopped_ = true;
  }
  FirstFailure ignored;  // Whoever reads the results will hear of a fault.
  for (Device* device : devices_) {
    ignored.Try([&] { device->Await({1, device->stream.turns().ended()}); });
  }
  if (!devices_.empty()) Drain();
  Unsubscribe();
  Attribute();
  if (activities_.empty() && !kernels_.empty()) {
    throw Error(Error::kRefused, "MSPTI recorded none of the launches",
                "An older MSPTI needs LD_PRELOAD=" + api_.path.string() +
                    ". It may not work with ASCEND_RT_VISIBLE_DEVICES.");
  }
  if (std::max(activities_.size(), kernels_.size()) >= kMostActivities) {
    throw Error(Error::kRefused, "It holds only the first four million kernels",
                "Profile fewer steps.");
  }
}

void Profile::Attribute() {
  std::sort(activities_.begin(), activities_.end(),
            [](const Activity& a, const Activity& b) { return a.start < b.start; });
  const auto give = [](Activity& activity, const Label& label) {
    // A kernel that another thread launched meanwhile, as HCCL does, gets the id too.
    if (label.device != activity.device) return;
    activity.site = label.site;
    activity.run = label.run;
  };
  std::map<uint32_t, std::vector<Activity*>> collectives;
  for (Activity& activity : activities_) {
    if (activity.is_collective) {
      collectives[activity.device].push_back(&activity);
    } else if (const auto id = ids_.find(activity.correlation);
               id != ids_.end() && id->second < kernels_.size()) {
      give(activity, kernels_[id->second]);
    }
  }
  // They run in order. But if some are not ours, or are missing, there is no telling which.
  for (const auto& [device, found] : collectives) {
    const std::vector<Label>& labels = collectives_[device];
    if (labels.size() != found.size()) continue;
    for (size_t i = 0; i < found.size(); ++i) give(*found[i], labels[i]);
  }
}

}  // namespace jax_aclnn
