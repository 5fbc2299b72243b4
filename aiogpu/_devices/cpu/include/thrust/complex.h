// Thrust's complex<T> on the CPU device, on top of the host's complex arithmetic.
#pragma once

namespace thrust {

template <class _Tp>
struct alignas(2 * sizeof(_Tp)) complex {
  typedef _Tp value_type;

  complex() = default;
  constexpr complex(const _Tp& __re, const _Tp& __im = _Tp()) : __re(__re), __im(__im) {}
  template <class _Up>
  constexpr complex(const complex<_Up>& __z) : __re(__z.__re), __im(__z.__im) {}

  constexpr _Tp real() const { return __re; }
  constexpr _Tp imag() const { return __im; }
  void real(_Tp __value) { __re = __value; }
  void imag(_Tp __value) { __im = __value; }

  complex& operator+=(const complex& __z) { return *this = *this + __z; }
  complex& operator-=(const complex& __z) { return *this = *this - __z; }
  complex& operator*=(const complex& __z) { return *this = *this * __z; }
  complex& operator/=(const complex& __z) { return *this = *this / __z; }

  __complex__ double __native() const { return __extension__(__complex__ double){__re, __im}; }
  static complex __from(__complex__ double __z) { return complex(__real__ __z, __imag__ __z); }

  _Tp __re, __im;
};

#define __AIOGPU_COMPLEX_BINARY(name, formula)                                 \
  template <class _Tp>                                                         \
  inline complex<_Tp> name(const complex<_Tp>& __a, const complex<_Tp>& __b) { \
    return formula;                                                            \
  }                                                                            \
  template <class _Tp>                                                         \
  inline complex<_Tp> name(const complex<_Tp>& __a, const _Tp& __b) {          \
    return name(__a, complex<_Tp>(__b));                                       \
  }                                                                            \
  template <class _Tp>                                                         \
  inline complex<_Tp> name(const _Tp& __a, const complex<_Tp>& __b) {          \
    return name(complex<_Tp>(__a), __b);                                       \
  }
__AIOGPU_COMPLEX_BINARY(operator+, complex<_Tp>(__a.__re + __b.__re, __a.__im + __b.__im))
__AIOGPU_COMPLEX_BINARY(operator-, complex<_Tp>(__a.__re - __b.__re, __a.__im - __b.__im))
__AIOGPU_COMPLEX_BINARY(operator*, complex<_Tp>::__from(__a.__native() * __b.__native()))
__AIOGPU_COMPLEX_BINARY(operator/, complex<_Tp>::__from(__a.__native() / __b.__native()))
__AIOGPU_COMPLEX_BINARY(pow, complex<_Tp>::__from(__builtin_cpow(__a.__native(), __b.__native())))

#define __AIOGPU_COMPLEX_COMPARISON(op, formula)                              \
  template <class _Tp>                                                        \
  inline bool operator op(const complex<_Tp>& __a, const complex<_Tp>& __b) { \
    return formula;                                                           \
  }                                                                           \
  template <class _Tp>                                                        \
  inline bool operator op(const complex<_Tp>& __a, const _Tp& __b) {          \
    return __a op complex<_Tp>(__b);                                          \
  }                                                                           \
  template <class _Tp>                                                        \
  inline bool operator op(const _Tp& __a, const complex<_Tp>& __b) {          \
    return complex<_Tp>(__a) op __b;                                          \
  }
__AIOGPU_COMPLEX_COMPARISON(==, __a.__re == __b.__re && __a.__im == __b.__im)
__AIOGPU_COMPLEX_COMPARISON(!=, !(__a == __b))

#define __AIOGPU_COMPLEX_UNARY(_Result, name, formula) \
  template <class _Tp>                                 \
  inline _Result name(const complex<_Tp>& __z) {       \
    return formula;                                    \
  }
__AIOGPU_COMPLEX_UNARY(_Tp, real, __z.__re)
__AIOGPU_COMPLEX_UNARY(_Tp, imag, __z.__im)
__AIOGPU_COMPLEX_UNARY(_Tp, abs, __builtin_hypot(__z.__re, __z.__im))
__AIOGPU_COMPLEX_UNARY(_Tp, arg, __builtin_atan2(__z.__im, __z.__re))
__AIOGPU_COMPLEX_UNARY(_Tp, norm, __z.__re* __z.__re + __z.__im * __z.__im)
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, operator+, __z)
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, operator-, complex<_Tp>(-__z.__re, -__z.__im))
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, conj, complex<_Tp>(__z.__re, -__z.__im))
__AIOGPU_COMPLEX_UNARY(complex<_Tp>, log10,
                       complex<_Tp>::__from(__builtin_clog(__z.__native()) / __builtin_log(10)))

#define __AIOGPU_COMPLEX_FUNCTION(name)      \
  __AIOGPU_COMPLEX_UNARY(complex<_Tp>, name, \
                         complex<_Tp>::__from(__builtin_c##name(__z.__native())))
__AIOGPU_COMPLEX_FUNCTION(exp)
__AIOGPU_COMPLEX_FUNCTION(log)
__AIOGPU_COMPLEX_FUNCTION(sqrt)
__AIOGPU_COMPLEX_FUNCTION(sin)
__AIOGPU_COMPLEX_FUNCTION(cos)
__AIOGPU_COMPLEX_FUNCTION(tan)
__AIOGPU_COMPLEX_FUNCTION(sinh)
__AIOGPU_COMPLEX_FUNCTION(cosh)
__AIOGPU_COMPLEX_FUNCTION(tanh)
__AIOGPU_COMPLEX_FUNCTION(asin)
__AIOGPU_COMPLEX_FUNCTION(acos)
__AIOGPU_COMPLEX_FUNCTION(atan)
__AIOGPU_COMPLEX_FUNCTION(asinh)
__AIOGPU_COMPLEX_FUNCTION(acosh)
__AIOGPU_COMPLEX_FUNCTION(atanh)

template <class _Tp>
inline complex<_Tp> polar(const _Tp& __size, const _Tp& __angle = _Tp()) {
  return complex<_Tp>(__size * __builtin_cos(__angle), __size * __builtin_sin(__angle));
}

}  // namespace thrust
