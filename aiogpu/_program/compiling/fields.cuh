// Lists the members of a struct that a kernel takes, and reports them with its signature.
//
// C++ cannot list members, but it can tell whether `T{a, b, c}` would compile. So each initializer
// converts only to the types that pass some test. A struct that is no aggregate, or is beyond the
// limits below, gets an empty list. Nothing here may be a hard error, whatever the user's type.
namespace aiogpu_probe {

// A member's code, from the lowest bit: kind (4 bits), log2 of the size of one number (3), log2 of
// the alignment (3), size (13). A run of like members has its length above that.
enum : aiogpu_code {
  aiogpu_member_bits = 23,
  // These bound the compiler's time and its depth of instantiation.
  aiogpu_max_bytes = 4096,
  aiogpu_max_members = 512,
  aiogpu_max_runs = 32,
};

template <bool, class aiogpu_t = void>
struct aiogpu_if {};
template <class aiogpu_t>
struct aiogpu_if<true, aiogpu_t> {
  using aiogpu_type = aiogpu_t;
};

template <class...>
struct aiogpu_list {};
template <class... aiogpu_a, class... aiogpu_b>
__device__ aiogpu_list<aiogpu_a..., aiogpu_b...> aiogpu_join(aiogpu_list<aiogpu_a...>,
                                                             aiogpu_list<aiogpu_b...>);

template <class aiogpu_t, aiogpu_code aiogpu_n>
struct aiogpu_repeat : decltype(aiogpu_join(aiogpu_repeat<aiogpu_t, aiogpu_n / 2>(),
                                            aiogpu_repeat<aiogpu_t, aiogpu_n - aiogpu_n / 2>())){};
template <class aiogpu_t>
struct aiogpu_repeat<aiogpu_t, 1> : aiogpu_list<aiogpu_t> {};
template <class aiogpu_t>
struct aiogpu_repeat<aiogpu_t, 0> : aiogpu_list<> {};

template <class aiogpu_t, class... aiogpu_a, class... aiogpu_b,
          class = decltype(aiogpu_t{aiogpu_a()..., aiogpu_b()...})>
__device__ aiogpu_is<1> aiogpu_try(aiogpu_list<aiogpu_a...>, aiogpu_list<aiogpu_b...>);
template <class aiogpu_t>
__device__ aiogpu_is<0> aiogpu_try(...);

// Every conversion is for rvalues, so that a constructor template that takes anything is never the
// better match. Choosing it could instantiate its body.
struct aiogpu_any {
  template <class aiogpu_u>
  __device__ operator aiogpu_u() &&;
};

// Whether `count` members, after the first `skip`, can be initialized from an `init`.
template <class aiogpu_t, aiogpu_code aiogpu_skip, class aiogpu_init, aiogpu_code aiogpu_count = 1>
struct aiogpu_takes : decltype(aiogpu_try<aiogpu_t>(aiogpu_repeat<aiogpu_any, aiogpu_skip>(),
                                                    aiogpu_repeat<aiogpu_init, aiogpu_count>())) {};

template <class aiogpu_t,
          aiogpu_code aiogpu_size = decltype(aiogpu_layout<aiogpu_t>(0))::aiogpu_value / (1 << 28),
          bool = (aiogpu_size > 0 && aiogpu_size <= aiogpu_max_bytes)>
struct aiogpu_is_listable : aiogpu_is<0> {};
template <class aiogpu_t, aiogpu_code aiogpu_size>
struct aiogpu_is_listable<aiogpu_t, aiogpu_size, true>
    : aiogpu_is<__is_class(aiogpu_t) && __is_aggregate(aiogpu_t) &&
                aiogpu_kind_of<aiogpu_t>::aiogpu_value + 0 == aiogpu_struct> {};

__device__ constexpr aiogpu_code aiogpu_log2(aiogpu_code aiogpu_n) {
  return aiogpu_n > 1 ? 1 + aiogpu_log2(aiogpu_n / 2) : 0;
}
__device__ constexpr aiogpu_code aiogpu_numbers(aiogpu_code aiogpu_kind, aiogpu_code aiogpu_size) {
  return aiogpu_kind % 16 == aiogpu_struct ? 0 : aiogpu_kind % 16 + (aiogpu_log2(aiogpu_size) << 4);
}

// It converts to no struct, so the compiler goes on to that struct's own members.
template <class aiogpu_number>
struct aiogpu_only {
  template <class aiogpu_u, class = decltype((aiogpu_u*)nullptr == (aiogpu_number*)nullptr)>
  __device__ operator aiogpu_u() &&;
  // A union would otherwise count as its first member, and a class might have a constructor.
  template <class aiogpu_u, typename aiogpu_if<__is_union(aiogpu_u) || (__is_class(aiogpu_u) &&
                                                                        !__is_aggregate(aiogpu_u)),
                                               int>::aiogpu_type = 0>
  __device__ operator aiogpu_u() && = delete;
};

// The kind and the size of the numbers, if the struct holds nothing but those at any depth.
// One member more would fit only beside bit fields.
template <class aiogpu_t, class aiogpu_number,
          aiogpu_code aiogpu_n = sizeof(aiogpu_t) / sizeof(aiogpu_number),
          class aiogpu_more = decltype(aiogpu_try<aiogpu_t>(
              aiogpu_repeat<aiogpu_only<aiogpu_number>, aiogpu_n>(), aiogpu_list<aiogpu_any>()))>
struct aiogpu_all_of
    : aiogpu_is<(aiogpu_n * sizeof(aiogpu_number) == sizeof(aiogpu_t) &&
                 aiogpu_takes<aiogpu_t, 0, aiogpu_only<aiogpu_number>, aiogpu_n>::aiogpu_value &&
                 !aiogpu_more::aiogpu_value) *
                aiogpu_numbers(aiogpu_kind_of<aiogpu_number>::aiogpu_value,
                               sizeof(aiogpu_number))> {};

template <class aiogpu_t, bool = aiogpu_is_listable<aiogpu_t>::aiogpu_value != 0,
          aiogpu_code aiogpu_kind = aiogpu_kind_of<aiogpu_t>::aiogpu_value>
struct aiogpu_numbers_in
    : aiogpu_is<aiogpu_kind == aiogpu_complex
                    ? aiogpu_numbers(aiogpu_float, sizeof(aiogpu_t) / 2)
                    : aiogpu_numbers(aiogpu_kind,
                                     sizeof(aiogpu_t) / (aiogpu_kind / aiogpu_lane + 1))> {};
template <class aiogpu_t, aiogpu_code aiogpu_kind>
struct aiogpu_numbers_in<aiogpu_t*, false, aiogpu_kind>
    : aiogpu_is<aiogpu_numbers(aiogpu_void, 8)> {};
template <class aiogpu_t, aiogpu_code aiogpu_kind>
struct aiogpu_numbers_in<aiogpu_t, true, aiogpu_kind>
    : aiogpu_is<0ull + aiogpu_all_of<aiogpu_t, float>::aiogpu_value +
                aiogpu_all_of<aiogpu_t, double>::aiogpu_value +
                aiogpu_all_of<aiogpu_t, int>::aiogpu_value +
                aiogpu_all_of<aiogpu_t, unsigned>::aiogpu_value +
                aiogpu_all_of<aiogpu_t, short>::aiogpu_value +
                aiogpu_all_of<aiogpu_t, unsigned short>::aiogpu_value +
                aiogpu_all_of<aiogpu_t, unsigned char>::aiogpu_value> {};

// An empty class may take a byte or none, so it gets no size.
template <class aiogpu_t>
struct aiogpu_member
    : aiogpu_is<aiogpu_numbers_in<aiogpu_t>::aiogpu_value + (aiogpu_log2(alignof(aiogpu_t)) << 7) +
                (__is_empty(aiogpu_t) ? 0 : sizeof(aiogpu_t) << 10)> {};

// The deleted conversion keeps the compiler from trying the member's own members.
template <aiogpu_code aiogpu_mask, aiogpu_code aiogpu_bits>
struct aiogpu_matching {
  template <class aiogpu_u,
            typename aiogpu_if<(aiogpu_member<aiogpu_u>::aiogpu_value & aiogpu_mask) == aiogpu_bits,
                               int>::aiogpu_type = 0>
  __device__ operator aiogpu_u() &&;
  template <class aiogpu_u,
            typename aiogpu_if<(aiogpu_member<aiogpu_u>::aiogpu_value & aiogpu_mask) != aiogpu_bits,
                               long>::aiogpu_type = 0>
  __device__ operator aiogpu_u() && = delete;
};

// The code of the member after the first `skip`, read a bit at a time.
template <class aiogpu_t, aiogpu_code aiogpu_skip,
          aiogpu_code aiogpu_bit = 1 << (aiogpu_member_bits - 1)>
struct aiogpu_member_at
    : aiogpu_is<aiogpu_bit * aiogpu_takes<aiogpu_t, aiogpu_skip,
                                          aiogpu_matching<aiogpu_bit, aiogpu_bit>>::aiogpu_value +
                aiogpu_member_at<aiogpu_t, aiogpu_skip, aiogpu_bit / 2>::aiogpu_value> {};
template <class aiogpu_t, aiogpu_code aiogpu_skip>
struct aiogpu_member_at<aiogpu_t, aiogpu_skip, 0> : aiogpu_is<0> {};

// How many members in a row have that code, in steps that double while they fit.
template <class aiogpu_t, aiogpu_code aiogpu_skip, aiogpu_code aiogpu_n,
          aiogpu_code aiogpu_step = 1,
          bool = aiogpu_takes<aiogpu_t, aiogpu_skip, aiogpu_matching<~0ull, aiogpu_n>,
                              aiogpu_step>::aiogpu_value != 0 &&
                 (aiogpu_skip < aiogpu_max_members)>
struct aiogpu_run : aiogpu_is<aiogpu_step + aiogpu_run<aiogpu_t, aiogpu_skip + aiogpu_step,
                                                       aiogpu_n, 2 * aiogpu_step>::aiogpu_value> {};
template <class aiogpu_t, aiogpu_code aiogpu_skip, aiogpu_code aiogpu_n, aiogpu_code aiogpu_step>
struct aiogpu_run<aiogpu_t, aiogpu_skip, aiogpu_n, aiogpu_step, false>
    : aiogpu_run<aiogpu_t, aiogpu_skip, aiogpu_n, 1> {};
template <class aiogpu_t, aiogpu_code aiogpu_skip, aiogpu_code aiogpu_n>
struct aiogpu_run<aiogpu_t, aiogpu_skip, aiogpu_n, 1, false> : aiogpu_is<0> {};

template <aiogpu_code...>
struct aiogpu_runs {};

template <class aiogpu_t, aiogpu_code aiogpu_skip, bool aiogpu_more, aiogpu_code... aiogpu_found>
struct aiogpu_scan {
  using aiogpu_type = aiogpu_runs<aiogpu_found...>;
};
template <class aiogpu_t, aiogpu_code aiogpu_skip, aiogpu_code... aiogpu_found>
struct aiogpu_scan<aiogpu_t, aiogpu_skip, true, aiogpu_found...> {
  enum : aiogpu_code {
    aiogpu_n = aiogpu_member_at<aiogpu_t, aiogpu_skip>::aiogpu_value,
    aiogpu_length = aiogpu_run<aiogpu_t, aiogpu_skip, aiogpu_n>::aiogpu_value,
    aiogpu_more = aiogpu_length > 0 &&
        sizeof...(aiogpu_found) + 1 <
            aiogpu_max_runs&&
                aiogpu_takes<aiogpu_t, aiogpu_skip + aiogpu_length, aiogpu_any>::aiogpu_value,
    // A run of no length still has to differ from the 0 that ends a list.
    aiogpu_next = aiogpu_length > 0 ? aiogpu_n + (aiogpu_length << aiogpu_member_bits) : 1,
  };
  using aiogpu_type = typename aiogpu_scan<aiogpu_t, aiogpu_skip + aiogpu_length, aiogpu_more != 0,
                                           aiogpu_found..., aiogpu_next>::aiogpu_type;
};

// A struct of one kind of number is one member, however it is divided.
template <class aiogpu_t, bool = aiogpu_is_listable<aiogpu_t>::aiogpu_value != 0>
struct aiogpu_members : aiogpu_scan<aiogpu_t, 0, false> {};
template <class aiogpu_t, bool aiogpu_uniform = aiogpu_numbers_in<aiogpu_t>::aiogpu_value != 0>
struct aiogpu_listed
    : aiogpu_scan<aiogpu_t, 0, false,
                  aiogpu_member<aiogpu_t>::aiogpu_value + (1ull << aiogpu_member_bits)> {};
template <class aiogpu_t>
struct aiogpu_listed<aiogpu_t, false> : aiogpu_scan<aiogpu_t, 0, true> {};
template <class aiogpu_t>
struct aiogpu_members<aiogpu_t, true> : aiogpu_listed<aiogpu_t> {};

// Every parameter's runs in one list, since a mangled name abbreviates a list that it has had
// before. A 0 ends each parameter's part. Taking four at a time allows for hundreds of parameters.
template <class aiogpu_all, class... aiogpu_rest>
struct aiogpu_flatten {
  using aiogpu_type = aiogpu_all;
};
template <aiogpu_code... aiogpu_all, aiogpu_code... aiogpu_a, aiogpu_code... aiogpu_b,
          aiogpu_code... aiogpu_c, aiogpu_code... aiogpu_d, class... aiogpu_rest>
struct aiogpu_flatten<aiogpu_runs<aiogpu_all...>, aiogpu_runs<aiogpu_a...>,
                      aiogpu_runs<aiogpu_b...>, aiogpu_runs<aiogpu_c...>, aiogpu_runs<aiogpu_d...>,
                      aiogpu_rest...>
    : aiogpu_flatten<aiogpu_runs<aiogpu_all..., aiogpu_a..., 0, aiogpu_b..., 0, aiogpu_c..., 0,
                                 aiogpu_d..., 0>,
                     aiogpu_rest...> {};

template <class... aiogpu_t>
using aiogpu_all_members =
    typename aiogpu_flatten<aiogpu_runs<>, typename aiogpu_members<aiogpu_t>::aiogpu_type...,
                            aiogpu_runs<>, aiogpu_runs<>, aiogpu_runs<>>::aiogpu_type;

template <aiogpu_code...>
struct aiogpu_codes {};
template <class...>
struct aiogpu_signature {};

template <class... aiogpu_t>
__device__ aiogpu_signature<aiogpu_all_members<typename aiogpu_peel<aiogpu_t>::aiogpu_element...>,
                            aiogpu_codes<aiogpu_peel<aiogpu_t>::aiogpu_value...>,
                            typename aiogpu_peel<aiogpu_t>::aiogpu_element...>
aiogpu_describe(void (*)(aiogpu_t...));

}  // namespace aiogpu_probe
