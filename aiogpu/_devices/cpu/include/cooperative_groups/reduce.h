// Reductions over a tile on the CPU device.
#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

#define __AIOGPU_COMBINER(name, formula)                       \
  template <class _Tp>                                         \
  struct name {                                                \
    _Tp operator()(_Tp __a, _Tp __b) const { return formula; } \
  };
__AIOGPU_COMBINER(plus, __a + __b)
__AIOGPU_COMBINER(less, __b < __a ? __b : __a)
__AIOGPU_COMBINER(greater, __a < __b ? __b : __a)
__AIOGPU_COMBINER(bit_and, (__a & __b))
__AIOGPU_COMBINER(bit_or, (__a | __b))
__AIOGPU_COMBINER(bit_xor, (__a ^ __b))

template <unsigned _Size, class _Parent, class _Tp, class _Combine>
inline _Tp reduce(const thread_block_tile<_Size, _Parent>& __tile, _Tp __value,
                  _Combine __combine) {
  for (unsigned __bit = _Size / 2; __bit; __bit /= 2) {
    __value = __combine(__value, __tile.shfl_xor(__value, __bit));
  }
  return __value;
}

}  // namespace cooperative_groups
