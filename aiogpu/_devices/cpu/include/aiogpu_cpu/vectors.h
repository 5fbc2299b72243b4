// CUDA's vector types, with its sizes and alignments.
#pragma once

#define __AIOGPU_VECTORS(name, T)                                               \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  __AIOGPU_BUILTIN name##1 make_##name##1(T x) { return {x}; }                  \
  __AIOGPU_BUILTIN name##2 make_##name##2(T x, T y) { return {x, y}; }          \
  __AIOGPU_BUILTIN name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }  \
  __AIOGPU_BUILTIN name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

__AIOGPU_VECTORS(char, signed char)
__AIOGPU_VECTORS(uchar, unsigned char)
__AIOGPU_VECTORS(short, short)
__AIOGPU_VECTORS(ushort, unsigned short)
__AIOGPU_VECTORS(int, int)
__AIOGPU_VECTORS(uint, unsigned)
__AIOGPU_VECTORS(long, long)
__AIOGPU_VECTORS(ulong, unsigned long)
__AIOGPU_VECTORS(longlong, long long)
__AIOGPU_VECTORS(ulonglong, unsigned long long)
__AIOGPU_VECTORS(float, float)
__AIOGPU_VECTORS(double, double)
#undef __AIOGPU_VECTORS

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
