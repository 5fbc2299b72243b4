// What a module built for the CPU device needs from the executor. The executor is one library
// for the whole process, so that a stream's thread has one stack however many modules it runs.
#pragma once

#include "aiogpu_cpu_entry.h"

namespace __aiogpu {

// One launch, as the module describes it on the thread that runs it.
struct Grid {
  aiogpu_cpu_launch* launch;
  void (*run_thread)(void** parameters);
  unsigned* thread_index;  // the module's threadIdx, which the executor keeps current
  unsigned* block_index;
};

enum class WarpOperation {
  sync,
  shuffle,
  ballot,
  match,
  add,
  min,
  max,
  bit_and,
  bit_or,
  bit_xor,
};

struct Executor {
  int (*run)(const Grid*);

  // The rest is called from a kernel's thread.
  unsigned (*barrier)(bool predicate);  // returns for how many threads it was true
  // Waits for the lanes of `mask` that have not returned. Only a shuffle reads `source_lane`.
  long long (*warp)(WarpOperation, unsigned mask, long long value, unsigned source_lane);
  unsigned (*active_mask)(int site);
  void (*sleep)(unsigned nanoseconds);  // lets the block's other threads run, even for 0
  long long (*clock)();
  void* (*dynamic_shared)();                                    // constant for a host thread
  void (*fault)(const char* what, const char* file, int line);  // does not return
};

}  // namespace __aiogpu
