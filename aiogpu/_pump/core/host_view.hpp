// A host array of any layout and byte order, seen as the packed native bytes a device holds.
#pragma once

#include <algorithm>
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
  // Calls visit(distance from `data`, position in the packed range, length) for each run in it.
  template <class Visit>
  void for_each_run(std::size_t offset, std::size_t count, Visit visit) const;
  void gather(std::size_t offset, std::size_t count, std::byte* packed) const;
  // Swaps bytes in `packed` itself.
  void scatter(std::size_t offset, std::size_t count, std::byte* packed) const;
};

template <class Visit>
void HostView::for_each_run(std::size_t offset, std::size_t count, Visit visit) const {
  if (axes.empty()) return visit(offset, 0, count);

  std::vector<std::size_t> index;
  std::ptrdiff_t start = 0;
  std::size_t rest = offset / run;
  for (const auto& axis : axes) {
    index.push_back(rest % axis.extent);
    start += static_cast<std::ptrdiff_t>(index.back()) * axis.stride;
    rest /= axis.extent;
  }
  std::size_t skip = offset % run;
  for (std::size_t done = 0; done < count; skip = 0) {
    const std::size_t length = std::min(run - skip, count - done);
    visit(start + skip, done, length);
    done += length;
    for (std::size_t i = 0; i < index.size(); ++i) {
      const auto& axis = axes[i];
      if (++index[i] < axis.extent) {
        start += axis.stride;
        break;
      }
      start -= static_cast<std::ptrdiff_t>(axis.extent - 1) * axis.stride;
      index[i] = 0;
    }
  }
}

}  // namespace aiogpu
