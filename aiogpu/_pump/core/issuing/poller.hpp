// Asks the device which operations have passed their events or set their flags.
// Runs without the pump's lock.
#pragma once

#include "issuer.hpp"

namespace aiogpu {

struct Sweep {
  bool progress = false;
  bool end_is_near = false;
  bool keeping_up = true;              // nothing has been on the device for long
  Nanoseconds nap = kUnknownDuration;  // until it is worth asking again
  Operation* overdue = nullptr;
  Status fatal = kOk;
};

// Marks the queries that are done, and has the issuer do the host's part of them.
Sweep sweep(std::vector<Query>& queries, Device& device, Issuer& issuer, Nanoseconds watchdog);

}  // namespace aiogpu
