// Puts an operation on its stream, one step at a time. Runs without the pump's lock, on any of
// the pump's threads, and touches only the operation in hand.
#pragma once

#include "core/scheduling/scheduler.hpp"
#include "graph_cache.hpp"

namespace aiogpu {

class Issuer {
 public:
  Issuer(StreamStock& streams, bool timed)
      : streams_(streams),
        resources_(*streams.resources),
        device_(resources_.device()),
        graphs_(resources_.new_graph_cache()),
        timed_(timed) {}

  // Sets `fatal` if the device is lost.
  Issued advance(Operation& operation, Status& fatal);
  // Puts uploads and commands on the stream of a call that has begun.
  Status issue_for_call(const Operation& call, const Work& copies);
  // The host's part, once the device has passed the operation's event.
  void finish_step(Operation& operation);
  // Gives back what the operation borrowed. Never calls the device.
  void release(Operation& operation);
  void close() { graphs_->destroy_idle(); }

 private:
  Issued issue_bundle(Operation& first, Status& fatal);
  Status place_fence(Operation& operation, Issued& outcome);
  Status take_steps(Operation& operation, Issued& outcome);
  Status begin(Operation& operation);
  Status end_call(Operation& call);
  void write_results(Operation& operation);
  Status bind_memory(Operation& operation);
  Status transfer(Operation& operation, Direction direction);
  Status issue_slice(Operation& operation);
  Status issue_launches(Operation& operation, std::size_t begin, std::size_t end);
  Status issue_command(const Run& run, const Command& command);

  StreamStock& streams_;
  Resources& resources_;
  Device& device_;
  const std::shared_ptr<GraphCache> graphs_;
  bool timed_;
};

}  // namespace aiogpu
