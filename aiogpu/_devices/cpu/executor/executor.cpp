// Runs a grid on the calling thread: block after block, and within a block one thread at a time,
// each until it returns or has to wait. Threads start, and leave a barrier, in order of rank (or
// in reverse), so a run is repeatable.

#include <stdio.h>
#include <time.h>

#include <new>

#include "aiogpu_cpu_executor.h"
#include "fibers.hpp"
#include "warp.hpp"

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxShared = 227 << 10;
constexpr size_t kStackBytes = 1 << 20;  // a GPU thread has 512 KiB at most
constexpr long long kSecond = 1000000000;

long long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

class Runner;
thread_local Runner* runner;

class Runner {
 public:
  bool usable() const { return stack_.usable() && shared_.usable(); }
  void* dynamic_shared() const { return shared_.begin(); }

  int run(const __aiogpu::Grid& grid) {
    grid_ = grid;
    const aiogpu_cpu_launch& launch = *grid.launch;
    size_ = 0;
    for (unsigned z = 0; z < launch.block[2]; ++z)
      for (unsigned y = 0; y < launch.block[1]; ++y)
        for (unsigned x = 0; x < launch.block[0]; ++x) threads_[size_++].index = {x, y, z};
    ended_ = faulted_ = false;
    for (unsigned z = 0; z < launch.grid[2] && !ended_; ++z)
      for (unsigned y = 0; y < launch.grid[1] && !ended_; ++y)
        for (unsigned x = 0; x < launch.grid[0] && !ended_; ++x) run_block({x, y, z});
    for (unsigned rank = 0; rank < size_; ++rank) threads_[rank].fiber.trim();
    return faulted_;
  }

  unsigned barrier(bool predicate) {
    threads_[current_].at_barrier = true;
    ++arrived_;
    agreeing_ += predicate;
    warp().running &= ~(1u << current_ % 32);
    release_barrier();
    suspend();
    return agreed_;
  }

  long long exchange(const Warp::Request& request) {
    const unsigned lane = current_ % 32;
    if (!(request.mask >> lane & 1))
      fault("a warp operation's mask leaves out its caller", nullptr, 0);
    warp().request(lane, request);
    warp().running &= ~(1u << lane);
    wake_lanes(warp().complete(lane));
    suspend();
    return warp().result(lane);
  }

  unsigned active_mask(int site) {
    warp().ask_active_mask(current_ % 32, site);
    warp().running &= ~(1u << current_ % 32);
    suspend();
    return warp().result(current_ % 32);
  }

  void sleep(unsigned nanoseconds) {
    threads_[current_].wake_at = nanoseconds ? now() + nanoseconds : 0;
    sleepers_ += nanoseconds != 0;
    enqueue(current_);
    // A lane that keeps pausing may be waiting for one in __activemask(), which must go on.
    if (nanoseconds || ++threads_[current_].pauses % 64 == 0)
      warp().running &= ~(1u << current_ % 32);
    suspend();
  }

  void fault(const char* what, const char* file, int line) {
    report(what, file, line);
    switch_context(threads_[current_].fiber.context, scheduler_);
  }

 private:
  struct Index {
    unsigned x, y, z;
  };

  struct Thread {
    Fiber fiber;
    Index index;
    long long wake_at;
    unsigned pauses;
    bool at_barrier;
  };

  Warp& warp() { return warps_[current_ / 32]; }
  unsigned in_order(unsigned position, unsigned count) const {
    return grid_.launch->reversed ? count - 1 - position : position;
  }

  // The scheduler's side, on the host thread's own stack.

  void run_block(Index block) {
    memcpy(grid_.block_index, &block, sizeof block);
    for (unsigned first = 0; first < size_; first += 32) {
      warps_[first / 32].reset(size_ - first < 32 ? (1u << (size_ - first)) - 1 : ~0u);
    }
    live_ = size_;
    started_ = arrived_ = agreeing_ = queued_ = sleepers_ = 0;
    while (live_ && !ended_) {
      suspended_ = false;
      if (grid_.launch->stop && __atomic_load_n(grid_.launch->stop, __ATOMIC_RELAXED)) {
        ended_ = true;
      } else if (started_ < size_) {
        start_context(scheduler_, stack_.begin(), stack_.end(), [] { runner->run_threads(); });
      } else if (queued_) {
        resume_next();
      } else {
        report_deadlock();
      }
      if (suspended_ && !threads_[current_].fiber.save(stack_)) {
        report("the host has no memory for a waiting thread's locals", nullptr, 0);
      }
    }
  }

  void resume_next() {
    const unsigned rank = queue_[head_++ % kMaxThreads];
    Thread& thread = threads_[rank];
    --queued_;
    if (thread.wake_at) {
      if (const long long left = thread.wake_at - now(); left > 0) {
        if (sleepers_ <= queued_) return enqueue(rank);  // another thread has work to do
        timespec nap = {time_t(left / kSecond), long(left % kSecond)};
        while (nanosleep(&nap, &nap) != 0) continue;
      }
      thread.wake_at = 0;
      --sleepers_;
    }
    enter(rank);
    warp().running |= 1u << rank % 32;
    thread.fiber.restore(stack_);
    switch_context(scheduler_, thread.fiber.context);
  }

  void report_deadlock() {
    for (unsigned first = 0; first < size_; first += 32) {
      if (const unsigned lanes = warps_[first / 32].requesting()) {
        enter(first + lowest_lane(lanes));
        break;
      }
    }
    report("deadlock: a warp operation's mask names a lane that waits elsewhere", nullptr, 0);
  }

  void report(const char* what, const char* file, int line) {
    const unsigned* block = grid_.block_index;
    const Index thread = threads_[current_].index;
    char place[200] = "";
    if (file) {
      const size_t length = strlen(file);  // the end of a long path says the most
      snprintf(place, sizeof place, " at %s:%d", file + (length > 160 ? length - 160 : 0), line);
    }
    snprintf(grid_.launch->fault, sizeof grid_.launch->fault,
             "%.220s%s, in block (%u, %u, %u), thread (%u, %u, %u)", what, place, block[0],
             block[1], block[2], thread.x, thread.y, thread.z);
    ended_ = faulted_ = true;
  }

  // The kernel's side, on stack_.

  // Threads that never wait run in this plain loop, with no switch between them.
  void run_threads() {
    while (started_ < size_) {
      enter(in_order(started_++, size_));
      Thread& thread = threads_[current_];
      thread.wake_at = thread.pauses = thread.at_barrier = 0;
      grid_.run_thread(grid_.launch->parameters);
      retire();
    }
    switch_context(threads_[current_].fiber.context, scheduler_);
  }

  // Nobody waits for a thread that has returned, so this may be what the others needed.
  void retire() {
    Warp& own = warp();
    own.running &= own.live &= ~(1u << current_ % 32);
    --live_;
    for (unsigned rest = own.requesting(); rest; rest &= (rest - 1) & own.requesting()) {
      wake_lanes(own.complete(lowest_lane(rest)));
    }
    wake_lanes(own.converge());
    if (arrived_) release_barrier();
  }

  void suspend() {
    wake_lanes(warp().converge());
    suspended_ = true;
    switch_context(threads_[current_].fiber.context, scheduler_);
  }

  void release_barrier() {
    if (arrived_ < live_) return;
    agreed_ = agreeing_;
    arrived_ = agreeing_ = 0;
    for (unsigned position = 0; position < size_; ++position) {
      const unsigned rank = in_order(position, size_);
      if (threads_[rank].at_barrier) wake(rank);
      threads_[rank].at_barrier = false;
    }
  }

  void wake_lanes(unsigned lanes) {
    for (unsigned position = 0; lanes && position < 32; ++position) {
      const unsigned lane = in_order(position, 32);
      if (lanes >> lane & 1) wake(current_ / 32 * 32 + lane);
    }
  }

  void wake(unsigned rank) {
    warps_[rank / 32].running |= 1u << rank % 32;
    enqueue(rank);
  }

  void enqueue(unsigned rank) { queue_[(head_ + queued_++) % kMaxThreads] = rank; }

  void enter(unsigned rank) {
    current_ = rank;
    memcpy(grid_.thread_index, &threads_[rank].index, sizeof(Index));
  }

  GuardedMemory stack_{kStackBytes};
  GuardedMemory shared_{256 << 10};  // kMaxShared in whole pages, whatever their size
  Context scheduler_;
  __aiogpu::Grid grid_;
  Thread threads_[kMaxThreads];
  Warp warps_[kMaxThreads / 32];
  unsigned size_, started_, live_, current_;
  unsigned arrived_, agreeing_, agreed_;  // the barrier that is filling, and the last one's count
  unsigned short queue_[kMaxThreads];     // threads that can go on, or will after a sleep
  unsigned head_ = 0, queued_, sleepers_;
  bool suspended_, ended_, faulted_;
};

// Gives the calling thread a runner for as long as it lives. False if there is no memory.
bool prepare_runner() {
  static thread_local struct Owner {
    ~Owner() { delete runner; }
  } owner;
  if (!runner) runner = new (std::nothrow) Runner;
  return runner && runner->usable();
}

int refuse(aiogpu_cpu_launch& launch, const char* reason) {
  snprintf(launch.fault, sizeof launch.fault, "%s", reason);
  return 1;
}

int run(const __aiogpu::Grid* grid) {
  aiogpu_cpu_launch& launch = *grid->launch;
  const double threads = 1.0 * launch.block[0] * launch.block[1] * launch.block[2];
  if (threads < 1 || threads > kMaxThreads)
    return refuse(launch, "a block needs 1 to 1024 threads");
  if (launch.dynamic_shared > kMaxShared) {
    return refuse(launch, "a block has at most 227 KiB of shared memory");
  }
  if (!prepare_runner()) return refuse(launch, "the host has no memory for a kernel's stack");
  const int status = runner->run(*grid);
  fflush(stdout);  // what a kernel printed is out by the time that it is seen to finish
  return status;
}

}  // namespace

extern "C" const __aiogpu::Executor aiogpu_cpu_executor = {
    run,
    [](bool predicate) { return runner->barrier(predicate); },
    [](WarpOperation operation, unsigned mask, long long value, unsigned source_lane) {
      return runner->exchange({operation, mask, value, source_lane});
    },
    [](int site) { return runner->active_mask(site); },
    [](unsigned nanoseconds) { runner->sleep(nanoseconds); },
    now,
    // A module's thread-local initializers may ask before the thread's first launch.
    [] { return prepare_runner() ? runner->dynamic_shared() : nullptr; },
    [](const char* what, const char* file, int line) { runner->fault(what, file, line); },
};
