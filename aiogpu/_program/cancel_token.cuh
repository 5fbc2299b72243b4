// The parameter type through which a running kernel learns that its launch was cancelled.
// The pump fills it in, so the layout must match CancelToken in _pump/core/work.hpp.
namespace aiogpu {

class cancel_token {
 public:
  // True once the launch is cancelled. Threads may disagree for a moment, so a thread must not
  // use this to leave a block that still has a barrier ahead: see block_cancelled().
  __device__ bool cancelled() const {
#ifdef __CUDA_ARCH__
    // Reading host memory crosses the bus, so one thread does it every 65 us and leaves the
    // answer in device memory for the others.
    volatile unsigned long long* relay = relay_;
    if (relay[0] == stop_value_) return true;
    unsigned long long now;
    unsigned lower_lanes;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower_lanes));
    now >>= 16;
    if ((__activemask() & lower_lanes) || relay[1] == now) return false;
    if (atomicExch(relay_ + 1, now) == now || *flag_ != stop_value_) return false;
    relay[0] = stop_value_;
    return true;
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
  const volatile unsigned long long* flag_;
  unsigned long long* relay_;
  unsigned long long stop_value_;
};

}  // namespace aiogpu
