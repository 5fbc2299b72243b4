// Decides when the loop should spin for a completion rather than sleep.
//
// Sleeping and being woken costs the loop about 20 us, which matters only to short work with
// little else in flight. For such work a callback keeps the loop turning until the work is due.
#pragma once

#include <utility>

#include "../core/captured.hpp"
#include "../core/pacing.hpp"

namespace aiogpu {

class SpinPolicy {
 public:
  explicit SpinPolicy(bool always) : always_(always) {}

  // Returns whether the work is short enough to spin for.
  bool expect(const Work& work, std::size_t in_flight) {
    if (work.is_call()) return false;  // its thread needs the GIL
    if (always_) return true;
    if (!is_light(in_flight + 1) || !work.fits_staging()) return false;
    Nanoseconds expected = work.graphs ? work.graphs->least_duration() : 0;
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

  // The pump was asleep, or held work has been let go.
  void expect_after_wake() { due_ = std::max(due_, now() + kMargin) + kPumpWake; }

  // With more in flight, one wake serves many completions and spinning would gain nothing.
  bool is_light(std::size_t in_flight) const { return always_ || in_flight <= kMostInFlight; }
  bool is_due() const { return always_ || now() < due_; }

  // Whether submissions have been following completions at once, as when a task awaits one launch
  // after another. Only then is it worth keeping both threads awake between launches. For requests
  // that come at random, thousands a second, that would waste half a core.
  bool is_back_to_back() const { return always_ || score_ >= kBestScore / 2; }
  void note_completions() { completed_at_ = now(); }
  void note_submission() {
    if (completed_at_ == 0) return;
    const Nanoseconds gap = now() - std::exchange(completed_at_, 0);
    score_ = std::clamp(score_ + (gap < kShortGap || gap > kIdleGap ? 1 : -3), 0, kBestScore);
  }

  void begin_turn() { turn_at_ = now(); }
  // Whether other callbacks have run for long since `begin_turn`.
  bool turn_was_long() const { return now() - turn_at_ > kLongTurn; }

  Nanoseconds deadline_in_callback() const { return until(now() + kMargin); }
  // A task that spins inside `await` keeps the loop from its sockets and timers, so all such
  // spins between two turns share one allowance.
  Nanoseconds deadline_in_await() const { return until(turn_at_ + kLongestWait); }

 private:
  static constexpr Nanoseconds kMargin = 25 * kMicrosecond;
  static constexpr Nanoseconds kPumpWake = 60 * kMicrosecond;
  static constexpr Nanoseconds kLongestWait = 200 * kMicrosecond;
  static constexpr Nanoseconds kLongTurn = 50 * kMicrosecond;
  static constexpr std::size_t kMostInFlight = 32;
  static constexpr Nanoseconds kShortGap = 50 * kMicrosecond;
  static constexpr Nanoseconds kIdleGap = kMillisecond;  // spinning this seldom costs little
  static constexpr int kBestScore = 12;

  Nanoseconds until(Nanoseconds limit) const { return always_ ? limit : std::min(due_, limit); }

  const bool always_;
  Nanoseconds due_ = 0;
  Nanoseconds turn_at_ = 0;
  Nanoseconds completed_at_ = 0;
  int score_ = kBestScore;
};

}  // namespace aiogpu
