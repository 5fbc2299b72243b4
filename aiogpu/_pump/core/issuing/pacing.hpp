// How long work is expected to take, and so how long the pump may sleep before it polls again.
#pragma once

#include "core/operation.hpp"

namespace aiogpu {

// A thread that sleeps for less than this wakes within about 20 us. After 200 us a virtual
// machine's host stops polling for it and its core enters a deep sleep, which can add 200 us more.
inline constexpr Nanoseconds kLightSleep = 150 * kMicrosecond;

Nanoseconds expected_duration(const Command& command);

// See DurationHistory::earliest_end.
Nanoseconds earliest_end(const Command& command);

// Learns from the slice of commands that has just left the device.
void learn_duration(const Operation& operation, Measurement measured);

// Whether work that has been first on its stream for `age` is about to end, going by its habits.
bool is_end_near(const Run& run, Nanoseconds age);

// For work that has been first on its stream for `age`. Zero means that the pump should spin.
Nanoseconds nap_length(const Run& run, Nanoseconds age);

// The least for such work if more is queued behind it, so that the device does not wait for us.
Nanoseconds nap_with_work_behind(Nanoseconds age);

}  // namespace aiogpu
