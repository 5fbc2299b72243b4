// CuPy's complex<T> on the CPU device: Thrust's, with an order and a few more functions.
#pragma once

#include "../thrust/complex.h"

namespace thrust {

// The real parts decide, and then the imaginary ones.
#define __AIOGPU_COMPLEX_ORDER(op) \
  __AIOGPU_COMPLEX_COMPARISON(     \
      op, (__a.__re == __b.__re ? __a.__im op __b.__im : __a.__re op __b.__re))
__AIOGPU_COMPLEX_ORDER(<)
__AIOGPU_COMPLEX_ORDER(<=)
__AIOGPU_COMPLEX_ORDER(>)
__AIOGPU_COMPLEX_ORDER(>=)

}  // namespace thrust

// Argument-dependent lookup finds the functions.
using thrust::complex;

__AIOGPU_COMPLEX_UNARY(bool, isnan, __builtin_isnan(__z.__re) || __builtin_isnan(__z.__im))
__AIOGPU_COMPLEX_UNARY(bool, isinf, __builtin_isinf(__z.__re) || __builtin_isinf(__z.__im))
__AIOGPU_COMPLEX_UNARY(bool, isfinite, __builtin_isfinite(__z.__re) && __builtin_isfinite(__z.__im))
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, log1p, log(__z + _Tp(1)))
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, log2, log(__z) / _Tp(__builtin_log(2)))
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, expm1, exp(__z) - _Tp(1))
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, rint,
                       complex<_Tp>(__builtin_rint(__z.__re), __builtin_rint(__z.__im)))

// Like fmin and fmax, these pass over a NaN.
template <class _Tp>
inline complex<_Tp>(min)(complex<_Tp> __a, complex<_Tp> __b) {
  return isnan(__a) || (!isnan(__b) && __b < __a) ? __b : __a;
}
template <class _Tp>
inline complex<_Tp>(max)(complex<_Tp> __a, complex<_Tp> __b) {
  return isnan(__a) || (!isnan(__b) && __b > __a) ? __b : __a;
}
