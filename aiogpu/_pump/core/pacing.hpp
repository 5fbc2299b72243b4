// How long work is expected to take, and so how long the pump may sleep before it looks again.
#pragma once

#include "operation.hpp"

namespace aiogpu {

Nanoseconds expected_duration(const Command& command);

// Sets what is expected of an operation that has been issued, if it is one long copy.
void predict_copy(Operation& operation);

// Learns from the copy, or the slice of commands, that has just left the device.
void learn_duration(const Operation& operation, Nanoseconds measured);

bool long_work_is_ending(const Run& run, Nanoseconds age);

// Zero means that the end is too near to sleep.
Nanoseconds nap_length(const Run& run, Nanoseconds age);

}  // namespace aiogpu
