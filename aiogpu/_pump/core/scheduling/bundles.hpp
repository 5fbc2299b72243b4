// A bundle is a run of ready launches that go on one stream as one graph, and share one event. That
// takes the driver a fraction of the time that launching and polling each would.
//
// They then run in turn and end together, so one that was slow would hold up the rest. A kernel's
// past says nothing of its next arguments, so only those that cannot be slow are bundled.
#pragma once

#include "core/operation.hpp"

namespace aiogpu {

// Sizes are powers of two, so that a few graphs serve every backlog.
inline constexpr std::size_t kSmallestBundle = 4, kLargestBundle = 32;

inline bool may_be_bundled(const Operation& operation) {
  constexpr std::uint64_t kMostBlocks = 128;  // so that all of them run at once
  const Work& work = operation.work;
  const Launch* launch = work.lone_launch();
  // Its past does show whether it waits for managed memory.
  return launch && launch->kernel->is_loop_free && launch->blocks() <= kMostBlocks &&
         launch->kernel->durations.expected() < kLongWork && !launch->kernel->attributes.any() &&
         work.tokens.empty() && operation.priority != kHigh && !operation.failure;
}

}  // namespace aiogpu
