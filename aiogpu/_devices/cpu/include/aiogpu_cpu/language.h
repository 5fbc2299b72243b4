// CUDA's keywords and built-in variables, and the little of the C library that kernels have.
// __shared__ and __launch_bounds__ are not macros: rewrite.py translates them.
#pragma once

#include "../aiogpu_cpu_executor.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
// The oldest CUDA that aiogpu supports, for sources that choose their intrinsics by version.
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 0
#define CUDART_VERSION 12000

#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __maxnreg__(count)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
#define NULL __null

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef long clock_t;

extern "C" {
int printf(const char*, ...);
void* malloc(size_t) noexcept;
void free(void*) noexcept;
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
}
inline void* operator new(size_t, void* place) noexcept { return place; }
inline void* operator new[](size_t, void* place) noexcept { return place; }

static thread_local uint3 threadIdx, blockIdx;
static thread_local dim3 blockDim, gridDim;
static int warpSize = 32;  // not a constant expression in CUDA either

namespace __aiogpu {

static const Executor* executor;

template <class T>
struct Identity {
  using type = T;
};

template <class To, class From>
inline To __bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "the sizes differ");
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

[[noreturn]] static inline void __fault(const char* what, const char* file, int line) {
  executor->fault(what, file, line);
  __builtin_unreachable();
}

// What an `extern __shared__` declaration is bound to.
template <class Reference>
static inline Reference __dynamic_shared() {
  return reinterpret_cast<Reference>(*static_cast<char*>(executor->dynamic_shared()));
}

template <int number>
struct __Constant {
  static constexpr int __value = number;
};

template <class... Hints>
constexpr int __thread_bound(int threads, Hints...) {
  return threads;
}

}  // namespace __aiogpu

#define assert(...)        \
  ((__VA_ARGS__) ? (void)0 \
                 : ::__aiogpu::__fault("assertion `" #__VA_ARGS__ "` failed", __FILE__, __LINE__))
#define __trap() ::__aiogpu::__fault("__trap() was called", __FILE__, __LINE__)
#define __brkpt() ::__aiogpu::__fault("__brkpt() was called", __FILE__, __LINE__)

// A GPU sleeps for a millisecond at most, whatever it is asked.
static inline void __nanosleep(unsigned nanoseconds) {
  __aiogpu::executor->sleep(nanoseconds < 1000000 ? nanoseconds : 1000000);
}

// Giving way lets the threads of a block wait out a delay together, not one after another.
static inline long long clock64() {
  __aiogpu::executor->sleep(0);
  return __aiogpu::executor->clock();
}
static inline clock_t clock() { return clock64(); }
