#include "callback_queue.hpp"

namespace aiogpu {
namespace {

// A task's callback only asks whether the future has failed, before the task goes on to read its
// result. Asking a subclass takes a tenth of a launch's time, so it is shown a plain future
// instead. From Python 3.14 it also tells the future that it no longer waits.
bool takes_any_finished_future(nb::handle callback) {
  return PY_VERSION_HEX < 0x030E0000 && PyCFunction_CheckExact(callback.ptr()) &&
         !std::strcmp(reinterpret_cast<PyCFunctionObject*>(callback.ptr())->m_ml->ml_name,
                      "task_wakeup");
}

nb::object finished_future_beside(nb::handle future) {
  const nb::object finished =
      nb::module_::import_("asyncio").attr("Future")(nb::arg("loop") = future.attr("get_loop")());
  finished.attr("set_result")(nb::none());
  return finished;
}

}  // namespace

nb::object callbacks_of(nb::handle future) {
  static PyObject* const kCallbacks = intern("_callbacks");
  return attribute(future, kCallbacks);
}

void CallbackQueue::take_from(nb::handle future) {
  static PyObject* const kRemove = intern("remove_done_callback");
  const nb::object list = callbacks_of(future);
  if (!list || !PyList_CheckExact(list.ptr())) return;
  if (!finished_) finished_ = finished_future_beside(future);
  // A copy, since the list may be the future's own.
  const nb::tuple pairs(list);
  for (nb::handle pair : pairs) {
    if (!PyTuple_CheckExact(pair.ptr()) || PyTuple_GET_SIZE(pair.ptr()) != 2 ||
        !PyContext_CheckExact(PyTuple_GET_ITEM(pair.ptr(), 1))) {
      return;
    }
  }
  for (nb::handle pair : pairs) {
    const nb::handle callback = PyTuple_GET_ITEM(pair.ptr(), 0);
    if (!nb::steal(PyObject_CallMethodOneArg(future.ptr(), kRemove, callback.ptr()))) {
      throw nb::python_error();
    }
    const nb::handle shown = takes_any_finished_future(callback) ? finished_ : future;
    calls_.push_back(
        {nb::borrow(callback), nb::borrow(PyTuple_GET_ITEM(pair.ptr(), 1)), nb::borrow(shown)});
  }
}

// Errors are treated as the loop treats those of any callback.
void CallbackQueue::run(nb::handle loop) {
  for (std::size_t left = calls_.size(); left > 0 && !calls_.empty(); --left) {
    const Call call = pop();
    if (PyContext_Enter(call.context.ptr()) == 0) {
      const nb::object result =
          nb::steal(PyObject_CallOneArg(call.callback.ptr(), call.future.ptr()));
      if (PyContext_Exit(call.context.ptr()) == 0 && result) continue;
    }
    const nb::python_error error;
    if (error.matches(PyExc_KeyboardInterrupt) || error.matches(PyExc_SystemExit)) throw error;
    nb::dict report;
    report["message"] = nb::str("Exception in callback {!r}").format(call.callback);
    report["exception"] = error.value();
    loop.attr("call_exception_handler")(report);
  }
}

void CallbackQueue::hand_to(nb::handle loop) {
  finished_.reset();
  if (!calls_.empty() && nb::cast<bool>(loop.attr("is_closed")())) calls_.clear();
  while (!calls_.empty()) {
    const Call call = pop();
    loop.attr("call_soon")(call.callback, call.future, nb::arg("context") = call.context);
  }
}

CallbackQueue::Call CallbackQueue::pop() {
  Call call = std::move(calls_.front());
  calls_.pop_front();
  return call;
}

}  // namespace aiogpu
