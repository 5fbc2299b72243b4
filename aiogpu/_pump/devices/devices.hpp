#pragma once

#include <memory>

#include "core/device.hpp"

namespace aiogpu {

// Blocks while the driver starts. Throws std::runtime_error if it cannot.
// Whether the context fails every call from now on.
bool is_cuda_fault(Status status);

std::shared_ptr<Device> open_cuda_device(int ordinal);

std::shared_ptr<Device> open_cpu_device(bool reversed_threads);

}  // namespace aiogpu
