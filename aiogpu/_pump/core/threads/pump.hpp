// The threads that drive the scheduler.
//
// The lock is never held across a device call, so the client's calls never wait for the device.
// One lead thread admits, issues and polls; helpers only issue, and only while there is a backlog.
// Whoever takes the lock for the client empties the inbox first, so the scheduler is up to date.
#pragma once

#include <condition_variable>
#include <memory>
#include <optional>

#include "core/issuing/copier.hpp"
#include "core/issuing/issuer.hpp"
#include "core/statistics.hpp"
#include "core/thread_group.hpp"
#include "handover.hpp"
#include "inbox.hpp"
#include "linger.hpp"
#include "outbox.hpp"

namespace aiogpu {

struct PumpOptions {
  std::size_t max_streams = 32;
  int cores = 1;
  bool timed = false;
  Nanoseconds watchdog = 0;  // 0 for none
  std::size_t trace_capacity = 0;
  bool always_spin = false;  // never nap while work is on the device
  bool serial = false;       // see Scheduler
};

class Pump : public std::enable_shared_from_this<Pump> {
 public:
  // Takes work at once, but runs nothing until it is started.
  explicit Pump(const PumpOptions& options)
      : trace{options.trace_capacity, {}},
        options_(options),
        scheduler_(options.max_streams, options.serial) {
    scheduler_.makes_bundles = !options.serial && !options.timed;
  }
  void start(std::shared_ptr<StreamStock> streams);

  // To submit, fill in a draft, with a ClientRecord for its client, and post it.
  std::uint64_t request_check() { return inbox_.request_check(); }
  Inbox::Entry& draft();
  // Returns whether the lead was asleep.
  bool post();
  // In place of `post`, for a call. True if it is granted at once, and then no message says so.
  bool post_call();
  // Has the lead awake for this long, so that it need not be woken for work that is on its way.
  void keep_awake(Nanoseconds duration);

  // Runs `action` on the scheduler under the lock, and wakes whoever then has something to do.
  template <class Action>
  auto with_scheduler(Action action) {
    const Visit visit(*this);
    return action(scheduler_);
  }
  // Gives every record so far its `ref`.
  void flush() { const Visit visit(*this); }

  // In calls.cpp, for the thread that makes a granted call. They may block. If `begin_call` returns
  // true, `end_call` must follow.
  bool begin_call(const ClientRecord& record);
  void end_call(Operation& call, bool failed);
  // Begins the queue's granted batch, which takes its rows. Null if there is none.
  Operation* begin_batch(const BatchQueue& queue);
  // Fills the inputs of such a batch's function, on the call's stream.
  Status upload_rows(const Operation& call, const BatchRows& rows);

  // Halts if the device is lost, though no work of ours has met the fault. For any thread.
  bool check_health();

  // Fails all that is left and tells the threads to end.
  void stop();
  bool join(Nanoseconds timeout);

  Outbox outbox;
  Linger linger;
  // Only within with_scheduler.
  alignas(64) Counters counters;
  Trace trace;

 private:
  struct Visit {
    explicit Visit(Pump& pump) : pump(pump), lock(pump.lock_for_client()) { pump.admit(true); }
    ~Visit() { pump.announce(lock); }
    Pump& pump;
    Lock lock;
  };

  Lock lock_for_client();
  // Without `all`, leaves what asked for a check of the default stream that has not been taken.
  void admit(bool all);
  // Returns whether the loop must be woken.
  bool publish();
  void publish_and_wake(Lock& lock);
  // Releases the lock before it makes any system call.
  void announce(Lock& lock);
  void halt(Failure failure);

  // In pump_copies.cpp. The first is for an operation that the issuer has left as Issued::kCopying.
  void start_copying(Operation& operation);
  void start_staging(Operation& operation);
  void finish_copying(Operation& operation, Status status);
  void start_unpacking();

  Operation* begin_call(const std::function<Ref()>& find);
  bool advance_call(Operation& call);
  void order_after_calls(Submission& submission) const;

  // In pump_threads.cpp.
  void lead();
  void help();
  bool has_submissions() const {
    return inbox_.size() > 0 || inbox_.checks_requested() > last_check_;
  }
  void read_inbox(Lock& lock);
  void catch_up(Lock& lock);
  void advance_batches(Lock& lock);
  void make_way_for_client(Lock& lock);
  bool issue_some(Lock& lock);
  IssueResult issue(Operation& operation);
  void note_issued(const IssueResult& result);
  bool poll(Lock& lock, std::vector<Query>& queries, Nanoseconds& nap);
  void rest(Lock& lock, std::optional<Nanoseconds> nap);
  void spin(Lock& lock, Nanoseconds timeout);
  void share_core();
  void sleep(Lock& lock, std::optional<Nanoseconds> nap);
  void gather_requests(Lock& lock, Nanoseconds nap);
  void recruit(std::size_t backlog);
  void wind_down(Lock& lock);

  Inbox inbox_;
  Handover handover_;
  const PumpOptions options_;
  std::shared_ptr<StreamStock> streams_;
  std::shared_ptr<Resources> resources_;
  std::optional<Issuer> issuer_;
  std::optional<Copier> uploader_, downloader_;  // apart, since the bus goes both ways at once
  std::mutex call_lane_mutex_;                   // taken before `mutex_`

  alignas(64) std::mutex mutex_;
  Scheduler scheduler_;
  std::vector<Message> messages_;
  std::uint64_t last_check_ = 0;
  std::uint64_t last_idle_check_ = 0;
  std::condition_variable lead_wake_;
  std::condition_variable helper_wake_;
  Nanoseconds lead_awake_until_ = 0;
  bool lead_asleep_ = false;
  bool halt_published_ = false;
  int helpers_ = 0;
  int helpers_asleep_ = 0;

  // The lead's own.
  Nanoseconds offered_at_ = 0, inbox_read_at_ = 0;
  bool bundling_ = false;  // the last launch could have been, and the loop is behind
  Nanoseconds client_waited_at_ = 0;
  Nanoseconds loop_awake_at_ = 0;  // when the loop's thread was last known to be, or was nudged
  Nanoseconds crowded_until_ = 0, crowded_for_ = 0;

  // Threads that wait for the lock on the client's behalf.
  std::atomic<int> clients_waiting_{0};
  // A spinning lead watches this instead of the lock.
  alignas(64) std::atomic<std::uint64_t> changes_{0};
  // The lead is asleep, gone or yet to start, so it will not see a post by itself.
  alignas(64) std::atomic<bool> inbox_unwatched_{true};
  // It will be back so soon that a request need not wake it.
  std::atomic<bool> gathering_requests_{false};
  alignas(64) ThreadGroup threads_;
};

}  // namespace aiogpu
