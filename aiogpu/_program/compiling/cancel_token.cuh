// The parameter type through which a running kernel learns that its launch was cancelled.
// The pump fills in the fields of CancelToken in _pump/core/work.hpp, and zeroes the rest.
// Saved modules hold this layout, so it cannot change.
namespace aiogpu {

class cancel_token {
 public:
  // True once the launch is cancelled. Threads may disagree for a moment, so a thread must not
  // use this to leave a block that still has a barrier ahead: see block_cancelled().
  __device__ bool cancelled() const {
#ifdef __CUDA_ARCH__
    // A whole GPU reading one address is slow, so each thread looks about every 100 us at most.
    unsigned cycles;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
    if (looked_ && cycles - looked_at_ < 200000u) return false;
    if (look()) {
      looked_ = 0;
      return true;
    }
    looked_ = 1;
    looked_at_ = cycles;
    return false;
#else
    return __atomic_load_n(flag_, __ATOMIC_RELAXED) == stop_value_;
#endif
  }

  // A barrier that gives every thread of the block the same answer.
  __device__ bool block_cancelled() const {
    const bool first = (threadIdx.x | threadIdx.y | threadIdx.z) == 0;
    return __syncthreads_or(first && cancelled());
  }

 private:
#ifdef __CUDA_ARCH__
  // Reading the host's flag crosses the bus. So one thread does it for all, and leaves the answer
  // and the time in device memory. Blocks' first threads take turns; others stand in if none does.
  __device__ bool look() const {
    unsigned long long answer, asked_at, now;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(answer), "=l"(asked_at)
                 : "l"(relay_));
    if (answer == stop_value_) return true;
    unsigned lower_lanes;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower_lanes));
    if (__activemask() & lower_lanes) return false;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    const bool first = (threadIdx.x | threadIdx.y | threadIdx.z) == 0;
    if (now - asked_at < (first ? 50000u : 300000u)) return false;
    if (atomicCAS(relay_ + 1, asked_at, now) != asked_at || *flag_ != stop_value_) return false;
    atomicExch(relay_, stop_value_);
    return true;
  }
#endif

  const volatile unsigned long long* flag_;
  unsigned long long* relay_;
  unsigned long long stop_value_;
  mutable unsigned looked_;
  mutable unsigned looked_at_;
};

}  // namespace aiogpu
