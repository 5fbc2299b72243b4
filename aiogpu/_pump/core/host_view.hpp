// A host array of any layout and byte order, seen as the packed native bytes a device holds.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace aiogpu {

struct HostView {
  struct Axis {
    std::size_t extent;
    std::ptrdiff_t stride;
  };

  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t run = 0;     // bytes that lie side by side in host memory
  std::vector<Axis> axes;  // how the runs are laid out, fastest first; empty if there is one run
  std::size_t swap = 0;    // width of the units whose bytes are reversed, or 0

  static HostView packed(std::byte* data, std::size_t bytes) { return {data, bytes, bytes, {}, 0}; }

  bool operator==(const HostView& other) const;
  // Its lowest byte, and the number of bytes up to its highest.
  std::pair<std::byte*, std::size_t> extent() const;
  void gather(std::size_t offset, std::size_t count, std::byte* packed) const;
  // Swaps bytes in `packed` itself.
  void scatter(std::size_t offset, std::size_t count, std::byte* packed) const;
};

}  // namespace aiogpu
