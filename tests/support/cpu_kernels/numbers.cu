#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>

#include <cuda/std/cstdint>
#include <cuda/std/limits>
#include <cupy/complex.cuh>

static_assert(sizeof(float3) == 12 && alignof(float3) == 4, "");
static_assert(alignof(char2) == 2 && alignof(uchar4) == 4 && alignof(short4) == 8, "");
static_assert(alignof(int2) == 8 && alignof(float4) == 16 && alignof(double2) == 16, "");
static_assert(sizeof(double4) == 32 && alignof(double4) == 16 && alignof(longlong3) == 8, "");
static_assert(sizeof(__half) == 2 && alignof(__half2) == 4 && alignof(__nv_bfloat162) == 4, "");
static_assert(alignof(complex<float>) == 8 && alignof(cuDoubleComplex) == 16, "");
static_assert(sizeof(cuda::std::uint16_t) == 2 && sizeof(cuda::std::int64_t) == 8, "");
static_assert(cuda::std::numeric_limits<short>::min() == -32768, "");
static_assert(cuda::std::numeric_limits<unsigned>::max() == ~0u, "");
static_assert(cuda::std::numeric_limits<float>::epsilon() == 1.0f / (1 << 23), "");

__global__ void by_value(double* out, char c, float4 v, __half h, complex<double> z) {
  out[0] = c, out[1] = v.w, out[2] = __half2float(h), out[3] = z.imag();
}

__global__ void widen(const __half* h, const __nv_bfloat16* b, float2* out) {
  out[blockIdx.x] = make_float2(h[blockIdx.x], __bfloat162float(__ldg(b + blockIdx.x)));
}

__global__ void narrow(const float* x, __half (*h)[4], __nv_bfloat16* b) {
  const int i = blockIdx.x;
  h[i][0] = x[i];
  h[i][1] = __float2half_rd(x[i]);
  h[i][2] = __float2half_ru(x[i]);
  h[i][3] = __float2half_rz(x[i]);
  b[i] = __float2bfloat16(x[i]);
}

__global__ void half_arithmetic(const half2* x, half (*out)[5], __nv_bfloat16* total) {
  const half2 pair = x[threadIdx.x];
  half* own = out[threadIdx.x];
  own[0] = pair.x + pair.y;
  own[1] = __low2half(__hmul2(pair, __lowhigh2highlow(pair)));
  own[2] = pair.x / -pair.y;
  own[3] = pair.x < pair.y ? pair.y : pair.x;
  own[4] = __shfl_xor_sync(~0u, pair.x, 1);
  atomicAdd(total, __nv_bfloat16(2.0f));
}

__global__ void complex_arithmetic(const complex<double>* z, complex<double>* out) {
  const complex<double> a = z[0], b = z[1];
  const cuDoubleComplex* c = reinterpret_cast<const cuDoubleComplex*>(z);
  const cuDoubleComplex d = cuCdiv(cuCmul(c[0], c[0]), cuConj(c[1]));
  out[0] = a * b + 2.0 * a - conj(b) / a;
  out[1] = exp(a) + sqrt(b) + pow(a, b);
  out[2] = complex<double>(abs(a), arg(b));
  out[2] *= 2.0;
  out[3] = complex<double>(cuCreal(d), cuCimag(d));
}

__global__ void real_functions(double* out, double x) {
  const double all[] = {rsqrtf(x), __fdividef(1, x),     sinpi(x),
                        cospi(x),  erf(erfinv(x)),       normcdf(normcdfinv(x)),
                        pow(x, 3), min(x, CUDART_NAN_F), __saturatef(-x),
                        CUDART_PI, sizeof(sqrt(1.0f))};
  memcpy(out, all, sizeof all);
}

__global__ void integer_functions(long long* out, int zero) {
  const long long all[] = {__popc(0xf0f0),
                           __clz(zero),
                           __clzll(1),
                           __ffs(8),
                           __brev(1),
                           __byte_perm(0x33221100, 0x77665544, 0x7531),
                           __float_as_int(1.0f),
                           __float2int_rn(2.5f),
                           __float2int_rz(1e20f),
                           __float2uint_rd(-1.0f),
                           __umulhi(1u << 31, 6),
                           __mul24(-2, 3),
                           min(-1, 1u),
                           max(-1ll, 2ll),
                           __funnelshift_l(1u << 31, 1, 1),
                           __dp4a(0x01ff0203, 0x01010101, 10)};
  memcpy(out, all, sizeof all);
}
