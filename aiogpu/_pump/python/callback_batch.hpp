// The callbacks of many asyncio futures, run in order as one callback of the loop.
//
// asyncio schedules each future's callback by itself, in Python, which takes about a quarter of
// the loop's time for a small launch. They would have run one after another all the same.
#pragma once

#include <vector>

#include "ticket.hpp"

namespace aiogpu {

class CallbackBatch {
 public:
  CallbackBatch(nb::handle loop, std::shared_ptr<SharedState> shared)
      : loop_(nb::borrow(loop)), shared_(std::move(shared)) {}
  CallbackBatch(CallbackBatch&&) = default;
  ~CallbackBatch();

  // Takes the callbacks off a future that is about to be resolved.
  void take_from(nb::handle future);
  // Hands the batch to the loop, if it has any callbacks.
  void schedule() &&;
  void run();

 private:
  struct Call {
    nb::object callback, context, future;
  };

  nb::object loop_;
  std::shared_ptr<SharedState> shared_;
  std::vector<Call> calls_;
  std::size_t next_ = 0;
};

// Null if there is no such list, and None if nobody waits for an asyncio future.
nb::object callbacks_of(nb::handle future);

void define_callback_batch(nb::module_& module);

}  // namespace aiogpu
