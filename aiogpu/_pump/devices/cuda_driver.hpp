// The part of the CUDA driver's API that the pump uses, found at run time so that building needs
// no CUDA toolkit. Every symbol is there from CUDA 12.0 on.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "core/device.hpp"

namespace aiogpu {

class CudaDriver {
  // Converts to whichever function pointer it initializes.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol find(const char* name) const {
    if (!library_)
      throw std::runtime_error("libcuda.so.1 was not found; install the NVIDIA driver");
    void* address = dlsym(library_, name);
    if (!address) {
      throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name +
                               "; install one for CUDA 12 or later");
    }
    return {address};
  }

  void* library_ = dlopen("libcuda.so.1", RTLD_NOW);

 public:
  using Handle = void*;

  struct KernelNode {
    Handle function;
    Geometry geometry;
    void** parameters;
    void** extra = nullptr;
    Handle kernel = nullptr;
    Handle context = nullptr;
  };

  struct LaunchAttribute {
    enum : int { kCooperative = 2, kClusterSize = 4 } id;
    alignas(8) std::uint32_t value[16];
  };

  struct LaunchConfig {
    Geometry geometry;
    Stream stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  // CUDA_MEMCPY2D.
  struct Copy2D {
    struct Side {
      std::size_t x, y;
      int memory_type = 4;  // CU_MEMORYTYPE_UNIFIED
      void* host;
      Address address;
      void* array;
      std::size_t pitch;
    } source, target;
    std::size_t width, height;
  };

  static constexpr unsigned kBlockingStream = 0, kNonBlockingStream = 1;
  static constexpr int kRelaxedCapture = 2;
  static constexpr unsigned kUntimedEvent = 2;
  static constexpr unsigned kPortableMappedMemory = 1 | 2;
  static constexpr int kHostDevice = -1;
  static constexpr int kLocalBytes = 3, kNeedsClusterSize = 10, kRequiredClusterWidth = 11;

  Status (*init)(unsigned) = find("cuInit");
  Status (*get_version)(int*) = find("cuDriverGetVersion");
  Status (*error_name)(Status, const char**) = find("cuGetErrorName");
  Status (*error_text)(Status, const char**) = find("cuGetErrorString");
  Status (*get_device)(int*, int) = find("cuDeviceGet");
  Status (*retain_context)(Handle*, int) = find("cuDevicePrimaryCtxRetain");
  Status (*set_context)(Handle) = find("cuCtxSetCurrent");
  Status (*priority_range)(int*, int*) = find("cuCtxGetStreamPriorityRange");

  Status (*create_stream)(Stream*, unsigned, int) = find("cuStreamCreateWithPriority");
  Status (*query_stream)(Stream) = find("cuStreamQuery");
  Status (*stream_flags)(Stream, unsigned*) = find("cuStreamGetFlags");
  Status (*is_capturing)(Stream, int*) = find("cuStreamIsCapturing");
  Status (*end_capture)(Stream, Handle*) = find("cuStreamEndCapture");
  Status (*exchange_capture_mode)(int*) = find("cuThreadExchangeStreamCaptureMode");
  Status (*wait_event)(Stream, Event, unsigned) = find("cuStreamWaitEvent");
  Status (*create_event)(Event*, unsigned) = find("cuEventCreate");
  Status (*record_event)(Event, Stream) = find("cuEventRecord");
  Status (*query_event)(Event) = find("cuEventQuery");
  Status (*synchronize_event)(Event) = find("cuEventSynchronize");
  Status (*elapsed_time)(float*, Event, Event) = find("cuEventElapsedTime");

  Status (*allocate_host)(void**, std::size_t, unsigned) = find("cuMemHostAlloc");
  Status (*allocate)(Address*, std::size_t) = find("cuMemAlloc_v2");
  Status (*copy_to_device)(Address, Address, std::size_t, Stream) = find("cuMemcpyHtoDAsync_v2");
  Status (*copy_to_host)(Address, Address, std::size_t, Stream) = find("cuMemcpyDtoHAsync_v2");
  Status (*copy_on_device)(Address, Address, std::size_t, Stream) = find("cuMemcpyDtoDAsync_v2");
  Status (*copy_2d)(const Copy2D*, Stream) = find("cuMemcpy2DAsync_v2");
  Status (*fill8)(Address, unsigned char, std::size_t, Stream) = find("cuMemsetD8Async");
  Status (*fill16)(Address, unsigned short, std::size_t, Stream) = find("cuMemsetD16Async");
  Status (*fill32)(Address, unsigned, std::size_t, Stream) = find("cuMemsetD32Async");
  Status (*prefetch)(Address, std::size_t, int, Stream) = find("cuMemPrefetchAsync");

  Status (*load_module)(Handle*, const void*) = find("cuModuleLoadData");
  Status (*get_function)(Handle*, Handle, const char*) = find("cuModuleGetFunction");
  Status (*function_attribute)(int*, int, Handle) = find("cuFuncGetAttribute");
  Status (*launch)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   Stream, void**, void**) = find("cuLaunchKernel");
  Status (*launch_with_attributes)(const LaunchConfig*, Handle, void**,
                                   void**) = find("cuLaunchKernelEx");

  Status (*create_graph)(Handle*, unsigned) = find("cuGraphCreate");
  Status (*add_kernel_node)(Handle*, Handle, const Handle*, std::size_t,
                            const KernelNode*) = find("cuGraphAddKernelNode_v2");
  Status (*add_event_node)(Handle*, Handle, const Handle*, std::size_t,
                           Event) = find("cuGraphAddEventRecordNode");
  Status (*instantiate)(Handle*, Handle, unsigned long long) = find("cuGraphInstantiateWithFlags");
  Status (*set_kernel_node)(Handle, Handle,
                            const KernelNode*) = find("cuGraphExecKernelNodeSetParams_v2");
  Status (*launch_graph)(Handle, Stream) = find("cuGraphLaunch");
  Status (*destroy_instance)(Handle) = find("cuGraphExecDestroy");
  Status (*destroy_graph)(Handle) = find("cuGraphDestroy");
};

}  // namespace aiogpu
