// CUDA's math library, on top of the host's libm. The Bessel functions are left out, because y0,
// y1, j0 and j1 are such common names for variables.
#pragma once

namespace __aiogpu {

constexpr double pi = 3.14159265358979323846;

}  // namespace __aiogpu

#define __AIOGPU_UNARY_TO(Float, Double, name)                               \
  __AIOGPU_BUILTIN Float name##f(float x) { return __builtin_##name##f(x); } \
  __AIOGPU_BUILTIN Float name(float x) { return __builtin_##name##f(x); }    \
  __AIOGPU_BUILTIN Double name(double x) { return __builtin_##name(x); }
#define __AIOGPU_UNARY(name) __AIOGPU_UNARY_TO(float, double, name)
#define __AIOGPU_WITH(name, Second)                                                       \
  __AIOGPU_BUILTIN float name##f(float x, Second y) { return __builtin_##name##f(x, y); } \
  __AIOGPU_BUILTIN float name(float x, Second y) { return __builtin_##name##f(x, y); }    \
  __AIOGPU_BUILTIN double name(double x, Second y) { return __builtin_##name(x, y); }
#define __AIOGPU_BINARY(name)                                                            \
  __AIOGPU_BUILTIN float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  __AIOGPU_BUILTIN float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  __AIOGPU_BUILTIN double name(double x, double y) { return __builtin_##name(x, y); }
#define __AIOGPU_DERIVED(name, formula)                            \
  __AIOGPU_BUILTIN double name(double x) { return formula; }       \
  __AIOGPU_BUILTIN float name(float x) { return name(double(x)); } \
  __AIOGPU_BUILTIN float name##f(float x) { return name(double(x)); }

__AIOGPU_UNARY(acos)
__AIOGPU_UNARY(acosh)
__AIOGPU_UNARY(asin)
__AIOGPU_UNARY(asinh)
__AIOGPU_UNARY(atan)
__AIOGPU_UNARY(atanh)
__AIOGPU_UNARY(cbrt)
__AIOGPU_UNARY(ceil)
__AIOGPU_UNARY(cos)
__AIOGPU_UNARY(cosh)
__AIOGPU_UNARY(erf)
__AIOGPU_UNARY(erfc)
__AIOGPU_UNARY(exp)
__AIOGPU_UNARY(exp2)
__AIOGPU_UNARY(expm1)
__AIOGPU_UNARY(fabs)
__AIOGPU_UNARY(floor)
__AIOGPU_UNARY(lgamma)
__AIOGPU_UNARY(log)
__AIOGPU_UNARY(log10)
__AIOGPU_UNARY(log1p)
__AIOGPU_UNARY(log2)
__AIOGPU_UNARY(logb)
__AIOGPU_UNARY(nearbyint)
__AIOGPU_UNARY(rint)
__AIOGPU_UNARY(round)
__AIOGPU_UNARY(sin)
__AIOGPU_UNARY(sinh)
__AIOGPU_UNARY(sqrt)
__AIOGPU_UNARY(tan)
__AIOGPU_UNARY(tanh)
__AIOGPU_UNARY(tgamma)
__AIOGPU_UNARY(trunc)
__AIOGPU_UNARY_TO(int, int, ilogb)
__AIOGPU_UNARY_TO(long, long, lrint)
__AIOGPU_UNARY_TO(long, long, lround)
__AIOGPU_UNARY_TO(long long, long long, llrint)
__AIOGPU_UNARY_TO(long long, long long, llround)
__AIOGPU_BINARY(atan2)
__AIOGPU_BINARY(copysign)
__AIOGPU_BINARY(fdim)
__AIOGPU_BINARY(fmax)
__AIOGPU_BINARY(fmin)
__AIOGPU_BINARY(fmod)
__AIOGPU_BINARY(hypot)
__AIOGPU_BINARY(nextafter)
__AIOGPU_BINARY(pow)
__AIOGPU_BINARY(remainder)
__AIOGPU_WITH(frexp, int*)
__AIOGPU_WITH(ldexp, int)
__AIOGPU_WITH(scalbn, int)
__AIOGPU_WITH(scalbln, long)

namespace __aiogpu {

// Reducing first keeps the zeros of sinpi and cospi exact.
inline double sine_of_half_turns(double x) {
  x = remainder(x, 2.0);
  return sin(pi * (fabs(x) > 0.5 ? copysign(1.0, x) - x : x));
}

// Solves erfc(x) = y for y in [0, 2], by Newton's method on the logarithm.
inline double inverse_erfc(double y) {
  if (y > 1) return -inverse_erfc(2 - y);
  double x = sqrt(-log(y));
  for (int step = 0; step < 8 && y > 0; ++step) {
    x += log(erfc(x) / y) * erfc(x) * exp(x * x) * sqrt(pi) / 2;
  }
  return x;
}

// Near zero, 1 - y has lost y's digits; a step on erf itself restores them.
inline double inverse_erf(double y) {
  if (fabs(y) > 0.5) return copysign(inverse_erfc(1 - fabs(y)), y);
  double x = y;
  for (int step = 0; step < 6; ++step) x -= (erf(x) - y) * exp(x * x) * sqrt(pi) / 2;
  return x;
}

}  // namespace __aiogpu

__AIOGPU_DERIVED(exp10, pow(10.0, x))
__AIOGPU_DERIVED(rsqrt, 1 / sqrt(x))
__AIOGPU_DERIVED(rcbrt, 1 / cbrt(x))
__AIOGPU_DERIVED(sinpi, __aiogpu::sine_of_half_turns(x))
__AIOGPU_DERIVED(cospi, sinpi(0.5 - fabs(remainder(x, 2.0))))
__AIOGPU_DERIVED(erfinv, __aiogpu::inverse_erf(x))
__AIOGPU_DERIVED(erfcinv, __aiogpu::inverse_erfc(x))
__AIOGPU_DERIVED(normcdf, erfc(-x / sqrt(2.0)) / 2)
__AIOGPU_DERIVED(normcdfinv, -sqrt(2.0) * erfcinv(2 * x))

#define __AIOGPU_REAL(T, name_suffix, suffix)                                                      \
  __AIOGPU_BUILTIN T fma##name_suffix(T x, T y, T z) { return __builtin_fma##suffix(x, y, z); }    \
  __AIOGPU_BUILTIN T modf##name_suffix(T x, T* whole) { return __builtin_modf##suffix(x, whole); } \
  __AIOGPU_BUILTIN T remquo##name_suffix(T x, T y, int* quotient) {                                \
    return __builtin_remquo##suffix(x, y, quotient);                                               \
  }                                                                                                \
  __AIOGPU_BUILTIN void sincos##name_suffix(T x, T* s, T* c) { *s = sin(x), *c = cos(x); }         \
  __AIOGPU_BUILTIN void sincospi##name_suffix(T x, T* s, T* c) { *s = sinpi(x), *c = cospi(x); }
__AIOGPU_REAL(float, f, f)
__AIOGPU_REAL(float, , f)
__AIOGPU_REAL(double, , )

#define __AIOGPU_GEOMETRY(T, suffix)                                                           \
  __AIOGPU_BUILTIN T nan##suffix(const char*) { return __builtin_nan##suffix(""); }            \
  __AIOGPU_BUILTIN T rhypot##suffix(T x, T y) { return 1 / hypot(x, y); }                      \
  __AIOGPU_BUILTIN T norm3d##suffix(T x, T y, T z) { return hypot(hypot(x, y), z); }           \
  __AIOGPU_BUILTIN T rnorm3d##suffix(T x, T y, T z) { return rhypot##suffix(hypot(x, y), z); } \
  __AIOGPU_BUILTIN T norm4d##suffix(T x, T y, T z, T w) {                                      \
    return hypot(hypot(x, y), hypot(z, w));                                                    \
  }                                                                                            \
  __AIOGPU_BUILTIN T rnorm4d##suffix(T x, T y, T z, T w) {                                     \
    return 1 / norm4d##suffix(x, y, z, w);                                                     \
  }                                                                                            \
  __AIOGPU_BUILTIN bool isnan(T x) { return __builtin_isnan(x); }                              \
  __AIOGPU_BUILTIN bool isinf(T x) { return __builtin_isinf(x); }                              \
  __AIOGPU_BUILTIN bool isfinite(T x) { return __builtin_isfinite(x); }                        \
  __AIOGPU_BUILTIN bool signbit(T x) { return __builtin_signbit(x); }                          \
  __AIOGPU_BUILTIN T pow(T x, int y) { return pow(x, T(y)); }                                  \
  __AIOGPU_BUILTIN T abs(T x) { return fabs(x); }
__AIOGPU_GEOMETRY(float, f)
__AIOGPU_GEOMETRY(double, )

// NVRTC finds pow(x, 2.0) ambiguous for a float x, where GCC would pick an overload.
namespace __aiogpu {
template <class A, class B>
struct MixedPrecision {};
template <>
struct MixedPrecision<float, double> : Identity<double> {};
template <>
struct MixedPrecision<double, float> : Identity<double> {};
}  // namespace __aiogpu
#define __AIOGPU_UNMIXED(name) \
  template <class A, class B>  \
  typename __aiogpu::MixedPrecision<A, B>::type name(A, B) = delete;
__AIOGPU_UNMIXED(atan2)
__AIOGPU_UNMIXED(fmax)
__AIOGPU_UNMIXED(fmin)
__AIOGPU_UNMIXED(fmod)
__AIOGPU_UNMIXED(hypot)
__AIOGPU_UNMIXED(pow)

__AIOGPU_BUILTIN float fdividef(float x, float y) { return x / y; }
__AIOGPU_BUILTIN int abs(int x) { return x < 0 ? -x : x; }
__AIOGPU_BUILTIN long abs(long x) { return x < 0 ? -x : x; }
__AIOGPU_BUILTIN long long abs(long long x) { return x < 0 ? -x : x; }
__AIOGPU_BUILTIN long labs(long x) { return abs(x); }
__AIOGPU_BUILTIN long long llabs(long long x) { return abs(x); }

// Exactly CUDA's overloads, so that a call that is ambiguous there is ambiguous here.
#define __AIOGPU_ORDER(prefix, Result, A, B)                        \
  __AIOGPU_BUILTIN Result prefix##min(A a, B b) {                   \
    return static_cast<Result>(a) < static_cast<Result>(b) ? a : b; \
  }                                                                 \
  __AIOGPU_BUILTIN Result prefix##max(A a, B b) {                   \
    return static_cast<Result>(a) > static_cast<Result>(b) ? a : b; \
  }
#define __AIOGPU_INTEGER_ORDER(T)                      \
  __AIOGPU_ORDER(, T, T, T)                            \
  __AIOGPU_ORDER(, unsigned T, unsigned T, unsigned T) \
  __AIOGPU_ORDER(, unsigned T, T, unsigned T)          \
  __AIOGPU_ORDER(, unsigned T, unsigned T, T)
#define __AIOGPU_REAL_ORDER(Result, A, B)                                      \
  __AIOGPU_BUILTIN Result min(A a, B b) { return fmin(Result(a), Result(b)); } \
  __AIOGPU_BUILTIN Result max(A a, B b) { return fmax(Result(a), Result(b)); }
__AIOGPU_INTEGER_ORDER(int)
__AIOGPU_INTEGER_ORDER(long)
__AIOGPU_INTEGER_ORDER(long long)
__AIOGPU_ORDER(u, unsigned, unsigned, unsigned)
__AIOGPU_ORDER(ll, long long, long long, long long)
__AIOGPU_ORDER(ull, unsigned long long, unsigned long long, unsigned long long)
__AIOGPU_REAL_ORDER(float, float, float)
__AIOGPU_REAL_ORDER(double, double, double)
__AIOGPU_REAL_ORDER(double, float, double)
__AIOGPU_REAL_ORDER(double, double, float)
