#include "pacing.hpp"

#include <algorithm>
#include <cstdlib>

namespace aiogpu {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// Waking from a nap takes 10 to 40 us and about 10 us of CPU, so shorter waits are spun.
constexpr Nanoseconds kSpin = 60 * kMicrosecond;
constexpr Nanoseconds kShortestNap = 25 * kMicrosecond;
// The longest nap bounds how late we are when a kernel ends sooner than it has been doing.
constexpr Nanoseconds kLongestNap = 1500 * kMicrosecond;
constexpr Nanoseconds kLongestBlindNap = 200 * kMicrosecond;

// Measured durations include our own lateness, so aim to be back a little early.
Nanoseconds earliest_end(const Run& run) { return run.expected - kSpin / 2 - run.expected / 128; }

// Shorter copies end before the naps have grown long.
constexpr std::size_t kLongCopyMebibytes = 32;

// Nanoseconds a MiB, down and up, or 0. The quickest of late, since copies slow each other down.
std::atomic<Nanoseconds> copy_pace[2];

// Its size in MiB if the work is one long copy that needs no staging, and else 0.
Nanoseconds long_copy_size(const Work& work) {
  if (!work.commands.empty() || work.uploads.size() + work.downloads.size() != 1) return 0;
  const Transfer& copy = work.uploads.empty() ? work.downloads.front() : work.uploads.front();
  const std::size_t size = copy.host.bytes >> 20;
  return copy.pinned && size >= kLongCopyMebibytes ? size : 0;
}

void learn_copy_pace(const Work& work, Nanoseconds measured) {
  const Nanoseconds size = long_copy_size(work);
  if (size == 0) return;
  auto& pace = copy_pace[work.uploads.size()];
  const Nanoseconds before = pace.load(kRelaxed), seen = measured / size;
  pace.store(before ? std::min(seen, before + before / 32 + 1) : seen, kRelaxed);
}

}  // namespace

void predict_copy(Operation& operation) {
  const Nanoseconds size = long_copy_size(operation.work);
  if (size == 0) return;
  operation.run.expected = size * copy_pace[operation.work.uploads.size()].load(kRelaxed);
  operation.run.predictable = true;
}

Nanoseconds expected_duration(const Command& command) {
  const auto* launch = std::get_if<Launch>(&command);
  return launch ? launch->kernel->duration.load(kRelaxed) : 0;
}

void learn_duration(const Operation& operation, Nanoseconds measured) {
  const Run& run = operation.run;
  const auto& commands = operation.work.commands;
  const auto count = static_cast<Nanoseconds>(run.cursor - run.slice_begin);
  if (run.failure || operation.cancelled) return;
  if (run.predictable) learn_copy_pace(operation.work, measured);
  if (count == 0) return;

  std::vector<const Kernel*> updated;
  for (std::size_t i = run.slice_begin; i < run.cursor; ++i) {
    const auto* launch = std::get_if<Launch>(&commands[i]);
    if (!launch) continue;
    Kernel& kernel = *launch->kernel;
    const Nanoseconds before = kernel.duration.load(kRelaxed);
    // The loop's thread reads this at every launch, and would have to fetch it again.
    if (count == 1 && before < kSpin && std::abs(measured - before) < before / 2) return;
    if (count == 1) {
      const bool steady = std::abs(measured - before) < before / 8;
      kernel.duration.store(std::max<Nanoseconds>(measured, 1), kRelaxed);
      kernel.steady_blocks.store(steady ? launch->blocks() : 0, kRelaxed);
    } else if (std::find(updated.begin(), updated.end(), &kernel) == updated.end()) {
      // Each kernel keeps its share of the slice's time.
      updated.push_back(&kernel);
      const bool parallel = operation.work.batching == Batching::kParallel;
      const auto branches = parallel ? std::min<double>(kGraphBranches, count) : 1;
      const double share = branches * before / std::max(run.expected, before);
      kernel.duration.store(std::max<Nanoseconds>(share * measured, 500), kRelaxed);
      kernel.steady_blocks.store(0, kRelaxed);
    }
  }
}

bool long_work_is_ending(const Run& run, Nanoseconds age) {
  return run.predictable && run.expected > kLongWork && run.step == Step::kEnd &&
         age + kShortestNap >= earliest_end(run);
}

Nanoseconds nap_length(const Run& run, Nanoseconds age) {
  Nanoseconds overdue = age;
  if (run.predictable && run.expected > 2 * kSpin) {
    const Nanoseconds early = earliest_end(run);
    if (age + kShortestNap < early) {
      return std::min({early - age, std::max({age, 4 * kSpin, run.expected / 16}), kLongestNap});
    }
    overdue = age - run.expected;
    if (overdue < kSpin) return run.expected > kLongWork ? kShortestNap : 0;
  }
  // A run of short commands ends too soon to be worth the risk of oversleeping.
  const bool short_run = run.cursor - run.slice_begin > 1 && run.expected < kLongWork / 2;
  if (overdue < kSpin + (short_run ? std::min(run.expected, 8 * kSpin) : 0)) return 0;
  return std::clamp(overdue / 8, kShortestNap,
                    std::clamp(age / 128, kLongestBlindNap, kLongestNap));
}

}  // namespace aiogpu
