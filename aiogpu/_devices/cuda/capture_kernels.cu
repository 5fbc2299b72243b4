// The kernels that `capture` itself launches. Every parameter has 8 bytes.
using u64 = unsigned long long;

__device__ u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ u64 thread_count() { return (u64)gridDim.x * blockDim.x; }

// Copies integers, keeping each within [low, high]. Changing one moves the counter at `faults`, or
// with `slots` sets the top byte of its slot's word. `per_row` is 0 if it belongs to every row.
extern "C" __global__ void clamp_integers(void* in, void* out, u64 size, u64 count, long long low,
                                          long long high, const long long* slots, u64 rows,
                                          unsigned char* faults, u64 per_row) {
    for (u64 i = thread_index(); i < count; i += thread_count()) {
        const long long value = size == 8   ? ((long long*)in)[i]
                                : size == 4 ? ((int*)in)[i]
                                            : ((unsigned char*)in)[i];
        const long long safe = value < low ? low : value > high ? high : value;
        if (size == 8) ((long long*)out)[i] = safe;
        if (size == 4) ((int*)out)[i] = safe;
        if (size == 1) ((unsigned char*)out)[i] = safe;
        if (safe == value) continue;
        // Not atomic, which host memory may not support. Threads that race still leave it changed.
        if (!slots) *(unsigned*)faults += 1;
        for (u64 row = 0; row < rows; ++row) {
            if (!per_row || row == i / per_row) faults[8 * slots[row] + 7] = 1;
        }
    }
}

extern "C" __global__ void count_steps(const long long* slots, u64 rows, u64* progress) {
    for (u64 i = thread_index(); i < rows; i += thread_count()) {
        const u64 word = progress[slots[i]];
        if (!(word >> 56)) progress[slots[i]] = word + 1;
    }
}

// `table` has an address, a size and a zeroed sum for each row of blocks.
extern "C" __global__ void checksum(u64* table) {
    u64* const row = table + 3 * blockIdx.y;
    const bool has_words = (row[0] | row[1]) % 8 == 0;
    u64 sum = 0;
    for (u64 i = thread_index(); i < (has_words ? row[1] / 8 : row[1]); i += thread_count()) {
        u64 mixed = (has_words ? ((u64*)row[0])[i] : ((unsigned char*)row[0])[i]) + i * 0x9E3779B97F4A7C15;
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93;
        sum += mixed ^ mixed >> 32;
    }
    if (sum) atomicAdd(row + 2, sum);
}

enum Number { kNone, kFloat16, kBfloat16, kFloat32, kFloat64 };

__device__ double number_at(const unsigned char* element, u64 number) {
    if (number == kFloat64) return *(double*)element;
    if (number == kFloat32) return *(float*)element;
    const unsigned short bits = *(unsigned short*)element;
    float value = __uint_as_float(bits << 16);
    if (number == kFloat16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Adds to the fields of a `Comparison`. A double that is not negative sorts as its bits do.
extern "C" __global__ void compare(const unsigned char* found, const unsigned char* wanted,
                                   u64 size, u64 count, u64 number, long long masked, u64* out) {
    const double infinity = __longlong_as_double(0x7FF0000000000000);
    u64 differing = 0, nans = 0;
    double difference = 0, magnitude = 0, masked_share = 0;
    for (u64 i = thread_index(); i < count; i += thread_count()) {
        bool differs = false;
        if (number == kNone) {
            for (u64 at = i * size; at < (i + 1) * size; ++at) differs |= found[at] != wanted[at];
        } else {
            const double a = number_at(found + i * size, number), b = number_at(wanted + i * size, number);
            const bool are_finite = isfinite(a) && isfinite(b);
            differs = a != b && !(isnan(a) && isnan(b));
            nans += isnan(b);
            if (isfinite(b) && b > masked) magnitude = fmax(magnitude, fabs(b));
            if (are_finite && b <= masked) {
                masked_share = fmax(masked_share, fabs((a - b) / b));
            } else if (differs) {
                difference = fmax(difference, are_finite ? fabs(a - b) : infinity);
            }
        }
        differing += differs;
    }
    if (differing) atomicAdd(out, differing);
    if (difference) atomicMax(out + 1, (u64)__double_as_longlong(difference));
    if (magnitude) atomicMax(out + 2, (u64)__double_as_longlong(magnitude));
    if (masked_share) atomicMax(out + 3, (u64)__double_as_longlong(masked_share));
    if (nans) atomicAdd(out + 4, nans);
}
