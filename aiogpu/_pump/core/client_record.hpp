// The client's record of an operation, which outlives it.
#pragma once

#include "operation.hpp"

namespace aiogpu {

using Tag = std::shared_ptr<const std::string>;  // see ready_queue.hpp

struct Progress {
  State state = State::kQueued;
  int lane = -1;
  Nanoseconds submitted_at = 0;
  Nanoseconds started_at = 0;
  Nanoseconds settled_at = 0;
  Nanoseconds device_time = -1;

  static Progress of(const Operation& operation) {
    // The device's time belongs to the polling thread until the operation settles normally.
    const bool timed = operation.state == State::kFinished;
    return {operation.state,      operation.run.lane_index, operation.submitted_at,
            operation.started_at, operation.settled_at,     timed ? operation.run.device_time : -1};
  }
};

// The pump writes these under its lock. The client may read them there, or once it has been told
// that the operation settled.
struct ClientRecord {
  std::uint64_t serial = 0;  // the client's own number for it
  Tag tag;                   // set by the client, before it posts
  Ref ref;
  Progress outcome;
  Failure failure;
  bool incomplete = false;
  bool abandoned = false;

  // The pump forgets such an operation by itself. Any other goes on failing the work that depends
  // on it until the client reaps it, so that no outcome depends on who was faster.
  bool sound() const { return outcome.state == State::kFinished && !incomplete; }
};

}  // namespace aiogpu
