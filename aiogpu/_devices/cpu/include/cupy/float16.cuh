// CuPy's float16 on the CPU device. Arithmetic goes through float.
#pragma once

#include "../cuda_fp16.h"
#include "carray.cuh"  // as CuPy's header does

class float16 {
 public:
  float16() = default;
  float16(float __value) : __half_value(__value) {}
  explicit float16(bool __value) : __half_value(int(__value)) {}
  explicit float16(int __value) : __half_value(__value) {}
  explicit float16(unsigned __value) : __half_value(__value) {}
  explicit float16(long long __value) : __half_value(__value) {}
  explicit float16(unsigned long long __value) : __half_value(__value) {}
  explicit float16(double __value) : __half_value(__value) {}
  explicit float16(const __half& __value) : __half_value(__value) {}
  explicit float16(const __half_raw& __value) : __half_value(__value) {}

  operator float() const { return __half_value; }
  unsigned short to_bits() const { return __half_as_ushort(__half_value); }
  static float16 from_bits(unsigned short __bits) { return float16(__half_raw{__bits}); }

  int iszero() const { return float(*this) == 0; }
  int isnan() const { return __builtin_isnan(float(*this)) != 0; }
  int isinf() const { return __builtin_isinf(float(*this)) != 0; }
  int isfinite() const { return __builtin_isfinite(float(*this)) != 0; }
  int signbit() const { return to_bits() >> 15; }

#define __AIOGPU_ASSIGNMENT(op, result)          \
  template <class _Tp>                           \
  float16& operator op(const _Tp& __other) {     \
    return *this = static_cast<float16>(result); \
  }
  __AIOGPU_ASSIGNMENT(=, __other)
  __AIOGPU_ASSIGNMENT(+=, *this + __other)
  __AIOGPU_ASSIGNMENT(-=, *this - __other)
  __AIOGPU_ASSIGNMENT(*=, *this* __other)
  __AIOGPU_ASSIGNMENT(/=, *this / __other)

  friend float16 copysign(float16 __size, float16 __sign) {
    return from_bits((__size.to_bits() & 0x7fff) | __sign.signbit() << 15);
  }

  friend float16 nextafter(float16 __from, float16 __to) {
    if (!__from.isfinite() || __to.isnan()) return from_bits(0x7e00);
    if (__from == __to) return __from;
    if (__from.iszero()) return copysign(from_bits(1), __to);
    return from_bits(__from.to_bits() + ((__from < __to) == (__from > 0) ? 1 : -1));
  }

 private:
  __half __half_value;
};

inline float16 fmin(float16 __a, float16 __b) { return __builtin_fminf(__a, __b); }
inline float16 fmax(float16 __a, float16 __b) { return __builtin_fmaxf(__a, __b); }
inline float16(min)(float16 __a, float16 __b) { return fmin(__a, __b); }
inline float16(max)(float16 __a, float16 __b) { return fmax(__a, __b); }
inline int iszero(float16 __a) { return __a.iszero(); }
inline int isnan(float16 __a) { return __a.isnan(); }
inline int isinf(float16 __a) { return __a.isinf(); }
inline int isfinite(float16 __a) { return __a.isfinite(); }
inline int signbit(float16 __a) { return __a.signbit(); }
