// Prefix sums over a tile on the CPU device.
#pragma once

#include "reduce.h"

namespace cooperative_groups {

template <unsigned _Size, class _Parent, class _Tp, class _Combine = plus<_Tp>>
inline _Tp inclusive_scan(const thread_block_tile<_Size, _Parent>& __tile, _Tp __value,
                          _Combine __combine = {}) {
  for (unsigned __by = 1; __by < _Size; __by *= 2) {
    const _Tp __earlier = __tile.shfl_up(__value, __by);
    if (__tile.thread_rank() >= __by) __value = __combine(__value, __earlier);
  }
  return __value;
}

template <unsigned _Size, class _Parent, class _Tp, class _Combine = plus<_Tp>>
inline _Tp exclusive_scan(const thread_block_tile<_Size, _Parent>& __tile, _Tp __value,
                          _Combine __combine = {}) {
  __value = __tile.shfl_up(inclusive_scan(__tile, __value, __combine), 1);
  return __tile.thread_rank() ? __value : _Tp{};
}

}  // namespace cooperative_groups
