// Python's handle on an operation. It keeps what the operation uses until the device is done,
// and remembers the outcome afterwards.
#pragma once

#include <memory>
#include <utility>

#include "autograd.hpp"
#include "core/lending/lender.hpp"
#include "core/threads/pump.hpp"
#include "pending.hpp"
#include "stamp.hpp"

namespace aiogpu {

// Raised in the child of every fork, where the pump's threads are gone and its lock may be held.
inline int fork_generation = 0;

// What a runtime and its tickets share.
struct SharedState {
  std::shared_ptr<Pump> pump;
  int generation = fork_generation;
  PendingWork pending{};
  Lender lender{};
  TensorVersions versions{};
  RecentWrites writes{};

  bool inherited() const { return generation != fork_generation; }
};

struct Ticket : ClientRecord {
  std::shared_ptr<SharedState> shared;
  const Label* label = nullptr;
  Ticket* older = nullptr;
  Ticket* newer = nullptr;
  PyObject* object = nullptr;  // of which the operation has a reference, until it is reaped

  // Dropped when the operation is reaped.
  nb::object future;
  nb::object keep;
  nb::object plan;
  nb::object result;
  nb::object build_result;  // makes the real result from `result`, once there is one
  nb::object error;
  nb::object on_grant;
  nb::object spin;  // `Spinner::spin_in_await`, if the work is worth it
  nb::object listeners;
  nb::object written;  // a list of tensors
  std::unique_ptr<HostArguments> host_arguments;
  Stamp stamp;
  std::shared_ptr<SlotUse> slot;

  bool granted = false;  // as it was submitted, so no message will say so
  bool is_call = false;
  bool is_signal = false;
  bool counted = false;
  bool cancel_requested = false;
  bool internal = false;
  bool reaped = false;

  // Needs the pump's lock.
  Progress progress_unlocked() const { return ref.get() ? Progress::of(*ref.operation) : outcome; }
  Progress progress() const;
  void cancel();
  // Has the later steps of its slot fail, since its caller will never see its result.
  void lose_step();
  void uncount() {
    if (std::exchange(counted, false)) --shared->pending.count;
  }
};

}  // namespace aiogpu
