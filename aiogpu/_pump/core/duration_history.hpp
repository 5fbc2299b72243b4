// How long one piece of device code, such as a kernel or a graph, has taken of late.
// It only gives hints: a race between threads can make one stale, which does no harm.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "device.hpp"

namespace aiogpu {

// Larger than any limit it is compared with, yet safe to add up.
inline constexpr Nanoseconds kUnknownDuration = Nanoseconds{1} << 42;

// Polling only tells that work ended between two polls.
struct Measurement {
  Nanoseconds at_least;
  Nanoseconds at_most;
};

class alignas(64) DurationHistory {
 public:
  Nanoseconds expected() const { return expected_.load(kRelaxed); }

  // The age before which a run of this size is very unlikely to end. It is 0 unless runs of this
  // size have been taking much the same time. A kernel's size is its number of blocks.
  Nanoseconds earliest_end(std::uint64_t size) const {
    return size == size_.load(kRelaxed) ? earliest_end_.load(kRelaxed) : 0;
  }

  void add(std::uint64_t size, Measurement measured) {
    // The loop's thread reads `expected` at every launch, and would have to fetch it again.
    const Nanoseconds before = expected();
    if (before < kTiny && std::abs(measured.at_most - before) < before / 2) return;
    set_expected(measured.at_most);

    if (size_.exchange(size, kRelaxed) != size) count_.store(0, kRelaxed);
    const std::size_t count = count_.fetch_add(1, kRelaxed) + 1;
    // The lower bound, so that a pump that oversleeps does not learn to sleep longer still.
    samples_[(count - 1) % kSamples].store(measured.at_least, kRelaxed);
    Nanoseconds least = kUnknownDuration, most = 0;
    for (std::size_t i = 0; i < std::min(count, kSamples); ++i) {
      const Nanoseconds sample = samples_[i].load(kRelaxed);
      least = std::min(least, sample);
      most = std::max(most, sample);
    }
    const Nanoseconds earliest = count < kSamples / 2 ? 0 : least - (most - least);
    earliest_end_.store(std::max<Nanoseconds>(earliest, 0), kRelaxed);
  }

  // For a duration that was worked out rather than measured.
  void set_expected(Nanoseconds duration) {
    expected_.store(std::max<Nanoseconds>(duration, 1), kRelaxed);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  static constexpr Nanoseconds kTiny = 40 * kMicrosecond;
  // With eight, about one in a thousand evenly spread durations comes before `earliest_end`.
  static constexpr std::size_t kSamples = 8;

  std::atomic<Nanoseconds> expected_{kUnknownDuration};
  std::atomic<Nanoseconds> earliest_end_{0};
  std::atomic<std::uint64_t> size_{0};
  std::atomic<std::size_t> count_{0};
  std::array<std::atomic<Nanoseconds>, kSamples> samples_{};
};

}  // namespace aiogpu
