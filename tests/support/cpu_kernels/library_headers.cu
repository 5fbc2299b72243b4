// Uses the headers that the CPU device has in place of CuPy's and the toolkit's.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cupy/cuda_workaround.h>
#include <cupy/math_constants.h>

#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
#include <cupy/carray.cuh>
#include <cupy/complex.cuh>
#include <cupy/float16.cuh>

namespace cg = cooperative_groups;
namespace cs = cuda::std;

static_assert(std::is_same<std::conditional<false, int, char>::type, char>::value, "");
static_assert(cs::is_same_v<cs::make_unsigned_t<const long>, const unsigned long>, "");
static_assert(cs::is_same_v<cs::decay_t<const int&>, cs::remove_pointer_t<int* const>>, "");
static_assert(cs::is_signed_v<float> && cs::is_signed_v<short> && !cs::is_signed_v<float2>, "");
static_assert(cs::is_unsigned_v<bool> && !cs::is_unsigned_v<int*> && cs::is_pointer_v<int*>, "");
static_assert(cs::is_integral_v<const char> && !cs::is_floating_point_v<float16>, "");
static_assert(cs::is_convertible_v<int, float> && !cs::is_convertible_v<float2, float>, "");
static_assert(sizeof(CArray<float, 3>) == 64 && sizeof(CIndexer<2>) == 40, "");

__global__ void constants(double* out) {
  auto pair = cs::make_pair(CUDART_INF, CUDART_NAN);
  cs::swap(pair.first, pair.second);
  for (double value : {pair.first, pair.second, M_PI, 1.0 * FLT_MAX, 1.0 * FLT_MIN, DBL_EPSILON,
                       1.0 * INT_MIN, 1.0 * UINT_MAX, 1.0 * LLONG_MAX, 1.0 * USHRT_MAX}) {
    *out++ = value;
  }
}

__global__ void order_complex(const complex<float>* x, const complex<float>* y, bool* compared,
                              complex<float>* out) {
  const int i = threadIdx.x;
  const complex<float> a = x[i], b = y[i];
  compared += 5 * i, out += 2 * i;
  for (bool each : {a < b, a <= b, a > b, a >= b, a > 1.f}) *compared++ = each;
  out[0] = min(a, b), out[1] = max(a, b);
}

__global__ void complex_functions(const complex<double>* x, complex<double>* out) {
  for (auto each : {log1p(*x), log2(*x), expm1(*x), rint(*x)}) *out++ = each;
}

__global__ void halves(const unsigned short* x, const unsigned short* y, float* out) {
  const float16 a = float16::from_bits(x[threadIdx.x]), b = float16::from_bits(y[threadIdx.x]);
  float16 sum = a;
  sum += b;
  out += 6 * threadIdx.x;
  for (float16 each : {sum, float16(a * b), max(a, b), copysign(a, b), nextafter(a, b)}) {
    *out++ = each;
  }
  *out = signbit(a) + 2 * iszero(a) + 4 * isinf(a) + 8 * isnan(a);
}

// `x` has 2 rows of 3. Writes its transpose three times.
__global__ void transposes(int* x, int* out) {
  const CArray<int, 2> transposed(x, {3, 2}, {4, 12});
  CArray<int, 2, true> results(out, {3, 6});
  CIndexer<2> indexer({3, 2});
  CUPY_FOR(i, transposed.size()) {
    indexer.set(i);
    results[i] = transposed[i];
    results[6 + i] = transposed[indexer.get()];
    const long index[] = {2, i};
    results[index] = x[i % 2 * results.shape()[0] + i / 2];
  }
}

struct Least {
  double value;
  short lane;
};

__global__ void tiles(const double* x, int* out) {
  const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  const int i = threadIdx.x;
  const auto lesser = [](Least a, Least b) { return b.value < a.value ? b : a; };
  out[3 * i] = cg::reduce(tile, Least{x[i], short(i)}, lesser).lane;
  out[3 * i + 1] = cg::inclusive_scan(tile, i);
  out[3 * i + 2] = cg::exclusive_scan(tile, i);
}
