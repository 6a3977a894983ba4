// This process's part in a job of several, which talk through JAX's key-value store.
//
// They meet there only before a program's first run, and to learn why a run did not start. Once it
// has, HCCL tells none that another has failed. So a failure is published, and a thread looks for
// that. It also calls the roll when a run does not end, to find who has died or has never arrived.
#pragma once

#include <chrono>
#include <list>
#include <map>
#include <set>
#include <shared_mutex>

#include "executor/team.h"

namespace jax_aclnn::executor {

// Any thread may call these. They throw if the store cannot be reached.
struct Store {
  std::function<std::optional<std::string>(const std::string& key)> try_get;
  // False if the key has a value already, which then stays.
  std::function<bool(const std::string& key, const std::string& value)> put;
};

// A program whose collectives join several processes.
struct JointProgram {
  std::vector<int> processes;    // Sorted, and with this one.
  std::vector<Device*> devices;  // This process's.
  Group everyone;                // All its positions.
  std::string name, fingerprint;
};

struct JointRun : JointProgram {
  enum Stage { kBeforeHandshake, kRefused, kStarted };

  explicit JointRun(JointProgram program) : JointProgram(std::move(program)) {}

  std::atomic<Stage> stage{kBeforeHandshake};
  // The job fills in the rest.
  std::string circle;     // Stands for the processes.
  uint64_t number = 0;    // Among the runs of that circle, from 1.
  bool is_first = false;  // Whether they have yet to agree on this program.
  bool has_returned = false;
  std::vector<std::pair<Device*, TurnRange>> enqueued;
};

// It is never destroyed, because its thread may outlive everything else.
class Job {
 public:
  using Clock = std::chrono::steady_clock;
  // Called again and again during a wait, which it may end by throwing.
  using Check = std::function<void()>;

  // `hosts` are by process. Another process is given up on after `patience`.
  Job(int process, std::vector<std::string> hosts, Clock::duration patience, Store store);

  // All its processes must call this in the same order. Throws if the job has failed.
  std::shared_ptr<JointRun> Begin(JointProgram program);
  // It will enqueue nothing more.
  void End(JointRun& run);
  // Each of the run's processes tells the others its program, and its `obstacle` if it has one.
  // Returns why the run cannot start, and then does so in all of them.
  std::optional<Failure> Confer(const JointRun& run, const char* occasion,
                                std::optional<Failure> obstacle, const Check& check);
  // At least so many bytes, which stay for the next call. Only from within Device::Use.
  Buffer Reserve(Device& device, size_t bytes);

  // For what one process of a run has to tell the others.
  void Publish(const JointRun& run, const std::string& topic, const std::string& value);
  std::string Await(const JointRun& run, const std::string& topic, const Check& check);
  // Something must wait for these turns.
  void NoteEnqueued(JointRun& run, Device& device, TurnRange turns);

  // Ends the job in all processes, and loses every device that has been in a joint run.
  void Fail(const std::string& cause);
  void CheckNotFailed() const;
  // For exit. Afterwards the store is not used.
  void Leave();

  const int process;
  std::atomic<int> compilations{0};  // Under way. They excuse this process for being late.

 private:
  struct Past {
    uint64_t number;
    std::string name, fingerprint;
  };
  // What a process says at a roll call.
  struct Answer {
    bool is_compiling, is_waiting;
    std::vector<Past> latest;  // Of the asker's circle. The last is the newest.
  };
  // What is known of another process, while a run does not end.
  struct Partner {
    uint64_t next_call;
    Clock::time_point heard, excused;
  };

  std::optional<std::string> Get(const std::string& key);
  bool Put(const std::string& key, const std::string& value);
  std::string NameOf(int process) const;
  void Stop(const std::string& reason, bool is_news);

  // The watching thread's.
  void Watch();
  void FailIfLost();
  void AnswerCalls();
  void Investigate(const JointRun& run);
  bool Question(const JointRun& run, int other, Partner& partner);
  bool HasReached(const JointRun& run, int other, const Answer& answer);
  std::string WriteAnswer();
  static Answer ReadAnswer(const std::string& bytes, const std::string& circle);

  // With the mutex held. Null if all have ended.
  std::shared_ptr<JointRun> OldestRun();

  const std::vector<std::string> hosts_;
  const Clock::duration patience_;
  const Store store_;
  std::shared_mutex store_mutex_;  // Exclusive to leaving.
  std::atomic<bool> has_left_{false};

  mutable std::mutex mutex_;
  std::optional<std::string> failure_;
  std::list<std::shared_ptr<JointRun>> runs_;       // Those that may not have ended.
  std::map<std::string, std::deque<Past>> latest_;  // By circle.
  std::set<std::string> agreed_;                    // Fingerprints.
  std::vector<Device*> devices_;                    // Those that have been in a joint run.
  std::map<const Device*, Allocation> reserved_;

  // Only the watching thread has these.
  std::vector<Clock::time_point> calls_;  // When each roll call was seen.
  std::shared_ptr<JointRun> stalled_;
  Clock::time_point stalled_since_;
  std::map<int, Partner> partners_;
};

}  // namespace jax_aclnn::executor
