#include "callback_batch.hpp"

namespace aiogpu {
namespace {

// In a context of its own, so that the batch keeps no task's variables alive.
void call_soon(nb::handle loop, nb::handle batch) {
  loop.attr("call_soon")(batch, nb::arg("context") = nb::steal(PyContext_New()));
}

}  // namespace

nb::object callbacks_of(nb::handle future) {
  static PyObject* const kCallbacks = intern("_callbacks");
  return attribute(future, kCallbacks);
}

CallbackBatch::~CallbackBatch() {
  if (shared_) shared_->batched_callbacks -= calls_.size() - next_;
}

void CallbackBatch::take_from(nb::handle future) {
  static PyObject* const kRemove = intern("remove_done_callback");
  // The usual future has one (callback, context). Any other is left to asyncio.
  const nb::object list = callbacks_of(future);
  if (!list || !PyList_CheckExact(list.ptr()) || PyList_GET_SIZE(list.ptr()) != 1) return;
  const nb::object pair = nb::borrow(PyList_GET_ITEM(list.ptr(), 0));
  if (!PyTuple_CheckExact(pair.ptr()) || PyTuple_GET_SIZE(pair.ptr()) != 2) return;
  PyObject *callback = PyTuple_GET_ITEM(pair.ptr(), 0), *context = PyTuple_GET_ITEM(pair.ptr(), 1);
  if (!PyContext_CheckExact(context)) return;
  if (!nb::steal(PyObject_CallMethodOneArg(future.ptr(), kRemove, callback))) {
    throw nb::python_error();
  }
  calls_.push_back({nb::borrow(callback), nb::borrow(context), nb::borrow(future)});
  ++shared_->batched_callbacks;
}

void CallbackBatch::schedule() && {
  if (calls_.empty()) return;
  const nb::object loop = loop_, batch = nb::cast(std::move(*this));
  try {
    call_soon(loop, batch);
  } catch (const nb::python_error&) {  // from a signal handler
    call_soon(loop, batch);            // a second run finds nothing left to do
    throw;
  }
}

// Errors are treated as the loop treats those of any callback.
void CallbackBatch::run() {
  while (next_ < calls_.size()) {
    const Call call = std::move(calls_[next_++]);
    --shared_->batched_callbacks;
    if (PyContext_Enter(call.context.ptr()) == 0) {
      const nb::object result =
          nb::steal(PyObject_CallOneArg(call.callback.ptr(), call.future.ptr()));
      if (PyContext_Exit(call.context.ptr()) == 0 && result) continue;
    }
    const nb::python_error error;
    if (next_ < calls_.size()) call_soon(loop_, nb::find(*this));
    if (error.matches(PyExc_KeyboardInterrupt) || error.matches(PyExc_SystemExit)) throw error;
    nb::dict report;
    report["message"] = nb::str("Exception in callback {!r}").format(call.callback);
    report["exception"] = error.value();
    loop_.attr("call_exception_handler")(report);
  }
}

void define_callback_batch(nb::module_& module) {
  nb::class_<CallbackBatch>(module, "CallbackBatch").def("__call__", &CallbackBatch::run);
}

}  // namespace aiogpu
