// Whether it pays for the pump and the loop to stay awake between one operation and the next.
//
// A task that awaits one launch after another submits again within microseconds, and waking the
// pump for that would double a short kernel's round trip. Requests that come at random times,
// thousands a second, do not, and spinning for those would waste much of a core.
#pragma once

#include <atomic>
#include <bitset>

#include "core/device.hpp"

namespace aiogpu {

class Linger {
 public:
  // For any thread. The rest is for the pump's lead.
  bool pays() const { return pays_.load(std::memory_order_relaxed); }

  // Returns until when to spin.
  Nanoseconds after_completion(Nanoseconds time) {
    completed_at_ = time;
    return pays() ? time + kLongest : time;
  }

  void note_submission(Nanoseconds time) {
    if (completed_at_ == 0) return;
    const Nanoseconds gap = time - completed_at_;
    completed_at_ = 0;
    misses_ <<= 1;
    misses_[0] = kLongest < gap && gap < kSeldom;
    if (const bool few = misses_.count() <= 1; few != pays()) pays_ = few;
  }

 private:
  // Long enough for a sleeping loop to wake, resume a task and launch.
  static constexpr Nanoseconds kLongest = 80 * kMicrosecond;
  // Spinning in vain this seldom costs little.
  static constexpr Nanoseconds kSeldom = kMillisecond;

  Nanoseconds completed_at_ = 0;
  std::bitset<12> misses_;
  alignas(64) std::atomic<bool> pays_{true};
};

}  // namespace aiogpu
