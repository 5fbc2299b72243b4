// Moves a batch's rows between its calls' arrays and its graph's.
//
// Host rows pass through the batch's pinned memory, which is laid out as the graph's arrays are.
// Rows that no call fills repeat the batch's last row: it is valid input, and no earlier caller's.
#pragma once

#include "captured.hpp"

namespace aiogpu {

// Fills in the copies and the replay of a batch that has its parts and its graph.
void describe_batch(Batch& batch, Work& work);

// These touch only host memory, and need no lock.
void pack_inputs(const Batch& batch);
void unpack_outputs(const Batch& batch);

// Whether copying these would hold the pump up.
bool is_slow_to_copy(const std::vector<Transfer>& transfers);

}  // namespace aiogpu
