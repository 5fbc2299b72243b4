// Device code uses little of the driver's header: its version, and the integer types.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#define CUDA_VERSION CUDART_VERSION

typedef unsigned long long CUdeviceptr;
