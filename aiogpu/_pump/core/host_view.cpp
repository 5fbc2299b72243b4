#include "host_view.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace aiogpu {
namespace {

// Calls visit(host address, position in the packed range, length) for each run in the range.
template <class Visit>
void for_each_run(const HostView& view, std::size_t offset, std::size_t count, Visit visit) {
  if (view.axes.empty()) return visit(view.data + offset, 0, count);

  std::vector<std::size_t> index;
  std::byte* run = view.data;
  std::size_t rest = offset / view.run;
  for (const auto& axis : view.axes) {
    index.push_back(rest % axis.extent);
    run += static_cast<std::ptrdiff_t>(index.back()) * axis.stride;
    rest /= axis.extent;
  }
  std::size_t skip = offset % view.run;
  for (std::size_t done = 0; done < count; skip = 0) {
    const std::size_t length = std::min(view.run - skip, count - done);
    visit(run + skip, done, length);
    done += length;
    for (std::size_t i = 0; i < index.size(); ++i) {
      const auto& axis = view.axes[i];
      if (++index[i] < axis.extent) {
        run += axis.stride;
        break;
      }
      run -= static_cast<std::ptrdiff_t>(axis.extent - 1) * axis.stride;
      index[i] = 0;
    }
  }
}

void swap_bytes(std::byte* packed, std::size_t count, std::size_t width) {
  if (width == 0) return;
  for (std::byte* unit = packed; unit < packed + count; unit += width) {
    std::reverse(unit, unit + width);
  }
}

}  // namespace

bool HostView::operator==(const HostView& other) const {
  const auto alike = [](Axis a, Axis b) { return a.extent == b.extent && a.stride == b.stride; };
  return data == other.data && bytes == other.bytes && run == other.run && swap == other.swap &&
         std::equal(axes.begin(), axes.end(), other.axes.begin(), other.axes.end(), alike);
}

std::pair<std::byte*, std::size_t> HostView::extent() const {
  std::pair found{data, run};
  for (const auto [extent, stride] : axes) {
    const std::ptrdiff_t reach = static_cast<std::ptrdiff_t>(extent - 1) * stride;
    if (reach < 0) found.first += reach;
    found.second += std::abs(reach);
  }
  return found;
}

void HostView::gather(std::size_t offset, std::size_t count, std::byte* packed) const {
  for_each_run(*this, offset, count, [=](std::byte* host, std::size_t at, std::size_t length) {
    std::memcpy(packed + at, host, length);
  });
  swap_bytes(packed, count, swap);
}

void HostView::scatter(std::size_t offset, std::size_t count, std::byte* packed) const {
  swap_bytes(packed, count, swap);
  for_each_run(*this, offset, count, [=](std::byte* host, std::size_t at, std::size_t length) {
    std::memcpy(host, packed + at, length);
  });
}

}  // namespace aiogpu
