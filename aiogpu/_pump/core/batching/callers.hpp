// What a function's requests have shown of its callers, which says whether more are worth awaiting.
//
// A *returning* caller sends its next request as soon as it has an answer: it has a slot, or it is
// a task that awaits one call after another. If batches did not wait for such callers, they would
// settle into small groups that take turns, and each group would pay for a whole replay.
#pragma once

#include <algorithm>
#include <bitset>
#include <utility>

#include "core/duration_history.hpp"

namespace aiogpu {

class Callers {
 public:
  // For a request without a slot.
  void note_request(Nanoseconds time, const void* bucket, bool is_returning) {
    const bool is_alike = std::exchange(last_bucket_, bucket) == bucket;
    const bool is_in_time = is_returning && is_alike && time < end_of_patience();
    returns_in_a_row_ = is_in_time ? returns_in_a_row_ + 1 : 0;
    if (!is_in_time) awaited_ = 0;
    note_arrival(time, is_returning);
    if (!is_alike) followed_.reset();  // a burst for other buckets is no reason to wait
  }

  void note_arrival(Nanoseconds time, bool is_returning = false) {
    const Nanoseconds gap = std::max<Nanoseconds>(time - last_arrival_, 0);
    const bool follows = last_arrival_ > answered_at_ && (gap < kRequestGap || is_returning);
    if (follows) pace_ += (std::min(gap, quickest_batch_) - pace_) / kRecentGaps;
    (followed_ <<= 1)[0] = follows;
    last_arrival_ = std::max(last_arrival_, time);
    are_all_back_ = awaited_ > 0 && --awaited_ == 0;
  }

  void note_start(Nanoseconds time) {
    if (time >= end_of_patience()) awaited_ = 0;
  }

  // `present` counts the requests that wait or run, those of the batch that has ended included.
  void note_answers(Nanoseconds time, Nanoseconds duration, std::size_t present,
                    std::size_t returning) {
    count_ = std::max(present + awaited_, count_ * 15 / 16);
    awaited_ += returning;
    answered_at_ = time;
    quickest_batch_ = std::min(quickest_batch_, duration);
    last_batch_ = duration;
  }

  // The most that there have lately been at once.
  std::size_t count() const { return count_; }
  bool are_awaited() const { return awaited_ > 0; }
  // Without slots, and to one bucket.
  bool all_return() const { return returns_in_a_row_ >= std::max<std::size_t>(count_, 1); }
  bool is_overdue(Nanoseconds age_of_batch) const {
    return age_of_batch > 2 * last_batch_ + round();
  }

  // Callers that all share one batch leave the device idle while the loop answers them. In two
  // groups one runs meanwhile, but that costs another replay, which may or may not overlap the
  // first. At this ratio, either choice is at most a quarter slower than the better one.
  bool gain_from_two_groups() const { return 3 * round() >= 2 * quickest_batch_; }

  // The first requests of a burst would each take a replica, and leave none for the rest. The more
  // batches are running, the less a small one adds, so the longer a pause in the burst may be.
  Nanoseconds end_of_burst(std::size_t running) const {
    if (awaited_ > 0) return end_of_patience();
    const Nanoseconds gaps = are_all_back_ ? 0 : std::max<std::size_t>(running, followed_.any());
    return gaps > 0 ? last_arrival_ + gaps * kRequestGap : 0;
  }

  // Whether the burst is likely to end sooner than a nap would.
  bool are_nearly_in(Nanoseconds time, std::size_t running) const {
    if (awaited_ == 0) return running == 0;
    return Nanoseconds(awaited_) * pace_ < 2 * kRequestGap && time < last_arrival_ + kRequestGap;
  }

 private:
  // A burst has ended once no request has come for this long. The loop takes under 10 us each.
  static constexpr Nanoseconds kRequestGap = 25 * kMicrosecond, kRecentGaps = 16;
  // The next caller may take a tenth of a batch's time or twice the usual, and the first must wake
  // the loop. On a virtual machine, shorter limits than these broke groups up every few rounds.
  static constexpr Nanoseconds kPatiencePerBatch = 10, kLoopWake = 300 * kMicrosecond;
  static constexpr Nanoseconds kLeastPatience = 100 * kMicrosecond,
                               kMostPatience = 2 * kMillisecond;

  // How long all of them take to call once.
  Nanoseconds round() const { return count_ * pace_; }
  Nanoseconds end_of_patience() const {
    return std::max(last_arrival_, answered_at_ + kLoopWake) +
           std::clamp(std::max(last_batch_ / kPatiencePerBatch, 2 * pace_), kLeastPatience,
                      kMostPatience);
  }

  std::size_t count_ = 0, awaited_ = 0, returns_in_a_row_ = 0;
  const void* last_bucket_ = nullptr;
  Nanoseconds last_arrival_ = 0, answered_at_ = 0, last_batch_ = 0;
  Nanoseconds pace_ = 0;  // the usual time between two requests of a burst
  Nanoseconds quickest_batch_ = kUnknownDuration;
  // Whether the last two requests were within a burst. The first after one may well begin another.
  std::bitset<2> followed_;
  bool are_all_back_ = false;
};

}  // namespace aiogpu
