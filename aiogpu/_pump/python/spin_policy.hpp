// Decides when the loop should spin for a completion rather than sleep.
//
// Sleeping and being woken costs the loop 15 to 100 us, which matters only to short work with
// little else in flight. For such work a callback keeps the loop turning until the work is due.
#pragma once

#include "../core/outbox.hpp"
#include "../core/pacing.hpp"

namespace aiogpu {

class SpinPolicy {
 public:
  // Returns whether the work is short enough to wait for.
  bool expect(const Work& work, std::size_t in_flight) {
    if (in_flight >= kMostInFlight || !work.fits_staging()) return false;
    Nanoseconds expected = 0;
    for (const Command& command : work.commands) expected += expected_duration(command);
    if (work.batching == Batching::kParallel) expected /= kGraphBranches;
    // A batch is allowed about the time that binding it has just taken.
    const Nanoseconds issuing = work.commands.size() * kMicrosecond;
    if (expected > kLongestWait + issuing || issuing > 2 * kLongestWait) return false;
    const Nanoseconds time = now();
    if (in_flight == 0) due_ = 0;
    due_ = std::min(std::max(due_, time + kMargin) + expected + issuing,
                    time + kMargin + kLongestWait + 2 * issuing);
    return true;
  }

  // The pump was asleep, or work has been let go again.
  void expect_after_wake() { due_ = std::max(due_, now() + kMargin) + kWake; }

  // Returns whether the caller has to schedule the callback.
  bool schedule() {
    if (!scheduled_) turn_at_ = now();
    return !std::exchange(scheduled_, true);
  }

  // From the callback, which shows that the loop has had a turn. Returns whether to go again.
  bool end_turn(std::size_t in_flight) {
    turn_at_ = now();
    return scheduled_ = in_flight > 0 && in_flight <= kMostInFlight && turn_at_ < due_;
  }

  // A task that spins inside `await` keeps the loop from its sockets and timers, so all such
  // spins between two turns share one allowance.
  Nanoseconds deadline(bool inside_await) const {
    if (!scheduled_) return 0;
    return std::min(due_, inside_await ? turn_at_ + kLongestWait : now() + kMargin);
  }

 private:
  static constexpr Nanoseconds kMargin = 25 * kMicrosecond;
  static constexpr Nanoseconds kWake = 60 * kMicrosecond;
  static constexpr Nanoseconds kLongestWait = 200 * kMicrosecond;
  static constexpr std::size_t kMostInFlight = 32;

  Nanoseconds due_ = 0;
  Nanoseconds turn_at_ = 0;
  bool scheduled_ = false;
};

}  // namespace aiogpu
