// Short cuts through asyncio's futures. Making one, awaiting it and taking its callbacks through
// their methods costs the loop about a tenth more instructions for a small launch.
#pragma once

#include "common.hpp"

namespace aiogpu {

// The start of asyncio's C struct, from Python 3.11 to 3.15 at least.
struct AsyncioFuture {
  PyObject head;
  PyObject *loop, *first_callback, *first_context;
  PyObject* more_callbacks;  // a list of (callback, context)

  static AsyncioFuture& of(nb::handle future) {
    return *reinterpret_cast<AsyncioFuture*>(future.ptr());
  }
  bool has_callbacks() const { return first_callback || more_callbacks; }
};

// Makes one loop's futures.
class FutureMaker {
 public:
  // For short cuts `new_future` must be a class, and a trial future must bear the struct out.
  FutureMaker(nb::object new_future, nb::object loop, bool may_cut_short);

  // Whether each of them is an `AsyncioFuture`.
  bool knows_layout() const { return knows_layout_; }
  nb::object make(nb::handle ticket) const;
  void detach() { new_future_ = loop_ = nb::none(); }

 private:
  nb::object new_future_, loop_;
  const bool knows_layout_;
};

void define_futures(nb::module_& module);

}  // namespace aiogpu
