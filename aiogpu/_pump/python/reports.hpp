// What Python may read of the pump, from any thread.
#pragma once

#include "ticket.hpp"

namespace aiogpu {

struct Reports {
  const SharedState& shared;

  Pump& pump() const { return *shared.pump; }
};

void define_reports(nb::module_& module);

}  // namespace aiogpu
