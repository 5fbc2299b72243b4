// Moves a batch's rows between its requests' arrays and its own.
//
// Host rows pass through the batch's pinned memory, which is laid out as the graph's arrays are.
// Padding within a row is zeros. Rows that no request fills repeat the batch's last row: it is
// valid input, and no earlier caller's. Packed rows have no padding within them. The positions
// after the last are zeros, and are dealt out to further rows, as in _capture/packing.py.
#pragma once

#include <limits>

#include "batch.hpp"

namespace aiogpu {

// Adds the uploads and the copies that fill the inputs.
void describe_inputs(const BatchRows& batch, Work& work);
// Adds those, the replay, and what hands out its results.
void describe_replay(Batch& batch, Work& work);

// Part of a batch's pinned memory, and by default all of it.
struct ByteRange {
  std::size_t begin = 0;
  std::size_t end = std::numeric_limits<std::size_t>::max();
};

ByteRange pinned_range(const BatchRows& batch, const Transfer& transfer);
// Outputs lie side by side, from the start of the pinned memory.
std::size_t output_bytes(const BatchRows& batch);

// These touch only host memory, and need no lock. Threads may work on different ranges at once.
void pack_inputs(const BatchRows& batch, ByteRange range = {});
void unpack_outputs(const BatchRows& batch, ByteRange range = {});

}  // namespace aiogpu
