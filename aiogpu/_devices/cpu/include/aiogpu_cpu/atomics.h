// Atomics and fences. Streams are host threads, so every scope is the whole process.
#pragma once

namespace __aiogpu {

// An atomic that changes nothing is usually a thread waiting for another, which may be in its own
// block. Giving way is dear for the kernels that are not waiting, so it happens only now and then.
static inline void note_idle_atomic() {
  static thread_local unsigned count;
  if (++count % 256 == 0) executor->sleep(0);
}

// Replaces the value with change(value), and returns the value it had.
template <class T, class Change>
inline T __update(T* address, Change change) {
  T before, after;
  __atomic_load(address, &before, __ATOMIC_RELAXED);
  do {
    after = change(before);
  } while (!__atomic_compare_exchange(address, &before, &after, true, __ATOMIC_SEQ_CST,
                                      __ATOMIC_RELAXED));
  if (__builtin_memcmp(&before, &after, sizeof(T)) == 0) note_idle_atomic();
  return before;
}

}  // namespace __aiogpu

#define __AIOGPU_ATOMIC_IN(name, T, result)                                 \
  __AIOGPU_BUILTIN T name(T* address, T value) {                            \
    return __aiogpu::__update(address, [=](T old) -> T { return result; }); \
  }
#define __AIOGPU_ATOMIC(name, T, result)      \
  __AIOGPU_ATOMIC_IN(name, T, result)         \
  __AIOGPU_ATOMIC_IN(name##_block, T, result) \
  __AIOGPU_ATOMIC_IN(name##_system, T, result)

#define __AIOGPU_CAS_IN(name, T)                                                              \
  __AIOGPU_BUILTIN T name(T* address, T expected, T value) {                                  \
    return __aiogpu::__update(address, [=](T old) { return old == expected ? value : old; }); \
  }

#define __AIOGPU_ORDERED_ATOMICS(T)              \
  __AIOGPU_ATOMIC(atomicMin, T, min(old, value)) \
  __AIOGPU_ATOMIC(atomicMax, T, max(old, value)) \
  __AIOGPU_ATOMIC(atomicAnd, T, (old & value))   \
  __AIOGPU_ATOMIC(atomicOr, T, (old | value))    \
  __AIOGPU_ATOMIC(atomicXor, T, (old ^ value))
#define __AIOGPU_INTEGER_ATOMICS(T)          \
  __AIOGPU_ORDERED_ATOMICS(T)                \
  __AIOGPU_ATOMIC(atomicAdd, T, old + value) \
  __AIOGPU_ATOMIC(atomicExch, T, value)      \
  __AIOGPU_CAS_IN(atomicCAS, T)              \
  __AIOGPU_CAS_IN(atomicCAS_block, T)        \
  __AIOGPU_CAS_IN(atomicCAS_system, T)

// Exactly CUDA's overloads: it has no atomicAdd for long long, for one.
__AIOGPU_INTEGER_ATOMICS(int)
__AIOGPU_INTEGER_ATOMICS(unsigned)
__AIOGPU_INTEGER_ATOMICS(unsigned long long)
__AIOGPU_ORDERED_ATOMICS(long long)
__AIOGPU_CAS_IN(atomicCAS, unsigned short)
__AIOGPU_ATOMIC(atomicAdd, float, old + value)
__AIOGPU_ATOMIC(atomicAdd, double, old + value)
__AIOGPU_ATOMIC(atomicExch, float, value)
__AIOGPU_ATOMIC(atomicSub, int, old - value)
__AIOGPU_ATOMIC(atomicSub, unsigned, old - value)
__AIOGPU_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
__AIOGPU_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)

inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __threadfence_system(); }
inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
