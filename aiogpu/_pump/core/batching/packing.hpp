// Moves a batch's rows between its calls' arrays and its graph's.
//
// Host rows pass through the batch's pinned memory, which is laid out as the graph's arrays are.
// Rows that no call fills repeat the batch's last row: it is valid input, and no earlier caller's.
#pragma once

#include <limits>

#include "captured.hpp"

namespace aiogpu {

// Fills in the copies and the replay of a batch that has its parts and its graph.
void describe_batch(Batch& batch, Work& work);

// Part of a batch's pinned memory, and by default all of it.
struct ByteRange {
  std::size_t begin = 0;
  std::size_t end = std::numeric_limits<std::size_t>::max();
};

ByteRange pinned_range(const Batch& batch, const Transfer& transfer);
// Outputs lie side by side, from the start of the pinned memory.
std::size_t output_bytes(const Batch& batch);

// These touch only host memory, and need no lock. Threads may work on different ranges at once.
void pack_inputs(const Batch& batch, ByteRange range = {});
void unpack_outputs(const Batch& batch, ByteRange range = {});

// What is left of the upload of a batch whose inputs are in its staging memory.
Copy from_staging(const Batch& batch, const Transfer& upload);

// Whether copying these would hold the pump up.
bool is_slow_to_copy(const std::vector<Transfer>& transfers);

}  // namespace aiogpu
