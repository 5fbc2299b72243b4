// Cooperative groups on the CPU device: blocks, and tiles of up to a warp.
#pragma once

namespace cooperative_groups {

struct thread_block {
  static void sync() { __syncthreads(); }
  static unsigned thread_rank() { return __aiogpu::__thread_rank(); }
  static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned size() { return num_threads(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

// A kernel that can reach this function gets a cooperative launch, which here is of one block.
__noinline__ inline void __aiogpu_sync_grid() { __syncthreads(); }

struct grid_group {
  static void sync() { __aiogpu_sync_grid(); }
  static unsigned long long block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z);
  }
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long thread_rank() {
    return block_rank() * thread_block::size() + thread_block::thread_rank();
  }
  static unsigned long long num_threads() { return num_blocks() * thread_block::size(); }
  static unsigned long long size() { return num_threads(); }
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
};

template <unsigned _Size, class _Parent = void>
struct thread_block_tile {
  static_assert(_Size && _Size <= 32 && !(_Size & (_Size - 1)),
                "the CPU device cannot run tiles other than of 1, 2, 4, 8, 16 or 32 threads");

  explicit thread_block_tile(unsigned __parent_size) : __parent_size(__parent_size) {}
  template <class _Other>
  thread_block_tile(const thread_block_tile<_Size, _Other>& __tile)
      : __parent_size(__tile.__parent_size) {}

  static void sync() { __syncwarp(__lanes()); }
  static unsigned thread_rank() { return thread_block::thread_rank() % _Size; }
  static constexpr unsigned num_threads() { return _Size; }
  static constexpr unsigned size() { return _Size; }
  unsigned meta_group_rank() const { return thread_block::thread_rank() % __parent_size / _Size; }
  unsigned meta_group_size() const { return (__parent_size + _Size - 1) / _Size; }

  template <class _Tp>
  static _Tp shfl(_Tp __value, int __lane) {
    return __by_words(__value,
                      [=](int __word) { return __shfl_sync(__lanes(), __word, __lane, _Size); });
  }
  template <class _Tp>
  static _Tp shfl_up(_Tp __value, unsigned __by) {
    return __by_words(__value,
                      [=](int __word) { return __shfl_up_sync(__lanes(), __word, __by, _Size); });
  }
  template <class _Tp>
  static _Tp shfl_down(_Tp __value, unsigned __by) {
    return __by_words(__value,
                      [=](int __word) { return __shfl_down_sync(__lanes(), __word, __by, _Size); });
  }
  template <class _Tp>
  static _Tp shfl_xor(_Tp __value, unsigned __bits) {
    return __by_words(
        __value, [=](int __word) { return __shfl_xor_sync(__lanes(), __word, __bits, _Size); });
  }
  static int any(int __predicate) { return __any_sync(__lanes(), __predicate); }
  static int all(int __predicate) { return __all_sync(__lanes(), __predicate); }
  static unsigned ballot(int __predicate) {
    return __ballot_sync(__lanes(), __predicate) >> __first();
  }

  // Unlike the warp's own shuffles, a tile's take any small type that can be copied as bytes.
  template <class _Tp, class _Shuffle>
  static _Tp __by_words(_Tp __value, _Shuffle __shuffle) {
    static_assert(sizeof(_Tp) <= 32, "a tile shuffles values of up to 32 bytes");
    int __words[(sizeof(_Tp) + 3) / 4] = {};
    __builtin_memcpy(__words, &__value, sizeof __value);
    for (int& __word : __words) __word = __shuffle(__word);
    __builtin_memcpy(static_cast<void*>(&__value), __words, sizeof __value);
    return __value;
  }

  static unsigned __first() { return thread_block::thread_rank() % 32 - thread_rank(); }
  static unsigned __lanes() { return ~0u >> (32 - _Size) << __first(); }
  unsigned __parent_size;
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }

template <unsigned _Size, class _Parent>
inline thread_block_tile<_Size, _Parent> tiled_partition(const _Parent& __parent) {
  return thread_block_tile<_Size, _Parent>(__parent.size());
}

template <class _Group>
inline void sync(const _Group& __group) {
  __group.sync();
}

}  // namespace cooperative_groups
