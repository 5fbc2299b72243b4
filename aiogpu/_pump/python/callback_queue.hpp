// The callbacks of asyncio futures that have just been resolved, to be run without delay.
//
// asyncio would schedule each by itself, in Python, for the loop's next turn. That takes a quarter
// of the loop's time for a small launch, and on a busy loop the next turn is far off.
#pragma once

#include <deque>

#include "common.hpp"

namespace aiogpu {

class CallbackQueue {
 public:
  // Takes the callbacks off an `AsyncioFuture` that is about to be resolved.
  void take_from(nb::handle future, const void* source);
  // Runs those that are here now. Only from a callback of the loop, since they resume tasks.
  void run(nb::handle loop);
  // Has the loop run those that are left.
  void hand_to(nb::handle loop);

  // The `source` of the callback that is running now, if one is.
  const void* running_source() const { return running_source_; }
  std::size_t size() const { return calls_.size(); }

 private:
  struct Call {
    nb::object callback, context, future;
    const void* source;
  };

  Call pop();

  std::deque<Call> calls_;
  nb::object finished_;
  const void* running_source_ = nullptr;
};

}  // namespace aiogpu
