// What Python may read of the pump, from any thread.
#pragma once

#include "ticket.hpp"

namespace aiogpu {

struct Reports {
  const SharedState& shared;

  Pump& pump() const { return *shared.pump; }
};

nb::class_<Reports> define_reports(nb::module_& module);
void define_captured(nb::module_& module, nb::class_<Reports> reports);

}  // namespace aiogpu
