// Gets the memory for a request's results, at little cost to the loop.
#pragma once

#include "common.hpp"

namespace aiogpu {

// Without the parsing of `numpy.empty`, which takes longer than the rest.
nb::object new_host_array(nb::handle dtype, const std::vector<Py_ssize_t>& shape);

// Asking CuPy's pool takes longer than all else in a call, so a few small results share one block.
// The block is freed with the last of them.
class ResultBlocks {
 public:
  ResultBlocks() = default;
  // `allocate` takes a size, and gives a block or None. Pools keep streams apart, and so do we.
  ResultBlocks(nb::object allocate, nb::object current_stream)
      : allocate_(std::move(allocate)), current_stream_(std::move(current_stream)) {}

  // The block that holds `address`, or a null object if there is none without blocking.
  nb::object take(std::size_t bytes, Address& address);

 private:
  nb::object allocate_, current_stream_, block_, stream_;
  Address next_ = 0, end_ = 0;
};

}  // namespace aiogpu
