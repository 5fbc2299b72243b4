// What __half and __nv_bfloat16 have in common. Arithmetic is done wide and rounded once.
#pragma once

namespace __aiogpu {

// A 16-bit IEEE format with `_Fraction` bits after the point.
template <int _Fraction>
struct __Narrow {
  static constexpr int __bias = (1 << (14 - _Fraction)) - 1;
  static constexpr int __infinity = 0x7fff >> _Fraction << _Fraction;

  static float __widen(unsigned short __bits) {
    const int __exponent = (__bits & 0x7fff) >> _Fraction;
    const int __fraction = __bits & ((1 << _Fraction) - 1);
    float __size;
    if ((__bits & __infinity) == __infinity) {
      __size = __fraction ? __builtin_nanf("") : __builtin_inff();
    } else if (__exponent == 0) {
      __size = __builtin_ldexpf(__fraction, 1 - __bias - _Fraction);
    } else {
      __size =
          __bit_cast<float>((__exponent - __bias + 127) << 23 | __fraction << (23 - _Fraction));
    }
    return __bits >> 15 ? -__size : __size;
  }

  // Rounds to nearest, ties to even.
  static unsigned short __round(double __value) {
    if (__value != __value) return 0x7fff;
    const int __sign = __builtin_signbit(__value) ? 0x8000 : 0;
    int __exponent = (__bit_cast<long long>(__value) >> 52 & 0x7ff) - 1023;
    if (__exponent > __bias) return __sign | __infinity;
    if (__exponent < 1 - __bias) __exponent = 1 - __bias;
    const double __scale = __bit_cast<double>((1023ll + _Fraction - __exponent) << 52);
    // The leading one, and any carry out of the fraction, add themselves to the exponent.
    const int __digits = __builtin_rint(__builtin_fabs(__value) * __scale);
    return __sign | (((__exponent + __bias - 1) << _Fraction) + __digits);
  }

  // Rounds toward `__limit`, which is zero or an infinity.
  static unsigned short __round_toward(float __value, float __limit) {
    const unsigned short __bits = __round(__value);
    const float __nearest = __widen(__bits);
    if (!(__limit < __value ? __nearest > __value : __nearest < __value)) return __bits;
    return __builtin_fabsf(__nearest) > __builtin_fabsf(__value) ? __bits - 1 : __bits + 1;
  }
};

}  // namespace __aiogpu

#define __AIOGPU_NARROW_FROM(_Tp, _From) \
  _Tp(_From __value) : __x(__Format::__round(__value)) {}

#define __AIOGPU_NARROW_OPERATOR(_Tp, _Pair, op, name)                                       \
  inline _Tp operator op(const _Tp& __a, const _Tp& __b) {                                   \
    return double(float(__a)) op float(__b);                                                 \
  }                                                                                          \
  inline _Pair operator op(const _Pair& __a, const _Pair& __b) {                             \
    return {__a.x op __b.x, __a.y op __b.y};                                                 \
  }                                                                                          \
  inline _Tp& operator op## = (_Tp & __a, const _Tp& __b) { return __a = __a op __b; }       \
  inline _Pair& operator op## = (_Pair & __a, const _Pair& __b) { return __a = __a op __b; } \
  inline _Tp name(_Tp __a, _Tp __b) { return __a op __b; }                                   \
  inline _Pair name##2(_Pair __a, _Pair __b) { return __a op __b; }

#define __AIOGPU_NARROW_COMPARISON(_Tp, _Pair, op, name)                                       \
  inline bool operator op(const _Tp& __a, const _Tp& __b) { return float(__a) op float(__b); } \
  inline bool operator op(const _Pair& __a, const _Pair& __b) {                                \
    return __a.x op __b.x && __a.y op __b.y;                                                   \
  }                                                                                            \
  inline bool name(_Tp __a, _Tp __b) { return __a op __b && __a == __a && __b == __b; }        \
  inline _Pair name##2(_Pair __a, _Pair __b) {                                                 \
    return {int(name(__a.x, __b.x)), int(name(__a.y, __b.y))};                                 \
  }

#define __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, name, pair_name, formula) \
  inline _Tp name(_Tp __narrow) {                                      \
    const float __a = __narrow;                                        \
    return formula;                                                    \
  }                                                                    \
  inline _Pair pair_name(_Pair __a) { return {name(__a.x), name(__a.y)}; }

#define __AIOGPU_NARROW_INTEGER(_Tp, stem, name, _Integer)        \
  inline _Tp __##name##2##stem##_rn(_Integer __a) { return __a; } \
  inline _Integer __##stem##2##name##_rn(_Tp __a) {               \
    return __aiogpu::__saturate<_Integer>(__builtin_rintf(__a));  \
  }                                                               \
  inline _Integer __##stem##2##name##_rz(_Tp __a) {               \
    return __aiogpu::__saturate<_Integer>(__builtin_truncf(__a)); \
  }                                                               \
  inline _Integer __##stem##2##name##_rd(_Tp __a) {               \
    return __aiogpu::__saturate<_Integer>(__builtin_floorf(__a)); \
  }                                                               \
  inline _Integer __##stem##2##name##_ru(_Tp __a) {               \
    return __aiogpu::__saturate<_Integer>(__builtin_ceilf(__a));  \
  }

// Defines the type _Tp and its pair. `stem` is what CUDA's function names call it.
#define __AIOGPU_NARROW_FLOAT(_Tp, _Pair, stem, _Fraction)                          \
  struct _Tp##_raw {                                                                \
    unsigned short x;                                                               \
  };                                                                                \
  struct _Tp {                                                                      \
    using __Format = __aiogpu::__Narrow<_Fraction>;                                 \
    unsigned short __x;                                                             \
    _Tp() = default;                                                                \
    constexpr _Tp(const _Tp##_raw& __raw) : __x(__raw.x) {}                         \
    __AIOGPU_NARROW_FROM(_Tp, float)                                                \
    __AIOGPU_NARROW_FROM(_Tp, double)                                               \
    __AIOGPU_NARROW_FROM(_Tp, int)                                                  \
    __AIOGPU_NARROW_FROM(_Tp, unsigned)                                             \
    __AIOGPU_NARROW_FROM(_Tp, long)                                                 \
    __AIOGPU_NARROW_FROM(_Tp, unsigned long)                                        \
    __AIOGPU_NARROW_FROM(_Tp, long long)                                            \
    __AIOGPU_NARROW_FROM(_Tp, unsigned long long)                                   \
    operator float() const { return __Format::__widen(__x); }                       \
    operator _Tp##_raw() const { return {__x}; }                                    \
  };                                                                                \
  struct alignas(4) _Pair {                                                         \
    _Tp x, y;                                                                       \
    _Pair() = default;                                                              \
    _Pair(const _Tp& __a, const _Tp& __b) : x(__a), y(__b) {}                       \
  };                                                                                \
  inline _Tp __ushort_as_##stem(unsigned short __a) { return _Tp##_raw{__a}; }      \
  inline _Tp __short_as_##stem(short __a) { return __ushort_as_##stem(__a); }       \
  inline unsigned short __##stem##_as_ushort(_Tp __a) { return __a.__x; }           \
  inline short __##stem##_as_short(_Tp __a) { return __a.__x; }                     \
  inline float __##stem##2float(_Tp __a) { return __a; }                            \
  inline _Tp __double2##stem(double __a) { return __a; }                            \
  inline _Tp __float2##stem(float __a) { return __a; }                              \
  inline _Tp __float2##stem##_rn(float __a) { return __a; }                         \
  inline _Tp __float2##stem##_rz(float __a) {                                       \
    return _Tp##_raw{_Tp::__Format::__round_toward(__a, 0)};                        \
  }                                                                                 \
  inline _Tp __float2##stem##_rd(float __a) {                                       \
    return _Tp##_raw{_Tp::__Format::__round_toward(__a, -__builtin_inff())};        \
  }                                                                                 \
  inline _Tp __float2##stem##_ru(float __a) {                                       \
    return _Tp##_raw{_Tp::__Format::__round_toward(__a, __builtin_inff())};         \
  }                                                                                 \
  __AIOGPU_NARROW_INTEGER(_Tp, stem, short, short)                                  \
  __AIOGPU_NARROW_INTEGER(_Tp, stem, ushort, unsigned short)                        \
  __AIOGPU_NARROW_INTEGER(_Tp, stem, int, int)                                      \
  __AIOGPU_NARROW_INTEGER(_Tp, stem, uint, unsigned)                                \
  __AIOGPU_NARROW_INTEGER(_Tp, stem, ll, long long)                                 \
  __AIOGPU_NARROW_INTEGER(_Tp, stem, ull, unsigned long long)                       \
  inline _Pair make_##stem##2(_Tp __a, _Tp __b) { return {__a, __b}; }              \
  inline _Pair __halves2##stem##2(_Tp __a, _Tp __b) { return {__a, __b}; }          \
  inline _Pair __##stem##2##stem##2(_Tp __a) { return {__a, __a}; }                 \
  inline _Pair __float2##stem##2_rn(float __a) { return {__a, __a}; }               \
  inline _Pair __floats2##stem##2_rn(float __a, float __b) { return {__a, __b}; }   \
  inline _Pair __float22##stem##2_rn(float2 __a) { return {__a.x, __a.y}; }         \
  inline float2 __##stem##22float2(_Pair __a) { return {__a.x, __a.y}; }            \
  inline _Tp __low2##stem(_Pair __a) { return __a.x; }                              \
  inline _Tp __high2##stem(_Pair __a) { return __a.y; }                             \
  inline float __low2float(_Pair __a) { return __a.x; }                             \
  inline float __high2float(_Pair __a) { return __a.y; }                            \
  inline _Pair __lowhigh2highlow(_Pair __a) { return {__a.y, __a.x}; }              \
  __AIOGPU_NARROW_OPERATOR(_Tp, _Pair, +, __hadd)                                   \
  __AIOGPU_NARROW_OPERATOR(_Tp, _Pair, -, __hsub)                                   \
  __AIOGPU_NARROW_OPERATOR(_Tp, _Pair, *, __hmul)                                   \
  __AIOGPU_NARROW_OPERATOR(_Tp, _Pair, /, __hdiv)                                   \
  inline _Pair __h2div(_Pair __a, _Pair __b) { return __a / __b; }                  \
  __AIOGPU_NARROW_COMPARISON(_Tp, _Pair, ==, __heq)                                 \
  __AIOGPU_NARROW_COMPARISON(_Tp, _Pair, !=, __hne)                                 \
  __AIOGPU_NARROW_COMPARISON(_Tp, _Pair, <, __hlt)                                  \
  __AIOGPU_NARROW_COMPARISON(_Tp, _Pair, <=, __hle)                                 \
  __AIOGPU_NARROW_COMPARISON(_Tp, _Pair, >, __hgt)                                  \
  __AIOGPU_NARROW_COMPARISON(_Tp, _Pair, >=, __hge)                                 \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, __hneg, __hneg2, -__a)                       \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, __habs, __habs2, __builtin_fabsf(__a))       \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hrcp, h2rcp, 1 / __a)                        \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hrsqrt, h2rsqrt, 1 / __builtin_sqrtf(__a))   \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hsqrt, h2sqrt, __builtin_sqrtf(__a))         \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hexp, h2exp, __builtin_expf(__a))            \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hexp2, h2exp2, __builtin_exp2f(__a))         \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hexp10, h2exp10, __builtin_powf(10, __a))    \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hlog, h2log, __builtin_logf(__a))            \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hlog2, h2log2, __builtin_log2f(__a))         \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hlog10, h2log10, __builtin_log10f(__a))      \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hsin, h2sin, __builtin_sinf(__a))            \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hcos, h2cos, __builtin_cosf(__a))            \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, htanh, h2tanh, __builtin_tanhf(__a))         \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hceil, h2ceil, __builtin_ceilf(__a))         \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hfloor, h2floor, __builtin_floorf(__a))      \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, htrunc, h2trunc, __builtin_truncf(__a))      \
  __AIOGPU_NARROW_FUNCTION(_Tp, _Pair, hrint, h2rint, __builtin_rintf(__a))         \
  inline _Tp operator+(const _Tp& __a) { return __a; }                              \
  inline _Tp operator-(const _Tp& __a) { return __hneg(__a); }                      \
  inline _Pair operator-(const _Pair& __a) { return __hneg2(__a); }                 \
  inline _Tp& operator++(_Tp& __a) { return __a += 1; }                             \
  inline _Tp& operator--(_Tp& __a) { return __a -= 1; }                             \
  inline _Tp operator++(_Tp& __a, int) {                                            \
    const _Tp __old = __a;                                                          \
    return ++__a, __old;                                                            \
  }                                                                                 \
  inline _Tp operator--(_Tp& __a, int) {                                            \
    const _Tp __old = __a;                                                          \
    return --__a, __old;                                                            \
  }                                                                                 \
  inline _Tp __hfma(_Tp __a, _Tp __b, _Tp __c) {                                    \
    return __builtin_fma(float(__a), float(__b), float(__c));                       \
  }                                                                                 \
  inline _Pair __hfma2(_Pair __a, _Pair __b, _Pair __c) {                           \
    return {__hfma(__a.x, __b.x, __c.x), __hfma(__a.y, __b.y, __c.y)};              \
  }                                                                                 \
  inline _Tp __hmin(_Tp __a, _Tp __b) { return __builtin_fminf(__a, __b); }         \
  inline _Tp __hmax(_Tp __a, _Tp __b) { return __builtin_fmaxf(__a, __b); }         \
  inline _Pair __hmin2(_Pair __a, _Pair __b) {                                      \
    return {__hmin(__a.x, __b.x), __hmin(__a.y, __b.y)};                            \
  }                                                                                 \
  inline _Pair __hmax2(_Pair __a, _Pair __b) {                                      \
    return {__hmax(__a.x, __b.x), __hmax(__a.y, __b.y)};                            \
  }                                                                                 \
  inline bool __hisnan(_Tp __a) { return __a != __a; }                              \
  inline int __hisinf(_Tp __a) {                                                    \
    return __builtin_isinf(float(__a)) ? (__a.__x >> 15 ? -1 : 1) : 0;              \
  }                                                                                 \
  __AIOGPU_BUILTIN _Tp atomicAdd(_Tp* __address, _Tp __a) {                         \
    return __aiogpu::__update(__address, [=](_Tp __old) { return __old + __a; });   \
  }                                                                                 \
  __AIOGPU_BUILTIN _Pair atomicAdd(_Pair* __address, _Pair __a) {                   \
    return __aiogpu::__update(__address, [=](_Pair __old) { return __old + __a; }); \
  }                                                                                 \
  __AIOGPU_SHUFFLES(_Tp)                                                            \
  __AIOGPU_SHUFFLES(_Pair)
