// The tag that `aiogpu.tag` has set for the calling task.
#pragma once

#include "common.hpp"
#include "core/client_record.hpp"

namespace aiogpu {

// Null outside any tag. A process that has made no tag does not even look.
Tag current_tag();

void define_tag(nb::module_& module);

}  // namespace aiogpu
