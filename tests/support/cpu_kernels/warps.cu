constexpr unsigned kAll = 0xffffffff;

__global__ void shuffles(double4* out, int operand, int width) {
  const int rank = threadIdx.x + blockDim.x * threadIdx.y;
  out[rank].x = __shfl_sync(kAll, rank, operand, width);
  out[rank].y = __shfl_up_sync(kAll, float(rank), operand, width);
  out[rank].z = __shfl_down_sync(kAll, double(rank), operand, width);
  out[rank].w = __shfl_xor_sync(kAll, (long long)rank << 33, operand, width) >> 33;
}

// Odd and even lanes form groups of their own.
__global__ void votes(const int* x, long long (*out)[9], int live) {
  if (threadIdx.x >= live) return;
  const unsigned mask = 0x55555555u << threadIdx.x % 2;
  const int value = x[threadIdx.x];
  long long* own = out[threadIdx.x];
  int same;
  own[0] = __ballot_sync(mask, value > 0);
  own[1] = __any_sync(mask, value == 2);
  own[2] = __all_sync(mask, value > -2);
  own[3] = __match_any_sync(mask, value);
  __match_all_sync(mask, value, &same);
  own[4] = same;
  __syncwarp();
  own[5] = __reduce_add_sync(mask, value);
  own[6] = __reduce_min_sync(mask, value);
  own[7] = __reduce_max_sync(mask, unsigned(value));
  own[8] = __reduce_xor_sync(mask, unsigned(value));
}

__global__ void active_lanes(uint2* out) {
  if (threadIdx.x == 1) return;
  if (threadIdx.x % 32 < 4) out[threadIdx.x].x = __activemask();
  __syncwarp();
  out[threadIdx.x].y = __activemask();
}

__global__ void misuse(int how) {
  if (how == 0) __syncwarp(1);
  if (how == 1) threadIdx.x == 3 ? __syncwarp() : __syncthreads();
  if (how == 2) __shfl_sync(kAll, 0, 0, 3);
}
