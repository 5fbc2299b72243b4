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
    // A whole GPU reading one address is slow, so each thread checks about every 100 us at most.
    unsigned cycles;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
    if (checked_ && cycles - checked_at_ < 200000u) return false;
    if (check()) {
      checked_ = 0;
      return true;
    }
    checked_ = 1;
    checked_at_ = cycles;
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
  // Reading the host's flag crosses the bus, so one thread at a time does it for all. In device
  // memory, relay_[0] is the stop value once that was seen, and relay_[1] while a thread reads.
  __device__ bool check() const {
    unsigned long long seen, reading;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(seen), "=l"(reading)
                 : "l"(relay_));
    if (seen == stop_value_) return true;
    if (reading == stop_value_ || !may_read()) return false;
    if (atomicExch(relay_ + 1, stop_value_) == stop_value_) return false;
    const bool stop = *flag_ == stop_value_;
    if (stop) atomicExch(relay_, stop_value_);
    atomicExch(relay_ + 1, 0ull);
    return stop;
  }

  // One thread of a warp may. A large grid of short threads would still queue at the atomic, so
  // there a thread's first check reads only in every 32nd block.
  __device__ bool may_read() const {
    unsigned lower_lanes;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower_lanes));
    if (__activemask() & lower_lanes) return false;
    const bool small_grid = 1ull * gridDim.x * gridDim.y * gridDim.z <= 256;
    return checked_ || small_grid || (blockIdx.x + blockIdx.y + blockIdx.z) % 32 == 0;
  }
#endif

  const volatile unsigned long long* flag_;
  unsigned long long* relay_;
  unsigned long long stop_value_;
  mutable unsigned checked_;
  mutable unsigned checked_at_;
};

}  // namespace aiogpu
