// Names and macros that a C library's headers, or careless ones of ours, would collide with.
#define N 4
#define T float
#define run 7
#define executor 8
#define fault 9
#define Result 10
#include <cuda_bf16.h>

typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef long long int64_t;
__device__ int index = 1, time = 2;

template <class U>
__device__ U min(U a, U b) {
  return a < b ? a : b;
}
__device__ float3 max(float3 a, float3 b) { return a.x > b.x ? a : b; }

extern "C" __global__ void read(T* out) {
  const T y1 = min(1.5f, 2.5f), y0 = min<short>(3, 4);
  const char* text = "asm(\"x\") extern __shared__ int a[]; <<<";
  asm volatile("" ::: "memory");
  assert(__activemask() == 1);
  out[0] = N + 2 + y1 + y0 + index + time + max(1, 2) + (text[9] == 'e');
}
