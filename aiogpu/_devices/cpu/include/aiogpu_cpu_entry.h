// How the pump calls a kernel that was built for the CPU device.
#pragma once

struct aiogpu_cpu_launch {
  void** parameters;  // one pointer for each parameter, as for cuLaunchKernel
  unsigned grid[3];
  unsigned block[3];
  unsigned dynamic_shared;  // bytes
  int reversed;             // run a block's threads from last to first
  const int* stop;          // becomes non-zero when the device is gone; read it atomically
  char fault[512];          // what went wrong, when the entry returns non-zero
};

// Runs the whole grid on the calling thread. Many threads may be in one entry at once.
using aiogpu_cpu_entry = int (*)(aiogpu_cpu_launch*);
