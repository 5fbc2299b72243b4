// Turns a kernel into an aiogpu_cpu_entry.
#pragma once

extern "C" void __aiogpu_attach(const __aiogpu::Executor* executor) {
  __aiogpu::executor = executor;
}

namespace __aiogpu {

// A launch's parameters need not be aligned, nor their types default-constructible.
template <class T>
inline T load_parameter(const void* source) {
  alignas(T) char bytes[sizeof(T)];
  __builtin_memcpy(bytes, source, sizeof bytes);
  return *reinterpret_cast<T*>(bytes);
}

template <class... Loaded>
struct Call {
  template <class Kernel>
  static void with(void (*)(), Kernel kernel, void**, Loaded&... loaded) {
    kernel(loaded...);
  }

  template <class Next, class... Rest, class Kernel>
  static void with(void (*)(Next, Rest...), Kernel kernel, void** parameters, Loaded&... loaded) {
    Next next = load_parameter<Next>(*parameters);
    void (*rest)(Rest...) = nullptr;
    Call<Loaded..., Next>::with(rest, kernel, parameters + 1, loaded..., next);
  }
};

// Names a kernel's type without `noexcept`.
template <class... Parameters>
auto __kernel(void (*kernel)(Parameters...)) -> decltype(kernel);

template <class Kernel, Kernel kernel>
static int __run(aiogpu_cpu_launch* launch) {
  gridDim = dim3(launch->grid[0], launch->grid[1], launch->grid[2]);
  blockDim = dim3(launch->block[0], launch->block[1], launch->block[2]);
  const auto run_thread = [](void** parameters) { Call<>::with(kernel, kernel, parameters); };
  const Grid grid = {launch, run_thread, &threadIdx.x, &blockIdx.x};
  return executor->run(&grid);
}

}  // namespace __aiogpu
