// Asks the device which operations have passed their events or lit their beacons.
// Runs without the pump's lock.
#pragma once

#include "issuer.hpp"

namespace aiogpu {

struct Sweep {
  bool progress = false;
  bool keeping_up = true;
  bool warn_loop = false;
  Nanoseconds nap = kUnknownDuration;  // until it is worth asking again
  Operation* overdue = nullptr;
  Status fatal = kOk;
};

// Marks the probes that are done, and has the issuer do the host's part of them.
Sweep sweep(std::vector<Probe>& probes, Device& device, Issuer& issuer, Nanoseconds watchdog);

}  // namespace aiogpu
