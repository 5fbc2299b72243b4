// The device table, filled by the host: a stream is a thread, and a kernel is a function.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>

#include "../_devices/cpu/include/aiogpu_cpu_entry.h"
#include "core/thread_group.hpp"
#include "devices.hpp"

namespace aiogpu {
namespace {

constexpr Status kKernelFault = 719;

struct CpuStream {
  std::condition_variable wake;
  std::deque<std::function<void()>> tasks;
  std::size_t unfinished = 0;
  CompletionFlag flag{0};
};

struct CpuEvent {
  std::atomic<std::uint64_t> recorded{0};
  std::atomic<std::uint64_t> reached{0};
  std::atomic<Nanoseconds> time{0};
};

// A launch with its own copy of everything, as a driver would take.
struct OwnedCall {
  explicit OwnedCall(const KernelCall& call)
      : code(*call.code),
        geometry(*call.geometry),
        parameters(call.parameters, call.parameters + code.parameter_bytes) {}

  KernelCode code;
  Geometry geometry;
  std::vector<std::byte> parameters;
};

using CpuGraph = std::vector<OwnedCall>;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

class CpuDevice final : public Device, public std::enable_shared_from_this<CpuDevice> {
 public:
  explicit CpuDevice(bool reversed) : reversed_(reversed) {}

  void enter_thread() override {}
  bool is_fatal(Status status) const override { return status == kKernelFault; }

  Status health() const override {
    return __atomic_load_n(&stop_, __ATOMIC_ACQUIRE) ? kKernelFault : kOk;
  }

  std::string describe(Status status) const override {
    std::lock_guard lock(mutex_);
    if (status == kKernelFault) return fault_;
    return status == kOutOfMemory ? "out of memory or threads" : "not supported on the CPU device";
  }

  bool shut_down(Nanoseconds timeout) override {
    halt("the device was closed");
    return threads_.join(timeout);
  }

  Status create_stream(Priority, Stream& stream) override {
    std::lock_guard lock(mutex_);
    CpuStream* created = &streams_.emplace_back();
    if (!threads_.spawn("aiogpu-stream",
                        [self = shared_from_this(), created] { self->serve(*created); })) {
      return kOutOfMemory;
    }
    stream = created;
    return kOk;
  }

  Status create_event(bool, Event& event) override {
    std::lock_guard lock(mutex_);
    event = &events_.emplace_back();
    return kOk;
  }

  Status allocate_pinned(std::size_t bytes, std::byte*& memory) override {
    memory = static_cast<std::byte*>(std::aligned_alloc(256, bytes));
    if (!memory) return kOutOfMemory;
    std::memset(memory, 0, bytes);
    std::lock_guard lock(mutex_);
    blocks_.emplace_back(memory, std::free);
    return kOk;
  }

  Status allocate(std::size_t bytes, Address& memory) override {
    std::byte* block;
    const Status status = allocate_pinned(bytes, block);
    memory = reinterpret_cast<Address>(block);
    return status;
  }

  Status launch(Stream stream, const KernelCall& call) override {
    return enqueue(stream, [this, owned = OwnedCall(call)]() mutable { execute(owned); });
  }

  const CompletionFlag* launch_with_flag(Stream stream, const KernelCall& call) override {
    CompletionFlag& flag = static_cast<CpuStream*>(stream)->flag;
    flag = 0;
    // If the device has faulted, query_idle says so.
    enqueue(stream, [this, &flag, owned = OwnedCall(call)]() mutable {
      execute(owned);
      flag = health() == kOk;
    });
    return &flag;
  }

  Status query_idle(Stream stream) override {
    std::lock_guard lock(mutex_);
    if (Status status = health()) return status;
    return static_cast<CpuStream*>(stream)->unfinished > 0 ? kNotReady : kOk;
  }

  Status copy(Stream stream, Address target, Address source, std::size_t bytes,
              Direction) override {
    return enqueue(stream, [=] { std::memmove(pointer(target), pointer(source), bytes); });
  }

  Status copy_rows(Stream stream, const RowCopy& copy) override {
    return enqueue(stream, [copy] {
      for (std::size_t row = 0; row < copy.rows; ++row) {
        std::memcpy(pointer(copy.target + row * copy.target_pitch),
                    pointer(copy.source + row * copy.source_pitch), copy.width);
      }
    });
  }

  Status fill(Stream stream, Address target, std::uint32_t value, int width,
              std::size_t count) override {
    return enqueue(stream, [=] {
      if (width == 1) std::memset(pointer(target), static_cast<int>(value), count);
      if (width == 2) std::fill_n(static_cast<std::uint16_t*>(pointer(target)), count, value);
      if (width == 4) std::fill_n(static_cast<std::uint32_t*>(pointer(target)), count, value);
    });
  }

  // All memory is in one place already.
  Status prefetch(Stream, Address, std::size_t, bool) override { return health(); }

  Status record(Stream stream, Event event) override {
    auto* mark = static_cast<CpuEvent*>(event);
    return enqueue(stream, [this, mark, serial = ++mark->recorded] {
      mark->time = now();
      std::lock_guard lock(mutex_);
      mark->reached = serial;
      event_reached_.notify_all();
    });
  }

  // Nobody else has streams on this device.
  Status wait(Stream, Event) override { return kNotSupported; }
  Status query_external(Stream) override { return kNotSupported; }
  Status record_external(Stream, Event) override { return kNotSupported; }

  Status query(Event event) override {
    const auto* mark = static_cast<CpuEvent*>(event);
    if (mark->reached == mark->recorded) return kOk;
    return health() == kOk ? kNotReady : kKernelFault;
  }

  Status synchronize(Event event) override {
    std::unique_lock lock(mutex_);
    event_reached_.wait(lock, [&] { return query(event) != kNotReady; });
    return query(event);
  }

  Nanoseconds elapsed(Event start, Event end) override {
    return static_cast<CpuEvent*>(end)->time - static_cast<CpuEvent*>(start)->time;
  }

  // An executable is a function here.
  Status launch_executable(Stream stream, void* executable, Status* status) override {
    return enqueue(stream, [=] { *status = reinterpret_cast<Status (*)()>(executable)(); });
  }

  Status build_graph(const std::vector<KernelCall>& calls, bool, Graph& graph) override {
    graph = new CpuGraph(calls.begin(), calls.end());
    return kOk;
  }

  Status update_graph(Graph graph, std::size_t node, const KernelCall& call) override {
    (*static_cast<CpuGraph*>(graph))[node] = OwnedCall(call);
    return kOk;
  }

  Status launch_graph(Stream stream, Graph graph) override {
    return enqueue(stream, [this, calls = *static_cast<CpuGraph*>(graph)]() mutable {
      for (OwnedCall& call : calls) {
        if (health() == kOk) execute(call);
      }
    });
  }

  void destroy_graph(Graph graph) override { delete static_cast<CpuGraph*>(graph); }

 private:
  Status enqueue(Stream stream, std::function<void()> task) {
    auto& queue = *static_cast<CpuStream*>(stream);
    {
      std::lock_guard lock(mutex_);
      queue.tasks.push_back(std::move(task));
      ++queue.unfinished;
    }
    queue.wake.notify_one();
    return health();
  }

  void serve(CpuStream& stream) {
    std::unique_lock lock(mutex_);
    while (true) {
      stream.wake.wait(lock, [&] { return health() != kOk || !stream.tasks.empty(); });
      if (health() != kOk) return;
      const auto task = std::move(stream.tasks.front());
      stream.tasks.pop_front();
      lock.unlock();
      task();
      lock.lock();
      --stream.unfinished;
    }
  }

  void execute(OwnedCall& call) {
    std::vector<void*> pointers;
    call.code.point_at(call.parameters.data(), pointers);
    const auto& [grid, block, shared] = call.geometry;
    aiogpu_cpu_launch launch{pointers.data(),
                             {grid[0], grid[1], grid[2]},
                             {block[0], block[1], block[2]},
                             shared,
                             reversed_,
                             &stop_,
                             {}};
    if (reinterpret_cast<aiogpu_cpu_entry>(call.code.function)(&launch) != 0) halt(launch.fault);
  }

  void halt(const char* reason) {
    std::lock_guard lock(mutex_);
    if (health() != kOk) return;
    fault_ = reason;
    __atomic_store_n(&stop_, 1, __ATOMIC_RELEASE);
    for (CpuStream& stream : streams_) stream.wake.notify_one();
    event_reached_.notify_all();
  }

  const bool reversed_;
  int stop_ = 0;
  mutable std::mutex mutex_;
  std::condition_variable event_reached_;
  std::string fault_;
  std::deque<CpuStream> streams_;
  std::deque<CpuEvent> events_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
  ThreadGroup threads_;
};

}  // namespace

std::shared_ptr<Device> open_cpu_device(bool reversed_threads) {
  return std::make_shared<CpuDevice>(reversed_threads);
}

}  // namespace aiogpu
