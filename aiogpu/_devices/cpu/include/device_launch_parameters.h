// What kernels use of this header is built in, here as under NVRTC.
#pragma once
