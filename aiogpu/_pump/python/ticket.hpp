// Python's handle on an operation. It keeps what the operation uses until the device is done,
// and remembers the outcome afterwards.
#pragma once

#include <memory>

#include "../core/pump.hpp"
#include "common.hpp"

namespace aiogpu {

// Raised in the child of every fork, where the pump's threads are gone and its lock may be held.
inline int fork_generation = 0;

// What a runtime and its tickets share.
struct Ledger {
  std::shared_ptr<Pump> pump;
  int generation = fork_generation;
  std::size_t places = 0;  // taken in the queue
  bool room_wanted = false;

  bool inherited() const { return generation != fork_generation; }
};

struct Progress {
  State state = State::kQueued;
  Nanoseconds submitted_at = 0;
  Nanoseconds started_at = 0;
  Nanoseconds settled_at = 0;
  Nanoseconds device_time = -1;
  int lane = -1;

  static Progress of(const Operation& operation);
};

struct Ticket {
  std::shared_ptr<Ledger> ledger;
  Ref ref;
  const Label* label = nullptr;
  Ticket* older = nullptr;
  Ticket* newer = nullptr;
  PyObject* self = nullptr;  // the operation's own reference, until it is reaped

  // Dropped when the operation is reaped.
  nb::object future;
  nb::object keep;
  nb::object plan;
  nb::object result;
  nb::object on_grant;
  nb::object listeners;

  bool has_place = false;
  bool cancel_requested = false;
  bool internal = false;

  // Set when the operation is reaped.
  Progress outcome;
  Failure failure;
  bool incomplete = false;
  bool abandoned = false;

  bool reaped() const { return self == nullptr; }
  Progress progress() const;
  void cancel();
};

}  // namespace aiogpu
