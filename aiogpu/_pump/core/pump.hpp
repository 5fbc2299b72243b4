// The threads that drive the scheduler, and the descriptor that wakes the event loop.
//
// The lock is never held across a device call, so the client's calls never wait for the device.
// One lead thread issues and polls; helpers only issue, and only while there is a backlog.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "copier.hpp"
#include "issuer.hpp"
#include "scheduler.hpp"
#include "thread_group.hpp"

namespace aiogpu {

struct PumpOptions {
  std::size_t max_streams = 32;
  int cores = 1;
  bool timed = false;
  Nanoseconds watchdog = 0;  // 0 for none
};

class Pump : public std::enable_shared_from_this<Pump> {
 public:
  // Takes work at once, but runs nothing until it is started.
  explicit Pump(const PumpOptions& options);
  ~Pump() { close_descriptor(); }
  void start(std::shared_ptr<Resources> resources);

  // Runs `action` on the scheduler under the lock, and wakes whoever then has something to do.
  template <class Action>
  auto with_scheduler(Action action) {
    const Visit visit(*this);
    return action(scheduler_);
  }

  int descriptor() const { return descriptor_; }
  // Takes up to `limit` notices. The descriptor becomes readable when there are more.
  // Returns whether the pump has halted.
  bool take_notices(std::vector<Notice>& taken, std::size_t limit);
  void clear_descriptor() const;
  void wake_loop();
  // Spins until there are notices, which saves a sleep and a wake. Call take_notices after it.
  bool peek(Nanoseconds patience);

  // Fails all that is left and tells the threads to end.
  void stop();
  bool join(Nanoseconds patience);
  void close_descriptor();

  std::uint64_t wakes() const { return wakes_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Visit {
    explicit Visit(Pump& pump) : pump(pump), lock(pump.mutex_, std::defer_lock) { acquire(lock); }
    ~Visit() { pump.announce(lock); }
    Pump& pump;
    Lock lock;
  };

  static void acquire(Lock& lock);
  // Releases the lock before it makes any system call.
  void announce(Lock& lock);
  bool claim_wake();
  void wake_loop_if_due(Lock& lock);

  void lead();
  void help();
  bool issue_one(Lock& lock);
  bool poll(Lock& lock, std::vector<Probe>& probes, Nanoseconds& nap);
  void spin(Lock& lock, Nanoseconds patience);
  void recruit();
  void copied(Operation& operation, Status status);
  void fault(Status status);
  void wind_down(Lock& lock);

  const PumpOptions options_;
  std::shared_ptr<Resources> resources_;
  std::optional<Issuer> issuer_;
  std::optional<Copier> copier_;

  std::mutex mutex_;
  Scheduler scheduler_;
  std::condition_variable lead_wake_;
  std::condition_variable helper_wake_;
  bool lead_asleep_ = false;
  bool fault_unseen_ = false;
  int helpers_ = 0;
  int helpers_asleep_ = 0;

  // Spinning threads watch these instead of the lock.
  alignas(64) std::atomic<std::uint64_t> news_{0};
  alignas(64) std::atomic<bool> has_notices_{false};
  std::atomic<bool> loop_may_sleep_{true};

  std::mutex descriptor_mutex_;
  int descriptor_;
  std::atomic<std::uint64_t> wakes_{0};
  ThreadGroup threads_;
};

}  // namespace aiogpu
