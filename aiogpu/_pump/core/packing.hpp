// Moves a batch's rows between its calls' arrays and its graph's.
//
// Host rows pass through the batch's pinned memory, which is laid out as the graph's arrays are.
// Rows that no call fills repeat the batch's last row: it is valid input, and no earlier caller's.
#pragma once

#include "captured.hpp"
#include "resources.hpp"

namespace aiogpu {

// Fills in the copies and the replay of a batch that has its parts and its graph.
void describe_batch(Batch& batch, Work& work);

// These touch only host memory, and need no lock.
void pack_inputs(const Batch& batch);
void unpack_outputs(const Batch& batch);

// Packs large inputs and uploads them to the batch's staging memory. It blocks, and uses a stream
// of its own, so that the upload need not wait for the previous replay.
Status stage_inputs(const Batch& batch, StreamStock& streams);
// What is then left of the batch's upload.
Copy from_staging(const Batch& batch, const Transfer& upload);

// Whether copying these would hold the pump up.
bool is_slow_to_copy(const std::vector<Transfer>& transfers);

}  // namespace aiogpu
