// Whether the pump should spin for the next submission once it has reported a completion.
//
// A task that awaits one launch after another submits again within microseconds, and waking the
// pump for that would double a short kernel's round trip. Requests that come at random times do
// not, and spinning for those wastes much of a core. So the pump lingers while that has paid off.
#pragma once

#include <algorithm>

#include "device.hpp"

namespace aiogpu {

class Linger {
 public:
  // Returns until when to spin.
  Nanoseconds after_completion(Nanoseconds time) {
    completed_at_ = time;
    return score_ >= kBestScore / 2 ? time + kLongest : time;
  }

  void note_submission(Nanoseconds time) {
    if (completed_at_ == 0) return;
    score_ = std::clamp(score_ + (time - completed_at_ < kLongest ? 1 : -3), 0, kBestScore);
    completed_at_ = 0;
  }

 private:
  // Long enough for a sleeping loop to wake, resume a task and launch.
  static constexpr Nanoseconds kLongest = 60 * kMicrosecond;
  static constexpr int kBestScore = 12;

  Nanoseconds completed_at_ = 0;
  int score_ = kBestScore;
};

}  // namespace aiogpu
