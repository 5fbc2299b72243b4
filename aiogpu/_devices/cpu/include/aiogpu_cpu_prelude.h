// Comes before every source built for the CPU device, and declares what NVRTC has built in.
//
// No system header is included, because NVRTC has none and because their names would collide with
// a user's. Most functions are templates, so that a user's own definition wins instead of clashing.
// Headers that a user includes come after the user's macros, so they use reserved names only.
#pragma once

#define __AIOGPU_BUILTIN \
  template <int = 0>     \
  inline

// clang-format off: each needs the ones before it.
#include "aiogpu_cpu/vectors.h"
#include "aiogpu_cpu/language.h"
#include "aiogpu_cpu/utility.h"
#include "aiogpu_cpu/math.h"
#include "aiogpu_cpu/intrinsics.h"
#include "aiogpu_cpu/atomics.h"
#include "aiogpu_cpu/collectives.h"
#include "aiogpu_cpu/launch.h"
// clang-format on
