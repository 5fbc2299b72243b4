// CuPy's header that gives parts of cuda::std their usual names, on the CPU device.
#pragma once

#include "../cuda/std/limits"
#include "../cuda/std/type_traits"
#include "../cuda/std/utility"

namespace std {
using cuda::std::conditional;
using cuda::std::declval;
using cuda::std::enable_if;
using cuda::std::false_type;
using cuda::std::integral_constant;
using cuda::std::is_base_of;
using cuda::std::is_convertible;
using cuda::std::is_enum;
using cuda::std::is_floating_point;
using cuda::std::is_integral;
using cuda::std::is_pointer;
using cuda::std::is_same;
using cuda::std::is_signed;
using cuda::std::is_unsigned;
using cuda::std::make_pair;
using cuda::std::make_signed;
using cuda::std::make_unsigned;
using cuda::std::numeric_limits;
using cuda::std::pair;
using cuda::std::remove_cv;
using cuda::std::remove_pointer;
using cuda::std::remove_reference;
using cuda::std::true_type;
}  // namespace std
