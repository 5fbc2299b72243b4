// Adam and LAMB. Both are bound by memory, so a thread moves 16 bytes of each array at a time.

constexpr int kThreads = 256;  // in a block; _optimizers.py launches with the same number

template <typename T>
struct alignas(16) Pack {
  static constexpr int kWidth = 16 / sizeof(T);
  T at[kWidth];
};

// The bias corrections and complements come from the host, which works them out in double.
template <typename T>
struct Moments {
  T beta1, rest1, beta2, rest2, unbias1, unbias_root2, eps;

  // Advances m and v, and returns the direction of the step.
  __device__ T advance(T grad, T& m, T& v) const {
    m = beta1 * m + rest1 * grad;
    v = beta2 * v + rest2 * grad * grad;
    return m * unbias1 / (sqrt(v) * unbias_root2 + eps);
  }
};

// The elements from `first` on of all four arrays. Those outside [0, n) read as zero.
template <typename T>
struct Elements {
  static constexpr int kWidth = Pack<T>::kWidth;
  Pack<T> param, grad, m, v;
  long long first, n;
  bool whole;

  __device__ Elements(const T* params, const T* grads, const T* ms, const T* vs, long long first,
                      long long n)
      : first(first), n(n) {
    using Address = unsigned long long;
    const Address offset = first * sizeof(T);
    const Address bits = (Address(params) + offset) | (Address(grads) + offset) |
                         (Address(ms) + offset) | (Address(vs) + offset);
    whole = bits % 16 == 0 && first >= 0 && first + kWidth <= n;
    if (whole) {
      param = *reinterpret_cast<const Pack<T>*>(params + first);
      grad = *reinterpret_cast<const Pack<T>*>(grads + first);
      m = *reinterpret_cast<const Pack<T>*>(ms + first);
      v = *reinterpret_cast<const Pack<T>*>(vs + first);
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      param.at[i] = has(i) ? params[first + i] : T(0);
      grad.at[i] = has(i) ? grads[first + i] : T(0);
      m.at[i] = has(i) ? ms[first + i] : T(0);
      v.at[i] = has(i) ? vs[first + i] : T(0);
    }
  }

  __device__ bool has(int i) const { return first + i >= 0 && first + i < n; }

  __device__ void store(T* params, T* ms, T* vs) const {
    if (whole) {
      *reinterpret_cast<Pack<T>*>(params + first) = param;
      *reinterpret_cast<Pack<T>*>(ms + first) = m;
      *reinterpret_cast<Pack<T>*>(vs + first) = v;
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (!has(i)) continue;
      params[first + i] = param.at[i];
      ms[first + i] = m.at[i];
      vs[first + i] = v.at[i];
    }
  }
};

__device__ inline long long thread_index() {
  return static_cast<long long>(blockIdx.x) * kThreads + threadIdx.x;
}

// One thread for each pack, and one more for the shift.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    adam_step(T* param, const T* grad, T* m, T* v, long long n, T beta1, T rest1, T beta2, T rest2,
              T unbias1, T unbias_root2, T eps, T lr, T coupled_decay, T shrink) {
  const Moments<T> moments{beta1, rest1, beta2, rest2, unbias1, unbias_root2, eps};
  // Starting before the arrays aligns the packs of slices that all have the same offset.
  const long long shift = reinterpret_cast<unsigned long long>(param) % 16 / sizeof(T);
  const long long first = thread_index() * Pack<T>::kWidth - shift;
  if (first >= n) return;
  Elements<T> e(param, grad, m, v, first, n);
#pragma unroll
  for (int i = 0; i < Pack<T>::kWidth; ++i) {
    const T before = e.param.at[i];
    const T direction =
        moments.advance(e.grad.at[i] + coupled_decay * before, e.m.at[i], e.v.at[i]);
    e.param.at[i] = shrink * before - lr * direction;
  }
  e.store(param, m, v);
}

// Gives every thread the block's two sums. A fixed tree rather than atomics keeps them repeatable.
__device__ inline void sum_over_block(double& a, double& b) {
  __shared__ double sums[2][kThreads];
  const int t = threadIdx.x;
  sums[0][t] = a;
  sums[1][t] = b;
  __syncthreads();
  for (int half = kThreads / 2; half > 0; half /= 2) {
    if (t < half) {
      sums[0][t] += sums[0][t + half];
      sums[1][t] += sums[1][t + half];
    }
    __syncthreads();
  }
  a = sums[0][0];
  b = sums[1][0];
}

// Writes only `partials`, so a step that is cancelled after this kernel has changed nothing.
// Packs are not shifted, so that the order of the sums does not depend on an address.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    lamb_norms(const T* param, const T* grad, const T* m, const T* v, long long n, T beta1, T rest1,
               T beta2, T rest2, T unbias1, T unbias_root2, T eps, T decay, double* partials) {
  const Moments<T> moments{beta1, rest1, beta2, rest2, unbias1, unbias_root2, eps};
  const long long stride = static_cast<long long>(gridDim.x) * kThreads * Pack<T>::kWidth;
  double param_squares = 0, update_squares = 0;
  for (long long first = thread_index() * Pack<T>::kWidth; first < n; first += stride) {
    Elements<T> e(param, grad, m, v, first, n);
#pragma unroll
    for (int i = 0; i < Pack<T>::kWidth; ++i) {
      const T before = e.param.at[i];
      const double update = moments.advance(e.grad.at[i], e.m.at[i], e.v.at[i]) + decay * before;
      param_squares += static_cast<double>(before) * before;
      update_squares += update * update;
    }
  }
  sum_over_block(param_squares, update_squares);
  if (threadIdx.x == 0) {
    partials[2 * blockIdx.x] = param_squares;
    partials[2 * blockIdx.x + 1] = update_squares;
  }
}

// Has the grid of lamb_norms. Each block adds up the partial sums itself, which saves a launch.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    lamb_apply(T* param, const T* grad, T* m, T* v, long long n, T beta1, T rest1, T beta2, T rest2,
               T unbias1, T unbias_root2, T eps, T decay, const double* partials, T lr) {
  double param_squares = 0, update_squares = 0;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) {
    param_squares += partials[2 * block];
    update_squares += partials[2 * block + 1];
  }
  sum_over_block(param_squares, update_squares);
  const bool degenerate = param_squares == 0 || update_squares == 0;
  const double rate = degenerate ? lr : lr * sqrt(param_squares) / sqrt(update_squares);

  const Moments<T> moments{beta1, rest1, beta2, rest2, unbias1, unbias_root2, eps};
  const long long stride = static_cast<long long>(gridDim.x) * kThreads * Pack<T>::kWidth;
  for (long long first = thread_index() * Pack<T>::kWidth; first < n; first += stride) {
    Elements<T> e(param, grad, m, v, first, n);
#pragma unroll
    for (int i = 0; i < Pack<T>::kWidth; ++i) {
      const T before = e.param.at[i];
      const T update = moments.advance(e.grad.at[i], e.m.at[i], e.v.at[i]) + decay * before;
      // In double, because the ratio of a tiny update can be beyond float's range.
      e.param.at[i] = before - static_cast<T>(rate * update);
    }
    e.store(param, m, v);
  }
}
