// Operations in which the threads of a block or a warp wait for one another.
#pragma once

static inline void __syncthreads() { __aiogpu::executor->barrier(false); }
static inline int __syncthreads_count(int predicate) {
  return __aiogpu::executor->barrier(predicate);
}
static inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
static inline int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }

namespace __aiogpu {

static inline unsigned __thread_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

static inline unsigned __active_mask(int site) { return executor->active_mask(site); }

template <class T>
inline long long to_word(T value) {
  long long word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

// A shuffle works within segments of `width` lanes. `pick` maps this lane to its source.
template <class T, class Pick>
inline T __shuffle(unsigned mask, T value, int width, Pick pick) {
  if (width < 1 || width > 32 || (width & (width - 1))) {
    __fault("a shuffle's width is not a power of two up to 32", nullptr, 0);
  }
  const unsigned lane = __thread_rank() % 32;
  const unsigned source = pick(lane, lane & -width, lane | (width - 1));
  const long long word = executor->warp(WarpOperation::shuffle, mask, to_word(value), source);
  __builtin_memcpy(static_cast<void*>(&value), &word, sizeof value);
  return value;
}

}  // namespace __aiogpu

static inline void __syncwarp(unsigned mask = ~0u) {
  __aiogpu::executor->warp(__aiogpu::WarpOperation::sync, mask, 0, 0);
}
static inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return __aiogpu::executor->warp(__aiogpu::WarpOperation::ballot, mask, predicate, 0);
}
static inline int __any_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, predicate) != 0;
}
static inline int __all_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, !predicate) == 0;
}
static inline int __uni_sync(unsigned mask, int predicate) {
  return __all_sync(mask, predicate) || !__any_sync(mask, predicate);
}

// The lanes that reach the same call in the source are the ones that count as converged.
#define __activemask() (::__aiogpu::__active_mask(__COUNTER__))

// The half-precision headers use this too, after a user's macros.
#define __AIOGPU_SHUFFLE(name, _Tp, _Operand, source)                                             \
  __AIOGPU_BUILTIN _Tp name(unsigned __mask, _Tp __value, _Operand __operand, int __width = 32) { \
    const unsigned __n = __operand & 31;                                                          \
    return __aiogpu::__shuffle(                                                                   \
        __mask, __value, __width,                                                                 \
        [=](unsigned __lane, unsigned __first, unsigned __last) { return source; });              \
  }
#define __AIOGPU_SHUFFLES(_Tp)                                                                     \
  __AIOGPU_SHUFFLE(__shfl_sync, _Tp, int, __first + (__n & (__last - __first)))                    \
  __AIOGPU_SHUFFLE(__shfl_up_sync, _Tp, unsigned, __lane >= __first + __n ? __lane - __n : __lane) \
  __AIOGPU_SHUFFLE(__shfl_down_sync, _Tp, unsigned,                                                \
                   __lane + __n <= __last ? __lane + __n : __lane)                                 \
  __AIOGPU_SHUFFLE(__shfl_xor_sync, _Tp, int, (__lane ^ __n) <= __last ? __lane ^ __n : __lane)

#define __AIOGPU_EXCHANGES(T)                                                     \
  __AIOGPU_SHUFFLES(T)                                                            \
  __AIOGPU_BUILTIN unsigned __match_any_sync(unsigned mask, T value) {            \
    return __aiogpu::executor->warp(__aiogpu::WarpOperation::match, mask,         \
                                    __aiogpu::to_word(value), 0);                 \
  }                                                                               \
  __AIOGPU_BUILTIN unsigned __match_all_sync(unsigned mask, T value, int* same) { \
    const unsigned peers = __match_any_sync(mask, value);                         \
    *same = peers == __ballot_sync(mask, true);                                   \
    return *same ? mask : 0;                                                      \
  }
__AIOGPU_EXCHANGES(int)
__AIOGPU_EXCHANGES(unsigned)
__AIOGPU_EXCHANGES(long)
__AIOGPU_EXCHANGES(unsigned long)
__AIOGPU_EXCHANGES(long long)
__AIOGPU_EXCHANGES(unsigned long long)
__AIOGPU_EXCHANGES(float)
__AIOGPU_EXCHANGES(double)

#define __AIOGPU_REDUCE(name, T, operation)                                              \
  __AIOGPU_BUILTIN T name(unsigned mask, T value) {                                      \
    return __aiogpu::executor->warp(__aiogpu::WarpOperation::operation, mask, value, 0); \
  }
__AIOGPU_REDUCE(__reduce_add_sync, int, add)
__AIOGPU_REDUCE(__reduce_min_sync, int, min)
__AIOGPU_REDUCE(__reduce_max_sync, int, max)
__AIOGPU_REDUCE(__reduce_add_sync, unsigned, add)
__AIOGPU_REDUCE(__reduce_min_sync, unsigned, min)
__AIOGPU_REDUCE(__reduce_max_sync, unsigned, max)
__AIOGPU_REDUCE(__reduce_and_sync, unsigned, bit_and)
__AIOGPU_REDUCE(__reduce_or_sync, unsigned, bit_or)
__AIOGPU_REDUCE(__reduce_xor_sync, unsigned, bit_xor)
