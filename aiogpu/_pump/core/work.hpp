// What an operation does: its uploads, then its commands, then its downloads, on one stream.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "device.hpp"
#include "duration_history.hpp"
#include "host_view.hpp"

namespace aiogpu {

// A name for statistics and messages. Labels live as long as the process.
struct Label {
  std::string text;
  std::size_t index;
};

// Work expected to take longer than this is not queued behind on the device: it would be past
// cancelling, and would block one of the few hardware queues that all streams share.
inline constexpr Nanoseconds kLongWork = 2 * kMillisecond;

struct Kernel : KernelCode {
  const Label* label = nullptr;
  std::vector<std::uint32_t> token_offsets;
  Address module = 0;  // stands for its module's globals; see Work::order_on
  Address state = 0;   // stands for the globals that kernels change, if it uses any of those

  bool prints = false;  // it may call printf
  bool is_loop_free = false;

  DurationHistory durations;
  std::atomic<std::uint64_t> device_note{0};
};

// Mirrors aiogpu::cancel_token in _program/compiling/cancel_token.cuh.
struct CancelToken {
  std::uint64_t* flag;
  Address relay;
  std::uint64_t stop_value;
};

enum class Mode : std::uint8_t {
  kRead,
  kUpdate,     // reads and writes
  kOverwrite,  // writes without reading
  kAtomic,     // updates that may run beside each other
  kStore,      // writes without reading, but perhaps only a part
  kOrder,      // may do anything. It is ordered like a write, but spreads no failure either way
};

inline bool is_write(Mode mode) { return mode != Mode::kRead && mode != Mode::kOrder; }

struct Access {
  Address begin;
  Address end;
  Mode mode;
};

struct Launch {
  Kernel* kernel;
  Geometry geometry;
  std::size_t parameters;    // offset in Work::parameters
  std::size_t first_access;  // index in Work::accesses

  std::uint64_t blocks() const {
    return std::uint64_t{geometry.grid[0]} * geometry.grid[1] * geometry.grid[2];
  }
};

struct Copy {
  Address target;
  Address source;
  std::size_t bytes;
};

struct Fill {
  Address target;
  std::uint32_t value;
  int width;
  std::size_t count;
};

struct Prefetch {
  Address memory;
  std::size_t bytes;
  bool to_host;
};

// A graph that was captured elsewhere, and is ready to launch.
struct Executable {
  void* handle = nullptr;
  DurationHistory durations;
};

struct Replay {
  Executable* graph;
  Status* status;  // see Device::launch_executable
};

using Command = std::variant<Launch, Copy, RowCopy, Fill, Prefetch, Replay>;

// Marks an address as an offset into scratch memory, which is chosen when the operation starts.
inline constexpr Address kScratch = Address{1} << 63;

// Transfers that fit in one staging block together are staged by the pump itself; see
// resources.hpp.
inline constexpr std::size_t kStagingBytes = 64 * 1024;

// How a host array is kept from changing under an operation; see host_arguments.hpp.
enum class Sharing : std::uint8_t {
  kCopied,  // at the call, or else lent, if it is large or the budget is used up
  kLent,
  kExclusive,  // nothing else can change it
};

struct HostArgument;
struct HostArguments;

struct Transfer {
  HostView host;
  Address device;
  std::size_t staging_offset;
  bool pinned;  // the device can copy it without staging
  Sharing sharing = Sharing::kCopied;
  HostArgument* argument = nullptr;
};

// See unwritten_memory.hpp.
struct NewArray {
  Address begin, end;
  std::atomic<bool> is_freed{false};
};

enum class WorkKind : std::uint8_t {
  kCommands,  // the pump issues them
  kBorrow,    // the client is handed a stream, and enqueues the work itself
  kLease,     // likewise, but it keeps that stream for as long as a user likes
  kSignal,    // makes Work::signalled wait for this point of the operation's stream
  kCall,      // a thread of the client's enqueues it on the call stream; see calls.cpp
  kRequest,   // a call of a captured function, whose transfers are its arrays; see batch.hpp
  kBatch,     // replays a graph for the rows of several requests. The scheduler makes these itself
};

struct Batch;
struct BatchQueue;
struct Bucket;
struct Work;

// One caller's use of a slot, whose requests are its steps.
struct SlotUse {
  // In pinned memory. Graphs count their steps in it, until a bad index sets its highest byte.
  const std::uint64_t* progress;
  std::uint64_t replays = 0;
  std::uint64_t first_lost = -1;  // the id of the first step that failed or was cancelled
  bool is_waiting = false;        // a step waits for a batch

  // For each replayed step in turn, once it has ended. Later ones may have ended too.
  bool has_faulted() {
    constexpr std::uint64_t kFault = std::uint64_t{1} << 56;
    const std::uint64_t word = __atomic_load_n(progress, __ATOMIC_ACQUIRE);
    return word % kFault < ++replays && word >= kFault;
  }
  void lose(std::uint64_t step) { first_lost = std::min(first_lost, step); }
};

struct Request {
  std::shared_ptr<Bucket> bucket;
  std::size_t rows = 0;
  std::size_t cells = 0;             // of a row, without its padding
  std::vector<std::size_t> extents;  // the shape of one row of each argument, then of each result
  std::shared_ptr<SlotUse> slot{};
  bool is_returning = false;  // its caller has just had an answer from the same bucket
};

struct BatchRef {
  std::shared_ptr<BatchQueue> queue;
  Batch* batch = nullptr;
};

// What the host does before and after work whose transfers go through memory of its own.
class HostSteps {
 public:
  // False if it has left the job to a copier.
  virtual bool prepare(const Work& work) = 0;
  virtual void finish(const Work& work) = 0;

 protected:
  ~HostSteps() = default;
};

// How several commands reach the device.
enum class IssueMode : std::uint8_t {
  kSliced,    // in order, a few at a time, so that a cancel can drop the rest
  kWhole,     // in order and all at once, as a graph if possible
  kParallel,  // all at once, as the branches of a graph: the launches do not conflict
  kSpread,    // each launch becomes an operation of its own
};

struct Work {
  const Label* label = nullptr;
  std::vector<Transfer> uploads;
  std::vector<Command> commands;
  std::vector<Transfer> downloads;
  std::vector<HostView> by_value;  // host arrays that were read into `parameters`
  std::vector<Access> accesses;
  std::vector<std::byte> parameters;
  std::vector<std::size_t> scratch_pointers;  // offsets in `parameters`
  std::vector<std::size_t> tokens;            // likewise
  std::size_t staged_bytes = 0;
  HostArguments* host_arguments = nullptr;  // the client owns them
  std::shared_ptr<NewArray> new_array;      // that it hands out unwritten
  std::shared_ptr<void> written;            // the client's own note, which it takes out again
  Address code = 0;                         // tells apart functions or graphs that share a label

  WorkKind kind = WorkKind::kCommands;
  IssueMode issue_mode = IssueMode::kSliced;
  bool uses_scratch = false;
  bool prints = false;
  bool follows_calls = false;  // as if it had kCallStream among its external streams
  Stream signalled = nullptr;
  Request request;
  HostSteps* host_steps = nullptr;
  BatchRef batch;

  bool fits_staging() const { return staged_bytes <= kStagingBytes; }
  bool needs_staging() const { return !tokens.empty() || (staged_bytes > 0 && fits_staging()); }
  bool is_call() const { return kind == WorkKind::kCall; }
  bool borrows_stream() const {
    return kind == WorkKind::kBorrow || kind == WorkKind::kLease || is_call();
  }
  bool needs_grant() const { return borrows_stream() || (uses_scratch && !fits_staging()); }
  // Null unless the work is one launch and nothing else.
  const Launch* lone_launch() const {
    const bool is_lone =
        commands.size() == 1 && !needs_grant() && uploads.empty() && downloads.empty();
    return is_lone ? std::get_if<Launch>(&commands.front()) : nullptr;
  }
  bool needs_stream() const {
    if (issue_mode == IssueMode::kSpread) return false;
    return kind != WorkKind::kCommands || !commands.empty() || !uploads.empty() ||
           !downloads.empty();
  }
  // Whether a cancel can leave the output incomplete, or the host has a part in finishing it.
  bool interruptible() const {
    return kind == WorkKind::kCommands && (!tokens.empty() || !downloads.empty());
  }

  // Returns an offset that is valid both in a staging block and in scratch memory.
  std::size_t reserve(std::size_t bytes) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t offset = (staged_bytes + kAlignment - 1) / kAlignment * kAlignment;
    staged_bytes = offset + bytes;
    return offset;
  }

  void access(Address begin, std::size_t bytes, Mode mode) {
    if (bytes > 0) accesses.push_back({begin, begin + bytes, mode});
  }

  // Orders work by something that is not an array, such as a module's globals or a leased stream.
  // One byte stands for it: the first of a host object that lives as long as it does.
  void order_on(Address object, Mode mode) { access(object, 1, mode); }

  // Returns the offset of the launch's zeroed parameters.
  std::size_t add_launch(Kernel& kernel, const Geometry& geometry) {
    constexpr std::size_t kAlignment = 16;
    const std::size_t offset = (parameters.size() + kAlignment - 1) / kAlignment * kAlignment;
    parameters.resize(offset + kernel.parameter_bytes);
    for (auto token : kernel.token_offsets) tokens.push_back(offset + token);
    const auto* last = commands.empty() ? nullptr : std::get_if<Launch>(&commands.back());
    if (kernel.module != (last ? last->kernel->module : 0)) order_on(kernel.module, Mode::kRead);
    prints |= kernel.prints;
    commands.push_back(Launch{&kernel, geometry, offset, accesses.size()});
    if (kernel.state) order_on(kernel.state, Mode::kUpdate);
    return offset;
  }

  void set_pointer(std::size_t offset, Address address) {
    std::memcpy(&parameters[offset], &address, sizeof address);
    if (address & kScratch) scratch_pointers.push_back(offset);
  }

  // Appends one command of `other`, which uses no scratch memory.
  void append(const Work& other, const Command& command) {
    const auto* launch = std::get_if<Launch>(&command);
    if (!launch) return commands.push_back(command);
    const std::size_t offset = add_launch(*launch->kernel, launch->geometry);
    std::copy_n(other.parameters.begin() + launch->parameters, launch->kernel->parameter_bytes,
                parameters.begin() + offset);
  }

  // Keeps the buffers of a few launches for the next, but not those of a large batch.
  void clear() {
    if (commands.capacity() > 32) *this = Work{};
    uploads.clear();
    commands.clear();
    downloads.clear();
    accesses.clear();
    parameters.clear();
    scratch_pointers.clear();
    tokens.clear();
    staged_bytes = code = 0;
    host_arguments = nullptr;
    new_array.reset();
    written.reset();
    prints = false;
    kind = WorkKind::kCommands;
    issue_mode = IssueMode::kSliced;
    uses_scratch = follows_calls = false;
    request.bucket.reset();
    request.slot.reset();
    request.is_returning = false;
    request.extents.clear();
    host_steps = nullptr;
    by_value.clear();
    batch = {};
  }
};

}  // namespace aiogpu
