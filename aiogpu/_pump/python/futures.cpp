#include "futures.hpp"

#include "ticket.hpp"

namespace aiogpu {
namespace {

// Parts of `LaunchFuture`, so that they need not be looked up by name each time.
struct {
  PyObject *done, *result, *ticket, *blocking;
} parts;

bool set(PyObject* descriptor, PyObject* future, PyObject* value) {
  return Py_TYPE(descriptor)->tp_descr_set(descriptor, future, value) == 0;
}

// Whether a new future is all zeros but for its loop, and keeps callbacks where we look for them.
bool has_known_layout(nb::handle future, nb::handle loop) {
  const std::size_t size = Py_TYPE(future.ptr())->tp_basicsize;
  if (size < sizeof(AsyncioFuture)) return false;
  const AsyncioFuture& fields = AsyncioFuture::of(future);
  const auto* const rest = reinterpret_cast<const char*>(&fields.first_callback);
  const auto* const end = reinterpret_cast<const char*>(&fields) + size;
  if (fields.loop != loop.ptr() || std::any_of(rest, end, [](char byte) { return byte; }))
    return false;

  const nb::object callback = nb::builtins()["id"], context = nb::steal(PyContext_New());
  for (int i = 0; i < 2; ++i) {
    future.attr("add_done_callback")(callback, nb::arg("context") = context);
  }
  const nb::list second(nb::make_tuple(nb::make_tuple(callback, context)));
  return fields.first_callback == callback.ptr() && fields.first_context == context.ptr() &&
         fields.more_callbacks && second.equal(nb::handle(fields.more_callbacks));
}

// The iterator behind one `await`. Unlike asyncio's, it raises nothing to end with None.
struct Await {
  PyObject head;
  PyObject* future;
  bool owes_turn;  // to callbacks that the task must not overtake

  static inline PyTypeObject* type;
};

PyObject* begin_await(PyObject* future) {
  return raising_in_python([&] {
    const nb::object handle =
        nb::steal(Py_TYPE(parts.ticket)->tp_descr_get(parts.ticket, future, nullptr));
    if (!handle) PyErr_Clear();  // it is not one that we made
    const nb::object spin = handle ? nb::inst_ptr<Ticket>(handle)->spin : nb::object();
    const bool owes_turn = spin && spin(handle).ptr() == Py_True;
    Await* const await = PyObject_GC_New(Await, Await::type);
    if (!await) throw nb::python_error();
    await->future = Py_NewRef(future);
    await->owes_turn = owes_turn;
    PyObject_GC_Track(await);
    return &await->head;
  });
}

PyObject* resume_await(PyObject* self) {
  auto& [head, future, owes_turn] = *reinterpret_cast<Await*>(self);
  if (std::exchange(owes_turn, false)) Py_RETURN_NONE;
  const nb::object done = nb::steal(PyObject_CallOneArg(parts.done, future));
  if (!done) return nullptr;
  if (done.ptr() == Py_False)
    return set(parts.blocking, future, Py_True) ? Py_NewRef(future) : nullptr;
  const nb::object result = nb::steal(PyObject_CallOneArg(parts.result, future));
  if (!result || result.is_none()) return nullptr;
  // Built here, since a tuple would be taken for the exception's arguments.
  const nb::object stop = nb::steal(PyObject_CallOneArg(PyExc_StopIteration, result.ptr()));
  if (stop) PyErr_SetObject(PyExc_StopIteration, stop.ptr());
  return nullptr;
}

// `send`, `throw` and `close` are those of asyncio's own iterator.
PyObject* get_from_await(PyObject* self, PyObject* name) {
  if (PyObject* const own = PyObject_GenericGetAttr(self, name)) return own;
  PyErr_Clear();
  const nb::object theirs = nb::steal(PyObject_GetIter(reinterpret_cast<Await*>(self)->future));
  return theirs ? PyObject_GetAttr(theirs.ptr(), name) : nullptr;
}

int traverse_await(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Await::type);
  Py_VISIT(reinterpret_cast<Await*>(self)->future);
  return 0;
}

void free_await(PyObject* self) {
  PyObject_GC_UnTrack(self);
  Py_DECREF(reinterpret_cast<Await*>(self)->future);
  PyObject_GC_Del(self);
  Py_DECREF(Await::type);
}

}  // namespace

FutureMaker::FutureMaker(nb::object new_future, nb::object loop, bool may_cut_short)
    : new_future_(std::move(new_future)),
      loop_(std::move(loop)),
      knows_layout_(may_cut_short && has_known_layout(call(new_future_), loop_)) {}

nb::object FutureMaker::make(nb::handle ticket) const {
  static const nb::handle kTicket = intern("_ticket");
  if (!knows_layout_) {
    const nb::object future = call(new_future_);
    future.attr(kTicket) = ticket;
    return future;
  }
  auto* const type = reinterpret_cast<PyTypeObject*>(new_future_.ptr());
  const nb::object future = nb::steal(type->tp_alloc(type, 0));
  if (!future || !set(parts.ticket, future.ptr(), ticket.ptr())) throw nb::python_error();
  AsyncioFuture::of(future).loop = loop_.inc_ref().ptr();
  return future;
}

void define_futures(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                {Py_tp_iternext, reinterpret_cast<void*>(resume_await)},
                                {Py_tp_getattro, reinterpret_cast<void*>(get_from_await)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse_await)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(free_await)},
                                {}};
  static PyType_Spec spec{"aiogpu._pump._native.Await", sizeof(Await), 0,
                          Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  Await::type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!Await::type) throw nb::python_error();

  // A method in its place would cost a lookup and a call at every `await`.
  module.def("await_natively", [](nb::type_object future_type) {
    const auto find = [&](const char* name) {
      return nb::getattr(future_type, name).release().ptr();
    };
    parts = {find("done"), find("result"), find("_ticket"), find("_asyncio_future_blocking")};
    if (PyBool_Check(parts.blocking)) return;  // futures are in Python, as with nest_asyncio
    reinterpret_cast<PyTypeObject*>(future_type.ptr())->tp_as_async->am_await = begin_await;
  });
}

}  // namespace aiogpu
