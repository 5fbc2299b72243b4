// One unit of scheduling. The pump's lock guards every field, except that:
//  - the thread that issues, copies or polls a claimed operation owns its `run`;
//  - `cancelled`, `host_writers` and `token_flag` are atomic.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "core/issuing/resources.hpp"
#include "core/lending/host_arguments.hpp"
#include "work.hpp"

namespace aiogpu {

struct CachedGraph;
struct Lane;
struct Operation;
struct SpoiledOutput;

// Operations are recycled but never freed, so a stale reference can be told by its id.
struct Ref {
  Operation* operation = nullptr;
  std::uint64_t id = 0;

  inline Operation* get() const;
};

enum class State : std::uint8_t { kQueued, kRunning, kFinished, kDropped, kFailed };

enum class Cause : std::uint8_t {
  kNone,
  kRefused,            // by the device
  kClient,             // the client knows why
  kDependencyFailed,   //
  kDependencyDropped,  // somebody's cancel: fails explicit dependents, but no one else
  kUnwritten,          // see unwritten_memory.hpp
  kHostArrayChanged,   // see host_arguments.hpp
  kBadValue,           // see SlotUse
  kStepLost,           // likewise
  kFault,
  kClosed,
};

struct Failure {
  Cause cause = Cause::kNone;
  Status status = kOk;
  const Label* culprit = nullptr;

  explicit operator bool() const { return cause != Cause::kNone; }
};

// Each kind implies the one before it.
enum class Link : std::uint8_t { kOrder, kNeeds };

struct Edge {
  Ref to;
  Link link;
  std::uint32_t generation;  // see Dependencies::Phase
};

using Epoch = std::uint64_t;  // see spoiled_memory.hpp

// Somebody else's stream or event.
struct External {
  void* handle;
  bool is_event;
};

enum class Step : std::uint8_t { kStart, kGranted, kUploads, kCommands, kDownloads, kEnd };

// How far the device has got.
struct Run {
  Step step = Step::kStart;
  std::size_t slice_begin = 0;  // the commands now on the device
  std::size_t cursor = 0;
  bool drained = false;  // nothing is ahead on the stream
  Priority stream_priority = kNormal;
  Stream stream = nullptr;
  Event event = nullptr;
  Event start_event = nullptr;
  // In a bundle; see scheduling/bundles.hpp.
  bool is_bundled = false;
  Operation* next_in_bundle = nullptr;  // the last one owns the event that they share
  bool wants_flag = false;
  bool may_build_graph = false;
  const CompletionFlag* flag = nullptr;
  StagingBlock staging;
  Address scratch = 0;
  Failure failure;
  bool cut_short = false;
  bool untracked = false;  // there is no telling when the device is done with it
  // Of the slice now on the device, counted from when it became first on its stream.
  Nanoseconds expected = 0;
  Nanoseconds earliest_end = 0;  // see DurationHistory
  Nanoseconds seen_running = 0;  // at the last poll
  Nanoseconds device_time = -1;
  int lane_index = -1;
  // For a request; see batching/former.cpp.
  std::size_t rows_taken = 0;
  int batches = 0;  // that have some of its rows, and have not ended
  bool is_suspect = false;
  bool alone = false;

  // Its event has failed, although the device lives. Its memory will be leaked rather than freed.
  void lose_track(Status status) {
    failure = {Cause::kRefused, status};
    step = Step::kEnd;
    untracked = true;
  }

  Address resolve(Address address) const {
    return address & kScratch ? scratch + (address & ~kScratch) : address;
  }
};

// The fields that start afresh when an operation is recycled.
struct OperationFields {
  std::uint64_t id = 0;
  void* client = nullptr;
  Priority priority = kNormal;
  const std::string* tag = nullptr;
  State state = State::kQueued;
  Failure failure;
  std::optional<External> fence;

  std::uint32_t waiting = 0;   // predecessors that have not retired
  std::uint32_t unissued = 0;  // those of them that are not open
  std::uint32_t members_left = 0;
  std::uint32_t generation = 0;  // of a junction
  Ref group;
  Ref relay;  // the junction that takes its further successors
  Epoch epoch = 0;
  std::shared_ptr<SpoiledOutput> spoiled_output;
  Operation* older = nullptr;
  Operation* newer = nullptr;

  bool ordered = false;     // it has its edges from all the earlier operations
  bool held = false;        // by the client, until it amends or resumes the operation
  bool enqueued = false;    // in a queue for a stream
  bool claimed = false;     // in hand or on the device
  bool open = false;        // wholly on the device, so a successor may queue behind it
  bool retired = false;     // settled, and so is everything it was ordered after
  bool reaped = false;      // the client has seen it settle
  bool incomplete = false;  // ran, but a cancel may have spoiled its output
  bool abandoned = false;   // settled while the device may still be using its memory
  bool reported_overdue = false;
  bool has_call_grant = false;  // one of the limited number
  bool junction = false;        // see hazards.hpp

  Lane* lane = nullptr;
  Lane* leased_lane = nullptr;  // where it must run, if anywhere
  Run run;
  Nanoseconds submitted_at = 0;
  Nanoseconds started_at = 0;
  Nanoseconds settled_at = 0;
};

struct Operation : OperationFields {
  Work work;
  std::vector<Edge> successors;
  std::vector<Ref> predecessors;
  std::vector<Ref> needs;
  std::vector<Ref> members;  // the launches of a batch that is spread
  std::vector<CachedGraph*> graphs;

  std::atomic<bool> cancelled{false};
  std::atomic<int> host_writers{0};
  std::atomic<std::uint64_t*> token_flag{nullptr};

  Ref ref() { return {this, id}; }
  bool settled() const { return state > State::kRunning; }
  bool sound() const { return state == State::kFinished && !incomplete; }
  // A request stays in its queues until batches have taken all its rows.
  bool has_left_queue() const {
    return settled() || (work.kind == WorkKind::kRequest && run.rows_taken == work.request.rows);
  }
  // Whether it is a batch with launches that are still to become members.
  bool spreading() const {
    return work.issue_mode == IssueMode::kSpread && members.size() < work.commands.size() &&
           !settled() && !failure && !run.cut_short;
  }

  // Ids are unique in the process, so no value left in a reused staging block can stop a later
  // kernel.
  std::uint64_t stop_value() const { return id ^ 0xa109'9c0d'e5f1'a600; }

  void raise_token() {
    if (auto* flag = token_flag.load()) __atomic_store_n(flag, stop_value(), __ATOMIC_RELAXED);
  }

  // Once this returns, write_host does nothing. It waits for the piece that is being written.
  void interrupt() {
    cancelled = true;
    raise_token();
    while (host_writers > 0) std::this_thread::yield();
  }

  void write_host(const Transfer& download, std::size_t offset, std::size_t count,
                  std::byte* packed) {
    // Small, since a cancel waits for a piece and its page faults, which may read a disk.
    constexpr std::size_t kPiece = 16 * 1024;
    for (std::size_t done = 0; done < count && !cancelled; done += kPiece) {
      ++host_writers;
      if (!cancelled)
        write_to(download, offset + done, std::min(kPiece, count - done), packed + done);
      --host_writers;
    }
  }
};

inline Operation* Ref::get() const {
  return operation && operation->id == id ? operation : nullptr;
}

}  // namespace aiogpu
