// What the threads that run library code may ask of the pump. Unlike the rest, any thread may.
#include "frontend.hpp"

namespace aiogpu {

void define_calls(nb::module_& module) {
  module.attr("CALL_STREAM") = reinterpret_cast<Address>(kCallStream);
  module.def(
      "begin_call", [](Ticket& call) { return call.shared->pump->begin_call(call); }, WithoutGil());
  module.def(
      "end_call",
      [](Ticket& call, bool failed) { call.shared->pump->end_call(*call.ref.operation, failed); },
      WithoutGil());
}

}  // namespace aiogpu
