// CUDA's C-style complex numbers on the CPU device.
#pragma once

#define __AIOGPU_C_COMPLEX(_Complex_t, _Real, suffix)                                           \
  typedef _Real##2 _Complex_t;                                                                  \
  inline _Complex_t make_##_Complex_t(_Real __re, _Real __im) { return {__re, __im}; }          \
  inline _Real cuCreal##suffix(_Complex_t __a) { return __a.x; }                                \
  inline _Real cuCimag##suffix(_Complex_t __a) { return __a.y; }                                \
  inline _Real cuCabs##suffix(_Complex_t __a) { return __builtin_hypot##suffix(__a.x, __a.y); } \
  inline _Complex_t cuConj##suffix(_Complex_t __a) { return {__a.x, -__a.y}; }                  \
  inline _Complex_t cuCadd##suffix(_Complex_t __a, _Complex_t __b) {                            \
    return {__a.x + __b.x, __a.y + __b.y};                                                      \
  }                                                                                             \
  inline _Complex_t cuCsub##suffix(_Complex_t __a, _Complex_t __b) {                            \
    return {__a.x - __b.x, __a.y - __b.y};                                                      \
  }                                                                                             \
  inline _Complex_t cuCmul##suffix(_Complex_t __a, _Complex_t __b) {                            \
    return {__a.x * __b.x - __a.y * __b.y, __a.x * __b.y + __a.y * __b.x};                      \
  }                                                                                             \
  inline _Complex_t cuCdiv##suffix(_Complex_t __a, _Complex_t __b) {                            \
    const auto __quotient = __extension__(__complex__ _Real){__a.x, __a.y} /                    \
                            __extension__(__complex__ _Real){__b.x, __b.y};                     \
    return {__real__ __quotient, __imag__ __quotient};                                          \
  }                                                                                             \
  inline _Complex_t cuCfma##suffix(_Complex_t __a, _Complex_t __b, _Complex_t __c) {            \
    return cuCadd##suffix(cuCmul##suffix(__a, __b), __c);                                       \
  }

__AIOGPU_C_COMPLEX(cuFloatComplex, float, f)
__AIOGPU_C_COMPLEX(cuDoubleComplex, double, )

typedef cuFloatComplex cuComplex;
inline cuComplex make_cuComplex(float __re, float __im) { return {__re, __im}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex __a) { return {__a.x, __a.y}; }
inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex __a) {
  return {float(__a.x), float(__a.y)};
}
