#include "pacing.hpp"

#include <algorithm>

namespace aiogpu {
namespace {

// A nap costs about 10 us of CPU and ends about 15 us late, so the shortest waits are spun.
constexpr Nanoseconds kSpin = 40 * kMicrosecond;
constexpr Nanoseconds kShortestNap = 25 * kMicrosecond;
// For work that may end at any moment. On average it is noticed half a nap late.
constexpr Nanoseconds kUsualNap = 55 * kMicrosecond;
constexpr Nanoseconds kLongestNap = 5 * kMillisecond;
// Sleep is light for this long before a foreseen end, since a host takes a few naps to adapt.
constexpr Nanoseconds kApproach = 400 * kMicrosecond;
// After this long a wait, naps grow to a thirty-second of the time since.
constexpr Nanoseconds kLongWait = 6 * kMillisecond;

// Where a command's durations are kept, and the size for which they hold.
struct Timed {
  DurationHistory* history = nullptr;
  std::uint64_t size = 0;
};

Timed timed(const Command& command) {
  if (const auto* launch = std::get_if<Launch>(&command)) {
    return {&launch->kernel->durations, launch->blocks()};
  }
  if (const auto* replay = std::get_if<Replay>(&command)) return {&replay->graph->durations, 1};
  return {};
}

}  // namespace

Nanoseconds expected_duration(const Command& command) {
  const DurationHistory* history = timed(command).history;
  return history ? history->expected() : 0;
}

Nanoseconds earliest_end(const Command& command) {
  const auto [history, size] = timed(command);
  return history ? history->earliest_end(size) : 0;
}

void learn_duration(const Operation& operation, Measurement measured) {
  const Run& run = operation.run;
  if (run.failure || operation.cancelled || run.is_bundled) return;
  const std::size_t count = run.cursor - run.slice_begin;
  const bool parallel = operation.work.issue_mode == IssueMode::kParallel;
  const double branches = parallel ? std::min(kGraphBranches, count) : 1;

  std::vector<const DurationHistory*> updated;
  for (std::size_t i = run.slice_begin; i < run.cursor; ++i) {
    const auto [history, size] = timed(operation.work.commands[i]);
    if (!history || std::count(updated.begin(), updated.end(), history)) continue;
    if (count == 1) return history->add(size, measured);
    // Each command keeps its share of the slice's time.
    updated.push_back(history);
    const Nanoseconds before = history->expected();
    const double share = branches * before / std::max(run.expected, before);
    history->set_expected(std::max<Nanoseconds>(share * measured.at_most, kMicrosecond / 2));
  }
}

bool is_end_near(const Run& run, Nanoseconds age) {
  const Nanoseconds remaining = run.earliest_end - age;
  return run.earliest_end > kApproach && 0 < remaining && remaining <= kApproach;
}

// On average the end is noticed 2% late.
Nanoseconds nap_with_work_behind(Nanoseconds age) {
  return age > kLongWork ? std::min(age / 24, kLongestNap) : 0;
}

Nanoseconds nap_length(const Run& run, Nanoseconds age) {
  const Nanoseconds remaining = run.earliest_end - age;
  if (remaining > kApproach + kLightSleep) {
    // These grow with its age, in case it ends far sooner than it has been doing.
    return std::min({remaining - kApproach, std::max(2 * age, kApproach), kLongestNap});
  }
  if (remaining > kShortestNap) return std::min(remaining, 2 * kUsualNap);

  // A slice of many short commands is spun for, since the next is usually waiting for it.
  const bool short_slice = run.cursor - run.slice_begin > 1 && run.expected < kLongWork / 2;
  const Nanoseconds overdue = -remaining;
  if (overdue < kSpin + (short_slice ? std::min(run.expected, kLongWork / 4) : 0)) return 0;
  // Naps grow with the wait, so that a long one costs little and is noticed about 1% late.
  return std::clamp(std::max(std::min(overdue / 4, kUsualNap), (overdue - kLongWait) / 32),
                    kShortestNap, kLongestNap);
}

}  // namespace aiogpu
