// Copies integers, keeping each within [low, high], and moves *faults if that changed any.
template <typename T>
__global__ void clamp_integers(const T* in, T* out, long long count, long long low, long long high,
                               unsigned* faults) {
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const long long value = in[i];
    const long long safe = value < low ? low : value > high ? high : value;
    out[i] = (T)safe;
    // Not atomic, which host memory may not support. Threads that race still leave it changed.
    if (safe != value) *faults += 1;
}
