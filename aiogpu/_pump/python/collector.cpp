#include "collector.hpp"

#include <utility>

#include "futures.hpp"

namespace aiogpu {
namespace {

// Bounds how long one wake holds the loop.
constexpr std::size_t kMessagesPerWake = 512;
constexpr std::size_t kLongRun = 128;  // of launches, since messages were last collected

// Dropping the last reference to device memory can block, so Python decides where that happens.
void find_last_references(PyObject* object, nb::list& last_references) {
  if (!object || Py_REFCNT(object) > 1 || PyLong_CheckExact(object) || PyFloat_CheckExact(object)) {
    return;
  }
  if (PyCell_Check(object)) return find_last_references(PyCell_GET(object), last_references);
  if (PyMethod_Check(object)) {
    find_last_references(PyMethod_GET_FUNCTION(object), last_references);
    return find_last_references(PyMethod_GET_SELF(object), last_references);
  }
  if (PyFunction_Check(object)) {
    const auto& function = *reinterpret_cast<PyFunctionObject*>(object);
    for (PyObject* part : {function.func_closure, function.func_defaults, function.func_kwdefaults,
                           function.func_dict, function.func_globals}) {
      find_last_references(part, last_references);
    }
    return;
  }
  if (!PyTuple_Check(object) && !PyList_CheckExact(object))
    return last_references.append(nb::handle(object));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    find_last_references(PySequence_Fast_GET_ITEM(object, i), last_references);
  }
}

// Whether resolving its future is all there is to do.
bool simply_finished(const Ticket& ticket) {
  return ticket.outcome.state == State::kFinished && !ticket.cancel_requested && !ticket.listeners;
}

// Left until now so that submitting is quick, and a cancelled request is spared it.
void build_result(Ticket& ticket) {
  const nb::object build = std::move(ticket.build_result);
  if (!build || !ticket.sound() || ticket.cancel_requested) return;
  try {
    ticket.result = build(ticket.result);
  } catch (const nb::python_error& error) {
    ticket.error = nb::borrow(error.value());
    ticket.failure = {Cause::kClient};
    ticket.outcome.state = State::kFailed;
  }
}

bool needs_no_python(const Message& item) {
  if (item.kind != Notification::kSettled) return false;  // and the pump may be writing the record
  const auto& ticket = static_cast<const Ticket&>(*item.record);
  return ticket.future && ticket.counted && ticket.sound() && simply_finished(ticket) &&
         !AsyncioFuture::of(ticket.future).has_callbacks();
}

}  // namespace

void Collector::on_wake() {
  outbox().clear_descriptor();
  collect_with_callbacks();
  run_callbacks();
}

void Collector::note_launch() {
  if (runs_callbacks_ && ++launches_since_collect_ >= kLongRun) resolve_early();
}

void Collector::run_callbacks() {
  try {
    callbacks_.run(nb::object(loop_));
  } catch (const nb::python_error&) {
    outbox().wake();  // so that the rest is done in the loop's next turn
    throw;
  }
}

void Collector::collect(bool take_callbacks) {
  const nb::object on_collected = on_collected_;
  if (!on_collected) return;
  try {
    const bool halted = take_messages(take_callbacks);
    if (!external_owners_.empty() && !halted) release_external();
    if (halted || shared_.pending.watched || for_python_.size() + last_references_.size() > 0) {
      on_collected(for_python_, last_references_, halted);
      last_references_ = nb::list();
    }
  } catch (const nb::python_error&) {
    outbox().wake();  // likewise
    throw;
  }
}

// Returns whether the pump has halted.
bool Collector::take_messages(bool take_callbacks) {
  launches_since_collect_ = 0;
  ++round_;
  shared_.pending.count -= std::exchange(resolved_early_, 0);
  std::vector<Message> messages = std::move(messages_);
  const bool halted = outbox().take(messages, kMessagesPerWake);
  for (const Message& item : messages) prefetch_to_write(item.record);

  // Every ticket is marked before any Python runs, since that could ask about any of them.
  bool must_reap = false;
  for (const auto& [kind, record, stream] : messages) {
    if (kind != Notification::kSettled) continue;
    auto& ticket = static_cast<Ticket&>(*record);
    shared_.pending.remove(ticket);
    ticket.uncount();
    must_reap |= !record->sound();
  }
  if (must_reap) {
    shared_.pump->with_scheduler([&](Scheduler& scheduler) {
      for (const auto& [kind, record, stream] : messages) {
        if (kind == Notification::kSettled && !record->sound())
          scheduler.reap(*record->ref.operation);
      }
    });
  }

  for (const auto& [kind, record, stream] : messages) {
    auto& ticket = static_cast<Ticket&>(*record);
    if (kind == Notification::kSettled) {
      deliver(ticket, take_callbacks);
    } else if (kind == Notification::kBatchGranted) {
      for_python_.append(nb::make_tuple("batch", nb::handle(ticket.object), ticket.on_grant));
    } else {
      for_python_.append(nb::make_tuple(kind == Notification::kGranted ? "granted" : "overdue",
                                        nb::handle(ticket.object),
                                        reinterpret_cast<Address>(stream)));
    }
  }
  messages_ = std::move(messages);
  return halted;
}

// A future that is done before anyone waits for it spares asyncio a callback. Whatever needs
// Python is left to `collect`.
void Collector::resolve_early() {
  launches_since_collect_ = 0;
  ++round_;
  std::vector<Message> messages = std::move(messages_);
  outbox().take_while(messages, kMessagesPerWake, needs_no_python);
  // They count until `collect`, so that a producer that waits for room still yields to the loop.
  resolved_early_ += messages.size();
  const std::size_t known = for_python_.size();
  for (const Message& item : messages) {
    auto& ticket = static_cast<Ticket&>(*item.record);
    ticket.counted = false;
    shared_.pending.remove(ticket);
  }
  for (const Message& item : messages) deliver(static_cast<Ticket&>(*item.record), false);
  if (for_python_.size() > known) outbox().wake();
  messages_ = std::move(messages);
}

// Whether its function's state has changed since it was submitted. Looking may run Python.
bool Collector::is_outdated(Ticket& ticket) {
  const bool has_answer = ticket.sound() || ticket.failure.cause == Cause::kClient;
  if (!ticket.stamp.sentry || !has_answer || ticket.cancel_requested) return false;
  try {
    return ticket.stamp.is_outdated(round_);
  } catch (const nb::python_error& error) {
    for_python_.append(nb::make_tuple("raised", nb::handle(ticket.object), error.value()));
    return true;
  }
}

void Collector::deliver(Ticket& ticket, bool take_callbacks) {
  static PyObject* const kSetResult = intern("set_result");
  shared_.versions.settle(ticket);
  build_result(ticket);
  const nb::object future = std::move(ticket.future);
  if (future && is_outdated(ticket)) {
    const nb::object repeat = nb::inst_ptr<Sentry>(ticket.stamp.sentry)->on_outdated;
    const nb::object outdated = ticket.stamp.describe(shared_.writes);
    for_python_.append(
        nb::make_tuple("outdated", nb::handle(ticket.object),
                       nb::make_tuple(future, repeat, ticket.plan, ticket.keep, outdated)));
  } else if (future && simply_finished(ticket)) {
    const nb::object result = std::move(ticket.result);
    if (take_callbacks) callbacks_.take_from(future, ticket.plan.ptr());
    if (!nb::steal(
            PyObject_CallMethodOneArg(future.ptr(), kSetResult, result ? result.ptr() : Py_None))) {
      const nb::python_error error;
      for_python_.append(nb::make_tuple("raised", nb::handle(ticket.object), error.value()));
    }
  } else if (future) {
    for_python_.append(nb::make_tuple("settled", nb::handle(ticket.object), future));
  }
  ticket.on_grant.reset();
  ticket.spin.reset();
  ticket.stamp.clear();
  if (ticket.abandoned) {
    // The device may still be using this memory and this code, so they are leaked.
    ticket.keep.release();
    ticket.plan.release();
    ticket.result.release();
    ticket.host_arguments.release();
  }
  if (ticket.host_arguments) shared_.lender.take_back(std::move(ticket.host_arguments));
  const nb::object keep = std::move(ticket.keep);
  find_last_references(keep.ptr(), last_references_);
  ticket.plan.reset();
  Py_DECREF(ticket.object);
}

void Collector::keep_external(void* handle, nb::handle owner) {
  external_owners_.try_emplace(handle, nb::borrow(owner));
}

void Collector::release_external() {
  std::vector<void*> unused;
  shared_.pump->with_scheduler([&](Scheduler& scheduler) {
    for (const auto& [handle, owner] : external_owners_) {
      if (!scheduler.uses_external(handle)) unused.push_back(handle);
    }
  });
  for (void* handle : unused) {
    find_last_references(external_owners_.extract(handle).mapped().ptr(), last_references_);
  }
}

void Collector::detach() {
  outbox().close_descriptor();
  on_collected_.reset();
  callbacks_.hand_to(std::exchange(loop_, {}));
}

void define_collector(nb::module_& module) {
  nb::class_<Collector>(module, "Collector")
      .def("on_wake", &Collector::on_wake)
      .def("collect", [](Collector& self) { self.collect(); })
      .def_prop_ro("descriptor", [](Collector& self) { return self.outbox().descriptor(); });
}

}  // namespace aiogpu
