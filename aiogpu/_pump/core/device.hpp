// The table of functions through which the pump drives a device.
// Any of them may block, so none is called on the event loop's thread or under the pump's lock.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace aiogpu {

using Address = std::uint64_t;
using Nanoseconds = std::int64_t;
using Stream = void*;
using Event = void*;
using Graph = void*;
// Host memory that the device sets when a kernel has ended, and which costs nothing to look at.
using CompletionFlag = std::atomic<std::uint32_t>;

// The CUDA driver's numbering, on every device.
using Status = int;
inline constexpr Status kOk = 0;
inline constexpr Status kOutOfMemory = 2;
inline constexpr Status kNotReady = 600;
inline constexpr Status kNotSupported = 801;

inline constexpr Nanoseconds kMicrosecond = 1000;
inline constexpr Nanoseconds kMillisecond = 1000 * kMicrosecond;

inline Nanoseconds now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Among other people's streams, this stands for Device::call_stream. The driver's own special
// handles end at 2.
inline const Stream kCallStream = reinterpret_cast<Stream>(3);

enum Priority : std::uint8_t { kHigh, kNormal, kLow };
inline constexpr int kPriorities = 3;

enum class Direction : std::uint8_t { kToDevice, kToHost, kOnDevice };

// Evenly spaced rows of bytes, copied within the device.
struct RowCopy {
  Address target;
  Address source;
  std::size_t width;
  std::size_t rows;
  std::size_t target_pitch;
  std::size_t source_pitch;
};

struct Geometry {
  std::uint32_t grid[3];
  std::uint32_t block[3];
  std::uint32_t shared;
};

// What a launch asks of the device beyond its geometry.
struct LaunchAttributes {
  bool cooperative = false;                // all blocks are resident at once
  std::array<std::uint32_t, 3> cluster{};  // in blocks, or zeros

  bool has_cluster() const { return cluster[0] != 0; }
  bool any() const { return cooperative || has_cluster(); }
};

// A kernel's entry point, how it is launched and how its parameters are packed.
struct KernelCode {
  void* function = nullptr;
  std::uint64_t id = 0;  // unlike the function's address, never reused
  LaunchAttributes attributes;
  std::vector<std::uint32_t> offsets;
  std::uint32_t parameter_bytes = 0;

  void point_at(std::byte* parameters, std::vector<void*>& pointers) const {
    pointers.clear();
    for (auto offset : offsets) pointers.push_back(parameters + offset);
  }
};

struct KernelCall {
  const KernelCode* code;
  const Geometry* geometry;
  std::byte* parameters;
  // Outside graphs: where the device may note what it learns of this kernel. Starts at 0.
  std::atomic<std::uint64_t>* note = nullptr;
};

// A parallel graph has this many chains. Each branch costs a microsecond at every launch.
inline constexpr std::size_t kGraphBranches = 12;

class Device {
 public:
  virtual ~Device() = default;

  virtual void enter_thread() = 0;
  virtual bool is_fatal(Status status) const = 0;
  virtual std::string describe(Status status) const = 0;
  // A fatal status if the device is lost, whoever broke it. For any thread, and never blocks.
  virtual Status health() const = 0;
  // Ends the device's own threads, if it has any. False if some outlast the timeout.
  virtual bool shut_down(Nanoseconds timeout) = 0;

  virtual Status create_stream(Priority priority, Stream& stream) = 0;
  virtual Status create_event(bool timed, Event& event) = 0;
  virtual Status allocate_pinned(std::size_t bytes, std::byte*& memory) = 0;
  virtual Status allocate(std::size_t bytes, Address& memory) = 0;

  virtual Status launch(Stream stream, const KernelCall& call) = 0;
  // Only for an idle stream. Returns null, having done nothing, if `launch` must be used instead.
  virtual const CompletionFlag* launch_with_flag(Stream stream, const KernelCall& call) = 0;
  // Whether a stream of our own has run all that it was given.
  virtual Status query_idle(Stream stream) = 0;
  // Must come before a kernel that has been launched is unloaded. For any thread.
  virtual void forget_kernels() {}
  virtual Status copy(Stream stream, Address target, Address source, std::size_t bytes,
                      Direction direction) = 0;
  virtual Status copy_rows(Stream stream, const RowCopy& copy) = 0;
  virtual Status fill(Stream stream, Address target, std::uint32_t value, int width,
                      std::size_t count) = 0;
  virtual Status prefetch(Stream stream, Address memory, std::size_t bytes, bool to_host) = 0;

  virtual Status record(Stream stream, Event event) = 0;
  virtual Status wait(Stream stream, Event event) = 0;
  virtual Status query(Event event) = 0;
  virtual Status synchronize(Event event) = 0;
  // Writes out what kernels have printed up to `event`, which has passed.
  virtual void flush_output(Event) {}
  virtual Nanoseconds elapsed(Event start, Event end) = 0;

  // For other people's streams. The null stream is the default one.
  virtual Status query_external(Stream stream) = 0;
  virtual Status record_external(Stream stream, Event event) = 0;

  // The stream that library code shares, which the device orders with the default stream. Without
  // one, calls get a stream of the pump's.
  virtual Stream call_stream() const { return nullptr; }
  // Makes `stream` wait for what is now on the default stream, and the other way round.
  virtual Status follow_default_stream(Stream) { return kOk; }
  virtual Status precede_default_stream(Stream) { return kOk; }
  // Fails if library code has left `stream` capturing, and throws that capture away.
  virtual Status end_capture(Stream) { return kOk; }

  // A device that learns only later whether the replay worked writes that to `status`.
  virtual Status launch_executable(Stream stream, void* executable, Status* status) = 0;
  virtual Status build_graph(const std::vector<KernelCall>& calls, bool parallel, Graph& graph) = 0;
  virtual Status update_graph(Graph graph, std::size_t node, const KernelCall& call) = 0;
  virtual Status launch_graph(Stream stream, Graph graph) = 0;
  virtual void destroy_graph(Graph graph) = 0;
};

}  // namespace aiogpu
