// CUDA's scalar intrinsics. The fast, approximate ones are exact here.
#pragma once

__AIOGPU_BUILTIN float __expf(float x) { return expf(x); }
__AIOGPU_BUILTIN float __exp10f(float x) { return exp10f(x); }
__AIOGPU_BUILTIN float __logf(float x) { return logf(x); }
__AIOGPU_BUILTIN float __log2f(float x) { return log2f(x); }
__AIOGPU_BUILTIN float __log10f(float x) { return log10f(x); }
__AIOGPU_BUILTIN float __sinf(float x) { return sinf(x); }
__AIOGPU_BUILTIN float __cosf(float x) { return cosf(x); }
__AIOGPU_BUILTIN float __tanf(float x) { return tanf(x); }
__AIOGPU_BUILTIN float __tanhf(float x) { return tanhf(x); }
__AIOGPU_BUILTIN void __sincosf(float x, float* s, float* c) { sincosf(x, s, c); }
__AIOGPU_BUILTIN float __powf(float x, float y) { return powf(x, y); }
__AIOGPU_BUILTIN float __fdividef(float x, float y) { return x / y; }
__AIOGPU_BUILTIN float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
__AIOGPU_BUILTIN float __frsqrt_rn(float x) { return rsqrtf(x); }
__AIOGPU_BUILTIN float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
__AIOGPU_BUILTIN double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

#define __AIOGPU_ARITHMETIC(T, letter)                              \
  __AIOGPU_BUILTIN T __##letter##add_rn(T x, T y) { return x + y; } \
  __AIOGPU_BUILTIN T __##letter##sub_rn(T x, T y) { return x - y; } \
  __AIOGPU_BUILTIN T __##letter##mul_rn(T x, T y) { return x * y; } \
  __AIOGPU_BUILTIN T __##letter##div_rn(T x, T y) { return x / y; } \
  __AIOGPU_BUILTIN T __##letter##rcp_rn(T x) { return 1 / x; }      \
  __AIOGPU_BUILTIN T __##letter##sqrt_rn(T x) { return sqrt(x); }
__AIOGPU_ARITHMETIC(float, f)
__AIOGPU_ARITHMETIC(double, d)

#define __AIOGPU_REINTERPRET(name, To, From) \
  __AIOGPU_BUILTIN To name(From x) { return __aiogpu::__bit_cast<To>(x); }
__AIOGPU_REINTERPRET(__float_as_int, int, float)
__AIOGPU_REINTERPRET(__float_as_uint, unsigned, float)
__AIOGPU_REINTERPRET(__int_as_float, float, int)
__AIOGPU_REINTERPRET(__uint_as_float, float, unsigned)
__AIOGPU_REINTERPRET(__double_as_longlong, long long, double)
__AIOGPU_REINTERPRET(__longlong_as_double, double, long long)
__AIOGPU_BUILTIN int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
__AIOGPU_BUILTIN int __double2loint(double x) { return __double_as_longlong(x); }
__AIOGPU_BUILTIN double __hiloint2double(int high, int low) {
  return __longlong_as_double(static_cast<unsigned long long>(high) << 32 | unsigned(low));
}

namespace __aiogpu {

// A GPU clamps where C++ leaves the conversion undefined.
template <class Integer>
inline Integer __saturate(double whole) {
  constexpr bool is_signed = Integer(-1) < 0;
  constexpr Integer highest = ~0ull >> (64 - 8 * sizeof(Integer) + is_signed);
  constexpr Integer lowest = Integer(~highest);
  if (whole != whole) return sizeof(Integer) == 8 ? Integer(1ull << 63) : 0;
  return whole >= double(highest) ? highest : whole <= double(lowest) ? lowest : Integer(whole);
}

}  // namespace __aiogpu

#define __AIOGPU_CONVERT(Real, name, Integer)               \
  __AIOGPU_BUILTIN Integer __##Real##2##name##_rn(Real x) { \
    return __aiogpu::__saturate<Integer>(rint(x));          \
  }                                                         \
  __AIOGPU_BUILTIN Integer __##Real##2##name##_rz(Real x) { \
    return __aiogpu::__saturate<Integer>(trunc(x));         \
  }                                                         \
  __AIOGPU_BUILTIN Integer __##Real##2##name##_rd(Real x) { \
    return __aiogpu::__saturate<Integer>(floor(x));         \
  }                                                         \
  __AIOGPU_BUILTIN Integer __##Real##2##name##_ru(Real x) { \
    return __aiogpu::__saturate<Integer>(ceil(x));          \
  }                                                         \
  __AIOGPU_BUILTIN Real __##name##2##Real##_rn(Integer x) { return x; }
__AIOGPU_CONVERT(float, int, int)
__AIOGPU_CONVERT(float, uint, unsigned)
__AIOGPU_CONVERT(float, ll, long long)
__AIOGPU_CONVERT(float, ull, unsigned long long)
__AIOGPU_CONVERT(double, int, int)
__AIOGPU_CONVERT(double, uint, unsigned)
__AIOGPU_CONVERT(double, ll, long long)
__AIOGPU_CONVERT(double, ull, unsigned long long)
__AIOGPU_BUILTIN float __double2float_rn(double x) { return x; }

__AIOGPU_BUILTIN int __popc(unsigned x) { return __builtin_popcount(x); }
__AIOGPU_BUILTIN int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
__AIOGPU_BUILTIN int __clz(int x) { return x ? __builtin_clz(x) : 32; }
__AIOGPU_BUILTIN int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
__AIOGPU_BUILTIN int __ffs(int x) { return __builtin_ffs(x); }
__AIOGPU_BUILTIN int __ffsll(long long x) { return __builtin_ffsll(x); }
__AIOGPU_BUILTIN unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}
__AIOGPU_BUILTIN unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
__AIOGPU_BUILTIN unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
__AIOGPU_BUILTIN unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << min(shift, 32u) >> 32;
}
__AIOGPU_BUILTIN unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> min(shift, 32u);
}
__AIOGPU_BUILTIN unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift & 31);
}
__AIOGPU_BUILTIN unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift & 31);
}

__AIOGPU_BUILTIN int __mul24(int x, int y) { return (x << 8 >> 8) * (y << 8 >> 8); }
__AIOGPU_BUILTIN unsigned __umul24(unsigned x, unsigned y) {
  return (x & 0xffffff) * (y & 0xffffff);
}
__AIOGPU_BUILTIN int __mulhi(int x, int y) { return 1ll * x * y >> 32; }
__AIOGPU_BUILTIN unsigned __umulhi(unsigned x, unsigned y) { return 1ull * x * y >> 32; }
__AIOGPU_BUILTIN long long __mul64hi(long long x, long long y) { return __int128_t(x) * y >> 64; }
__AIOGPU_BUILTIN unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return __uint128_t(x) * y >> 64;
}
__AIOGPU_BUILTIN int __hadd(int x, int y) { return (0ll + x + y) >> 1; }
__AIOGPU_BUILTIN int __rhadd(int x, int y) { return (1ll + x + y) >> 1; }
__AIOGPU_BUILTIN unsigned __uhadd(unsigned x, unsigned y) { return (0ull + x + y) >> 1; }
__AIOGPU_BUILTIN unsigned __urhadd(unsigned x, unsigned y) { return (1ull + x + y) >> 1; }
__AIOGPU_BUILTIN unsigned __sad(int x, int y, unsigned z) { return max(x, y) - min(x, y) + z; }
__AIOGPU_BUILTIN unsigned __usad(unsigned x, unsigned y, unsigned z) {
  return max(x, y) - min(x, y) + z;
}

#define __AIOGPU_DOT(Word, Bytes)                                                       \
  __AIOGPU_BUILTIN Word __dp4a(Bytes a, Bytes b, Word sum) {                            \
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;                         \
  }                                                                                     \
  __AIOGPU_BUILTIN Word __dp4a(Word a, Word b, Word sum) {                              \
    return __dp4a(__aiogpu::__bit_cast<Bytes>(a), __aiogpu::__bit_cast<Bytes>(b), sum); \
  }
__AIOGPU_DOT(int, char4)
__AIOGPU_DOT(unsigned, uchar4)

// Cache hints. Those that bypass a GPU's cache are used to poll, so they must really load.
#define __AIOGPU_LOAD(name)                  \
  template <class T>                         \
  inline T name(const T* address) {          \
    __atomic_signal_fence(__ATOMIC_SEQ_CST); \
    return *address;                         \
  }
#define __AIOGPU_STORE(name)                                                 \
  template <class T>                                                         \
  inline void name(T* address, typename __aiogpu::Identity<T>::type value) { \
    *address = value;                                                        \
    __atomic_signal_fence(__ATOMIC_SEQ_CST);                                 \
  }
__AIOGPU_LOAD(__ldg)
__AIOGPU_LOAD(__ldca)
__AIOGPU_LOAD(__ldcg)
__AIOGPU_LOAD(__ldcs)
__AIOGPU_LOAD(__ldcv)
__AIOGPU_LOAD(__ldlu)
__AIOGPU_STORE(__stcg)
__AIOGPU_STORE(__stcs)
__AIOGPU_STORE(__stwb)
__AIOGPU_STORE(__stwt)
