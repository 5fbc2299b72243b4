// Half precision on the CPU device.
#pragma once

#include "aiogpu_cpu/narrow_float.h"

__AIOGPU_NARROW_FLOAT(__half, __half2, half, 10)

typedef __half half;
typedef __half2 half2;
typedef __half __nv_half;
typedef __half2 __nv_half2;
