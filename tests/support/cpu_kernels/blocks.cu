__global__ void coordinates(uint3* threads, uint3* blocks) {
  const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const unsigned i = block * blockDim.x * blockDim.y * blockDim.z + thread;
  blocks[i] = blockIdx;
  __syncthreads();
  threads[i] = threadIdx;
}

__global__ void block_sums(const int* __restrict__ x, int* sums) {
  static __shared__ int partial[1024];
  partial[threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
  for (unsigned half = blockDim.x / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x >= half) return;
    partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  sums[blockIdx.x] = partial[0];
}

__global__ void barrier_votes(int3* out, int live) {
  if (threadIdx.x >= live) return;
  out[threadIdx.x].x = __syncthreads_count(threadIdx.x % 3 == 0);
  out[threadIdx.x].y = __syncthreads_or(threadIdx.x == 40);
  out[threadIdx.x].z = __syncthreads_and(threadIdx.x < 40);
}

__global__ void missing_barrier(int* out, int value) {
  __shared__ alignas(64) volatile int shared;
  if (threadIdx.x == 0) shared = value;
  out[threadIdx.x] = shared;
}

__global__ void large_locals(int* out) {
  volatile int own[4000];
  for (int i = 0; i < 4000; ++i) own[i] = threadIdx.x;
  __syncthreads();
  for (int i = 0; i < 4000; ++i) out[threadIdx.x] += own[i];
}

#define DYNAMIC(T, name) extern __shared__ T name[]
extern __shared__ float at_file_scope[];
extern __shared__ float at_file_scope[];

namespace shapes {
template <class T, int Threads>
__global__ void __launch_bounds__(Threads * 2, 1) flip(T* x) {
  extern __shared__ __align__(16) unsigned char bytes[];
  T* staged = reinterpret_cast<T*>(bytes);
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}
}  // namespace shapes

__global__ void dynamic_addresses(const volatile void** out) {
  DYNAMIC(double, by_macro);
  extern volatile __shared__ int first[], second[];
  extern __shared__ long scalar;
  __shared__ extern short rows[][4];
  alignas(128) extern __shared__ char aligned[];
  const volatile void* all[] = {at_file_scope, by_macro, first, second, rows[0], aligned, &scalar};
  for (int i = 0; i < 7; ++i) out[i] = all[i];
}

__global__ void fill_shared(unsigned char* out, int bytes) {
  extern __shared__ unsigned char space[];
  for (int i = threadIdx.x; i < bytes; i += blockDim.x) space[i] = i % 251;
  __syncthreads();
  *out = space[bytes - 1];
}

__global__ void check_below(const int* x, int limit) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  __syncthreads();
  assert(x[i] < limit);
  if (x[i] < 0) __trap();
  __syncthreads();
}

// Each thread waits for the one after it.
__global__ void relay(int* turn, int how) {
  const int mine = blockDim.x - 1 - threadIdx.x;
  if (how == 0)
    while (*(volatile int*)turn != mine) __nanosleep(100);
  if (how == 1)
    while (atomicAdd(turn, 0) != mine) continue;
  if (how == 2)
    while (*(volatile int*)turn != mine) clock64();
  atomicAdd(turn, 1);
}

__global__ void latch(int* arrived, volatile int* open) {
  atomicAdd(arrived, 1);
  while (!*open) __nanosleep(100000);
}

__global__ void time_sleep(long long* elapsed, int nanoseconds) {
  const long long start = clock64();
  __nanosleep(nanoseconds);
  elapsed[threadIdx.x] = clock64() - start;
}

__global__ void count(int* i, unsigned long long* u, float* f, double* d) {
  atomicAdd(i, 1);
  atomicSub_system(i + 1, 1);
  atomicMax(i + 2, int(blockIdx.x));
  atomicMin_block(i + 3, -int(threadIdx.x));
  atomicInc((unsigned*)i + 4, 6);
  atomicDec((unsigned*)i + 5, 6);
  atomicOr(i + 6, 1 << threadIdx.x % 8);
  while (atomicCAS(i + 7, 0, 1) != 0) continue;
  __threadfence();
  ++*(volatile int*)(i + 8);
  __threadfence_system();
  atomicExch(i + 7, 0);
  atomicAdd_system(u, 1ull << 32);
  atomicAdd(f, 1);
  atomicAdd(d, 0.5);
}

__global__ void greet(float x) { printf("thread %d has %.1f\n", threadIdx.x, x); }
