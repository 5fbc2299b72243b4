#include "callback_queue.hpp"

#include <utility>

#include "futures.hpp"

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

void CallbackQueue::take_from(nb::handle future, const void* source) {
  if (!finished_) finished_ = finished_future_beside(future);
  const auto add = [&](nb::object callback, nb::object context) {
    if (context.is_none()) context = nb::steal(PyContext_CopyCurrent());
    if (!context) throw nb::python_error();
    const nb::handle shown = takes_any_finished_future(callback) ? finished_ : future;
    calls_.push_back({std::move(callback), std::move(context), nb::borrow(shown), source});
  };
  const auto take = [](PyObject*& field) { return nb::steal(std::exchange(field, nullptr)); };
  AsyncioFuture& fields = AsyncioFuture::of(future);
  if (fields.first_callback) add(take(fields.first_callback), take(fields.first_context));
  if (!fields.more_callbacks) return;
  for (nb::handle pair : take(fields.more_callbacks)) add(pair[0], pair[1]);
}

// Errors are treated as the loop treats those of any callback.
void CallbackQueue::run(nb::handle loop) {
  for (std::size_t left = calls_.size(); left > 0 && !calls_.empty(); --left) {
    const Call call = pop();
    if (PyContext_Enter(call.context.ptr()) == 0) {
      running_source_ = call.source;
      const nb::object result =
          nb::steal(PyObject_CallOneArg(call.callback.ptr(), call.future.ptr()));
      running_source_ = nullptr;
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
