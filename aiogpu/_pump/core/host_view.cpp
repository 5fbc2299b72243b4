#include "host_view.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace aiogpu {
namespace {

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
  for_each_run(offset, count, [&](std::ptrdiff_t from, std::size_t at, std::size_t length) {
    std::memcpy(packed + at, data + from, length);
  });
  swap_bytes(packed, count, swap);
}

void HostView::scatter(std::size_t offset, std::size_t count, std::byte* packed) const {
  swap_bytes(packed, count, swap);
  for_each_run(offset, count, [&](std::ptrdiff_t to, std::size_t at, std::size_t length) {
    std::memcpy(data + to, packed + at, length);
  });
}

}  // namespace aiogpu
