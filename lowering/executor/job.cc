#include "executor/job.h"

#include <algorithm>
#include <cstdio>
#include <thread>

#include "base/reader.h"
#include "base/text.h"
#include "base/writer.h"

namespace jax_aclnn::executor {
namespace {

using namespace std::chrono_literals;

constexpr size_t kRunsRemembered = 16;
// How often the roll is called, and the store looked at, within the patience.
constexpr int kCalls = 6, kLooks = 24;

std::string Key(const JointRun& run, const std::string& topic) {
  return "run/" + run.circle + '/' + std::to_string(run.number) + '/' + topic;
}

std::string Topic(const char* kind, uint64_t number) {
  return kind + ('/' + std::to_string(number));
}

std::string AnswerKey(uint64_t call, int process) {
  return Topic("answer", call) + Topic("", process);
}

std::string Disagreement(const std::string& one, const std::string& its_program,
                         const std::string& other, const std::string& others_program) {
  return "The processes run different programs: " + one + " runs " + its_program + ", but " +
         other + " runs " + (its_program == others_program ? "another " : "") + others_program +
         ". All must make the same calls in the same order, with the same shapes, constants, "
         "meshes and settings. Pass what differs between them as an argument.";
}

}  // namespace

Job::Job(int process, std::vector<std::string> hosts, Clock::duration patience, Store store)
    : process(process), hosts_(std::move(hosts)), patience_(patience), store_(std::move(store)) {
  std::thread([this] {
    while (!has_left_) {
      std::this_thread::sleep_for(std::min<Clock::duration>(1s, patience_ / kLooks));
      FirstFailure ignored;  // The host is out of memory.
      ignored.Try([&] { Watch(); });
    }
  }).detach();
}

std::string Job::NameOf(int other) const {
  return "process " + std::to_string(other) + " (on " + hosts_.at(other) + ')';
}

std::optional<std::string> Job::Get(const std::string& key) {
  std::shared_lock lock(store_mutex_);
  return has_left_ ? std::nullopt : store_.try_get(key);
}

bool Job::Put(const std::string& key, const std::string& value) {
  std::shared_lock lock(store_mutex_);
  return !has_left_ && store_.put(key, value);
}

std::shared_ptr<JointRun> Job::Begin(JointProgram program) {
  CheckNotFailed();
  if (has_left_)
    throw Failure(kFailedPrecondition, "This process is exiting, and has left its job.");
  const auto run = std::make_shared<JointRun>(std::move(program));
  run->circle = run->processes.size() == hosts_.size()
                    ? "all"
                    : Join(run->processes, ",", [](int each) { return std::to_string(each); });
  std::lock_guard lock(mutex_);
  std::deque<Past>& latest = latest_[run->circle];
  run->number = latest.empty() ? 1 : latest.back().number + 1;
  run->is_first = !agreed_.count(run->fingerprint);
  latest.push_back({run->number, run->name, run->fingerprint});
  if (latest.size() > kRunsRemembered) latest.pop_front();
  for (Device* device : run->devices) {
    if (!std::count(devices_.begin(), devices_.end(), device)) devices_.push_back(device);
  }
  OldestRun();  // Forgets those that have ended.
  return runs_.emplace_back(run);
}

void Job::Publish(const JointRun& run, const std::string& topic, const std::string& value) {
  Put(Key(run, topic), value);
}

std::string Job::Await(const JointRun& run, const std::string& topic, const Check& check) {
  for (auto pause = 1ms;; pause = std::min(2 * pause, 100ms)) {
    if (auto value = Get(Key(run, topic))) return std::move(*value);
    CheckNotFailed();
    check();
    std::this_thread::sleep_for(pause);
  }
}

// It hears all before it judges. One that never comes is waiting for good in another run.
std::optional<Failure> Job::Confer(const JointRun& run, const char* occasion,
                                   std::optional<Failure> obstacle, const Check& check) {
  Writer own;
  own.Text(run.fingerprint).Text(run.name).Word(obstacle ? obstacle->code : 0);
  Publish(run, Topic(occasion, process), own.Text(obstacle ? obstacle->message : "").bytes);
  for (const int other : run.processes) {
    if (other == process) continue;
    const std::string bytes = Await(run, Topic(occasion, other), check);
    if (obstacle) continue;
    Reader reader(bytes);
    const std::string fingerprint = reader.Text(), name = reader.Text();
    if (fingerprint != run.fingerprint) {
      obstacle.emplace(kFailedPrecondition,
                       Disagreement(NameOf(process), run.name, NameOf(other), name));
    } else if (const auto code = static_cast<Code>(reader.Word())) {
      obstacle.emplace(code == kCancelled ? kFailedPrecondition : code,
                       "In " + NameOf(other) + ", " + name + " could not start: " + reader.Text());
    }
  }
  std::lock_guard lock(mutex_);
  if (!obstacle) agreed_.insert(run.fingerprint);
  return obstacle;
}

Buffer Job::Reserve(Device& device, size_t bytes) {
  std::unique_lock lock(mutex_);
  Allocation& memory = reserved_[&device];
  lock.unlock();
  if (!memory || memory->bytes < bytes) memory = device.Allocate(bytes);
  return *memory;
}

void Job::End(JointRun& run) {
  std::lock_guard lock(mutex_);
  run.has_returned = true;
}

void Job::NoteEnqueued(JointRun& run, Device& device, TurnRange turns) {
  std::lock_guard lock(mutex_);
  run.enqueued.emplace_back(&device, turns);
}

std::shared_ptr<JointRun> Job::OldestRun() {
  const auto has_finished = [](const auto& part) {
    return part.first->stream.turns().HaveFinished(part.second);
  };
  runs_.remove_if([&](const auto& run) {
    return run->has_returned &&
           std::all_of(run->enqueued.begin(), run->enqueued.end(), has_finished);
  });
  return runs_.empty() ? nullptr : runs_.front();
}

void Job::Fail(const std::string& cause) {
  Stop("The job has ended, because " + NameOf(process) + " failed: " + cause, /*is_news=*/true);
}

// It is printed too, since a process that is busy elsewhere may be killed before it can raise.
void Job::Stop(const std::string& reason, bool is_news) {
  std::vector<Device*> devices;
  {
    std::lock_guard lock(mutex_);
    if (failure_) return;
    failure_ = reason;
    devices = devices_;
  }
  std::fprintf(stderr, "jax_aclnn: %s\n", Printable(reason).c_str());
  if (!devices.empty()) Device::Lose(devices, reason);
  FirstFailure ignored;  // Then the others find that this one does not answer.
  if (is_news) ignored.Try([&] { Put("failure", reason); });
}

void Job::CheckNotFailed() const {
  std::lock_guard lock(mutex_);
  if (failure_) throw Failure(kFailedPrecondition, *failure_);
}

void Job::Leave() {
  FailIfLost();
  FirstFailure ignored;  // JAX's client may have been shut down.
  ignored.Try([&] {
    try {
      CheckNotFailed();
    } catch (const Failure& failure) {
      Put("failure", failure.message);  // The other thread may not have come to it yet.
    }
    Put(Topic("left", process), WriteAnswer());
  });
  std::lock_guard lock(store_mutex_);
  has_left_ = true;
}

void Job::FailIfLost() {
  std::unique_lock lock(mutex_);
  for (const Device* device : devices_) {
    const auto fault = device->stream.turns().lasting_fault();
    if (!fault) continue;
    lock.unlock();
    return Fail(fault->problem.substr(0, fault->problem.rfind("\nSo ")));
  }
}

void Job::Watch() {
  FailIfLost();
  FirstFailure ignored;  // While the store is out of reach, nobody is heard.
  ignored.Try([&] {
    if (const auto reason = Get("failure")) return Stop(*reason, /*is_news=*/false);
    AnswerCalls();
  });
  std::unique_lock lock(mutex_);
  const auto oldest = failure_ ? nullptr : OldestRun();
  lock.unlock();
  if (oldest && oldest == stalled_) return Investigate(*oldest);
  partners_.clear();
  stalled_ = oldest;
  stalled_since_ = Clock::now();
  if (!oldest) return;
  for (const int other : oldest->processes) {
    if (other != process) partners_[other] = {calls_.size(), stalled_since_, stalled_since_};
  }
}

void Job::AnswerCalls() {
  while (Get(Topic("call", calls_.size()))) {
    Put(AnswerKey(calls_.size(), process), WriteAnswer());
    calls_.push_back(Clock::now());
  }
}

void Job::Investigate(const JointRun& run) {
  FirstFailure ignored;
  ignored.Try([&] {
    const auto quiet_since =
        calls_.empty() ? stalled_since_ : std::max(stalled_since_, calls_.back());
    if (Clock::now() - quiet_since > patience_ / kCalls) {
      Put(Topic("call", calls_.size()), "roll");
      AnswerCalls();
    }
    for (auto each = partners_.begin(); each != partners_.end();) {
      each = Question(run, each->first, each->second) ? std::next(each) : partners_.erase(each);
    }
  });
  for (const auto& [other, partner] : partners_) {
    if (Clock::now() - partner.heard <= patience_) continue;
    return Stop("The job has ended, because " + NameOf(other) + " does not answer, while " +
                    run.name +
                    " waits for it. It has died, or one of us cannot reach JAX's "
                    "coordinator. Look at its output.",
                /*is_news=*/true);
  }
}

// False if there is nothing more to ask.
bool Job::Question(const JointRun& run, int other, Partner& partner) {
  const auto give_up = [&](const std::string& problem) {
    Stop("The job has ended, because " + NameOf(other) + problem, /*is_news=*/true);
    return false;
  };
  for (; partner.next_call < calls_.size(); ++partner.next_call) {
    const auto bytes = Get(AnswerKey(partner.next_call, other));
    if (!bytes) {
      const auto last_words = Get(Topic("left", other));
      if (!last_words) return true;
      const Answer last = ReadAnswer(*last_words, run.circle);
      return (!HasReached(run, other, last) || last.is_waiting) &&
             give_up(" has exited without running " + run.name + ". Look at its output.");
    }
    const Answer answer = ReadAnswer(*bytes, run.circle);
    partner.heard = Clock::now();
    if (HasReached(run, other, answer) || answer.is_compiling) partner.excused = partner.heard;
    // One that is itself waiting gets time to find out for whom.
    if (calls_[partner.next_call] - partner.excused < (answer.is_waiting ? 2 : 1) * patience_)
      continue;
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(patience_).count();
    return give_up(" has not reached " + run.name + " after " + std::to_string(seconds) +
                   " s. All processes must make the same calls in the same order. If it was only "
                   "busy, raise JAX_ACLNN_PROCESS_TIMEOUT.");
  }
  return true;
}

// Whether it has begun this run. The job ends if it has begun another in its place.
bool Job::HasReached(const JointRun& run, int other, const Answer& answer) {
  for (const Past& past : answer.latest) {
    if (past.number != run.number || past.fingerprint == run.fingerprint) continue;
    Stop(Disagreement(NameOf(process), run.name, NameOf(other), past.name), /*is_news=*/true);
  }
  return !answer.latest.empty() && answer.latest.back().number >= run.number;
}

std::string Job::WriteAnswer() {
  std::lock_guard lock(mutex_);
  Writer answer;
  answer.Word(compilations > 0).Word(OldestRun() != nullptr).Word(latest_.size());
  for (const auto& [circle, latest] : latest_) {
    answer.Text(circle).Word(latest.size());
    for (const Past& past : latest) answer.Word(past.number).Text(past.name).Text(past.fingerprint);
  }
  return answer.bytes;
}

Job::Answer Job::ReadAnswer(const std::string& bytes, const std::string& circle) {
  Reader reader(bytes);
  Answer answer{reader.Flag(), reader.Flag(), {}};
  for (size_t count = reader.Size(); count > 0; --count) {
    const bool is_ours = reader.Text() == circle;
    auto latest = reader.List([&] { return Past{reader.Size(), reader.Text(), reader.Text()}; });
    if (is_ours) answer.latest = std::move(latest);
  }
  return answer;
}

}  // namespace jax_aclnn::executor
