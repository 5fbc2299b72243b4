#pragma once

#include "common.hpp"

namespace aiogpu {

void define_batching(nb::module_& module, nb::class_<Work> work);

}  // namespace aiogpu
