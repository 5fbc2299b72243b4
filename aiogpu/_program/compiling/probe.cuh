// Folds each parameter of a kernel into an integer that shows in a mangled name, where probe.py
// reads it. fields.cuh adds the members of structs, and makes the name. Every name has a prefix,
// because the user's -D macros apply to this text too.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct dim3;

namespace aiogpu_probe {

using aiogpu_code = unsigned long long;

// The order of _KINDS in probe.py.
enum aiogpu_kind : aiogpu_code {
  aiogpu_struct,
  aiogpu_void,
  aiogpu_bool,
  aiogpu_int,
  aiogpu_uint,
  aiogpu_float,
  aiogpu_bfloat16,
  aiogpu_complex,
  aiogpu_token,
  aiogpu_char
};

// From the lowest bit: kind (4 bits), lanes less one (2), pointer depth (4), const pointee (1),
// const element (1), alignment (16), size.
// These are enumerators because NVRTC would leave a variable in the PTX for each constant.
enum : aiogpu_code {
  aiogpu_lane = 1 << 4,
  aiogpu_pointer = 1 << 6,
  aiogpu_read_only = 1 << 10,
  aiogpu_const_element = 1 << 11,
};

template <aiogpu_code aiogpu_n>
struct aiogpu_is {
  enum : aiogpu_code { aiogpu_value = aiogpu_n };
};

template <class aiogpu_t>
__device__ aiogpu_is<(sizeof(aiogpu_t) << 28) + (alignof(aiogpu_t) << 12)> aiogpu_layout(int);
template <class aiogpu_t>
__device__ aiogpu_is<0> aiogpu_layout(...);  // an incomplete type

// Thrust, libcu++ and the standard library each have a complex class.
template <template <class> class aiogpu_c, class aiogpu_t,
          class = decltype(((aiogpu_c<aiogpu_t>*)nullptr)->imag())>
__device__ aiogpu_is<aiogpu_t(0.5) != 0 && sizeof(aiogpu_t) >= 4 &&
                             sizeof(aiogpu_c<aiogpu_t>) == 2 * sizeof(aiogpu_t)
                         ? aiogpu_complex
                         : aiogpu_struct>
aiogpu_class_kind(aiogpu_c<aiogpu_t>*);
__device__ aiogpu_is<aiogpu_struct> aiogpu_class_kind(...);

template <class aiogpu_t, bool = __is_enum(aiogpu_t)>
struct aiogpu_kind_of : decltype(aiogpu_probe::aiogpu_class_kind((aiogpu_t*)nullptr)){};
template <class aiogpu_t>
struct aiogpu_kind_of<aiogpu_t, true> : aiogpu_kind_of<__underlying_type(aiogpu_t)> {};

// clang-format off
#define AIOGPU_KIND(type, code) template <> struct aiogpu_kind_of<type> : aiogpu_is<code> {};
#define AIOGPU_VECTOR(name, kind, lanes) \
  } struct name; namespace aiogpu_probe { AIOGPU_KIND(::name, kind + (lanes - 1) * aiogpu_lane)
#define AIOGPU_VECTORS(stem, kind) \
  AIOGPU_VECTOR(stem##1, kind, 1) AIOGPU_VECTOR(stem##2, kind, 2) \
  AIOGPU_VECTOR(stem##3, kind, 3) AIOGPU_VECTOR(stem##4, kind, 4)
#define AIOGPU_WIDE_VECTORS(stem, kind) AIOGPU_VECTORS(stem, kind) \
  AIOGPU_VECTOR(stem##4_16a, kind, 4) AIOGPU_VECTOR(stem##4_32a, kind, 4)

AIOGPU_KIND(void, aiogpu_void)
AIOGPU_KIND(bool, aiogpu_bool)
AIOGPU_KIND(char, aiogpu_char)
AIOGPU_KIND(signed char, aiogpu_int)
AIOGPU_KIND(short, aiogpu_int)
AIOGPU_KIND(int, aiogpu_int)
AIOGPU_KIND(long, aiogpu_int)
AIOGPU_KIND(long long, aiogpu_int)
AIOGPU_KIND(wchar_t, aiogpu_int)
AIOGPU_KIND(unsigned char, aiogpu_uint)
AIOGPU_KIND(unsigned short, aiogpu_uint)
AIOGPU_KIND(unsigned, aiogpu_uint)
AIOGPU_KIND(unsigned long, aiogpu_uint)
AIOGPU_KIND(unsigned long long, aiogpu_uint)
AIOGPU_KIND(char16_t, aiogpu_uint)
AIOGPU_KIND(char32_t, aiogpu_uint)
AIOGPU_KIND(float, aiogpu_float)
AIOGPU_KIND(double, aiogpu_float)
AIOGPU_KIND(::__half, aiogpu_float)
AIOGPU_KIND(::__half2, aiogpu_float + 1 * aiogpu_lane)
AIOGPU_KIND(::__nv_bfloat16, aiogpu_bfloat16)
AIOGPU_KIND(::__nv_bfloat162, aiogpu_bfloat16 + 1 * aiogpu_lane)
AIOGPU_KIND(::dim3, aiogpu_uint + 2 * aiogpu_lane)
AIOGPU_KIND(::aiogpu::cancel_token, aiogpu_token)
#ifdef __CUDACC_RTC__
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1215, 1444  // CUDA 13 deprecates double4 and its like
#endif
AIOGPU_VECTORS(char, aiogpu_int)
AIOGPU_VECTORS(uchar, aiogpu_uint)
AIOGPU_VECTORS(short, aiogpu_int)
AIOGPU_VECTORS(ushort, aiogpu_uint)
AIOGPU_VECTORS(int, aiogpu_int)
AIOGPU_VECTORS(uint, aiogpu_uint)
AIOGPU_VECTORS(float, aiogpu_float)
AIOGPU_WIDE_VECTORS(long, aiogpu_int)
AIOGPU_WIDE_VECTORS(ulong, aiogpu_uint)
AIOGPU_WIDE_VECTORS(longlong, aiogpu_int)
AIOGPU_WIDE_VECTORS(ulonglong, aiogpu_uint)
AIOGPU_WIDE_VECTORS(double, aiogpu_float)
#ifdef __CUDACC_RTC__
#pragma nv_diagnostic pop
#endif

#undef AIOGPU_KIND
#undef AIOGPU_VECTOR
#undef AIOGPU_VECTORS
#undef AIOGPU_WIDE_VECTORS
// clang-format on

// Peels qualifiers, pointers and array bounds down to the element.
template <class aiogpu_t, aiogpu_code aiogpu_n = 0>
struct aiogpu_peel {
  using aiogpu_element = aiogpu_t;
  enum : aiogpu_code {
    aiogpu_value = aiogpu_n + aiogpu_kind_of<aiogpu_t>::aiogpu_value +
    decltype(aiogpu_layout<aiogpu_t>(0))::aiogpu_value
  };
};
template <aiogpu_code aiogpu_n>
struct aiogpu_peel<void, aiogpu_n> : aiogpu_is<aiogpu_n + aiogpu_void> {
  using aiogpu_element = void;
};

__device__ constexpr aiogpu_code aiogpu_with_const(aiogpu_code aiogpu_n) {
  return aiogpu_n | aiogpu_const_element | (aiogpu_n / aiogpu_pointer % 16 == 1) * aiogpu_read_only;
}
__device__ constexpr aiogpu_code aiogpu_with_pointer(aiogpu_code aiogpu_n) {
  return (aiogpu_n & ~aiogpu_const_element) + aiogpu_pointer;
}

// clang-format off
#define AIOGPU_PEEL(pattern, inner, code) \
  template <class aiogpu_t, aiogpu_code aiogpu_n> \
  struct aiogpu_peel<pattern, aiogpu_n> : aiogpu_peel<inner, code> {};
#define AIOGPU_PEEL_ARRAY(qualifiers) \
  template <class aiogpu_t, decltype(sizeof(0)) aiogpu_length, aiogpu_code aiogpu_n> \
  struct aiogpu_peel<qualifiers aiogpu_t[aiogpu_length], aiogpu_n> \
      : aiogpu_peel<qualifiers aiogpu_t, aiogpu_n> {};

AIOGPU_PEEL(aiogpu_t*, aiogpu_t, aiogpu_with_pointer(aiogpu_n))
AIOGPU_PEEL(aiogpu_t* __restrict__, aiogpu_t*, aiogpu_n)
AIOGPU_PEEL(aiogpu_t&, aiogpu_t*, aiogpu_n)
AIOGPU_PEEL(const aiogpu_t, aiogpu_t, aiogpu_with_const(aiogpu_n))
AIOGPU_PEEL(volatile aiogpu_t, aiogpu_t, aiogpu_n)
AIOGPU_PEEL(const volatile aiogpu_t, const aiogpu_t, aiogpu_n)
AIOGPU_PEEL_ARRAY()
AIOGPU_PEEL_ARRAY(const)

#undef AIOGPU_PEEL
#undef AIOGPU_PEEL_ARRAY
// clang-format on

// NVRTC has no typeid, but it tells the mangled name of a variable or a kernel.
#if defined(__CUDACC_RTC__) && __cplusplus >= 201402L
template <class>
__device__ char aiogpu_report;
#elif defined(__CUDACC_RTC__)
template <class>
__global__ void aiogpu_report() {}
#endif

}  // namespace aiogpu_probe
