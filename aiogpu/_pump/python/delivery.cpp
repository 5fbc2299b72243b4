// The frontend's way back: turning the pump's messages into resolved futures.
#include <utility>

#include "frontend.hpp"

namespace aiogpu {
namespace {

// Bounds how long one wake holds the loop.
constexpr std::size_t kMessagesPerWake = 512;

// Dropping the last reference to device memory can block, so Python decides where that happens.
void find_last_references(PyObject* object, nb::list& last_references) {
  if (!object || Py_REFCNT(object) > 1 || PyLong_CheckExact(object) || PyFloat_CheckExact(object)) {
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

bool needs_no_python(const Message& item) {
  static PyObject* const kCallbacks = intern("_callbacks");
  if (item.kind != Notification::kSettled) return false;  // and the pump may be writing the record
  const auto& ticket = static_cast<const Ticket&>(*item.record);
  // Only asyncio's native future says None here, and only while nobody waits for it.
  return ticket.future && ticket.counted && ticket.sound() && simply_finished(ticket) &&
         attribute(ticket.future, kCallbacks).ptr() == Py_None;
}

}  // namespace

nb::object Frontend::collect() {
  launches_since_collect_ = 0;
  shared->pending -= std::exchange(early_pending_, 0);
  std::vector<Message> messages = std::move(messages_);
  const bool halted = pump().outbox.take(messages, kMessagesPerWake);
  for (const Message& item : messages) prefetch_to_write(item.record);

  // Every ticket is marked before any Python runs, since that could ask about any of them.
  bool must_reap = false;
  for (const auto& [kind, record, stream] : messages) {
    if (kind != Notification::kSettled) continue;
    unlink(static_cast<Ticket&>(*record));
    must_reap |= !record->sound();
  }
  if (must_reap) {
    pump().with_scheduler([&](Scheduler& scheduler) {
      for (const auto& [kind, record, stream] : messages) {
        if (kind == Notification::kSettled && !record->sound())
          scheduler.reap(*record->ref.operation);
      }
    });
  }

  nb::list events, last_references = std::exchange(early_references_, nb::list());
  for (const auto& [kind, record, stream] : messages) {
    auto& ticket = static_cast<Ticket&>(*record);
    if (kind == Notification::kSettled) {
      deliver(ticket, events, last_references);
    } else {
      events.append(nb::make_tuple(kind == Notification::kGranted ? "granted" : "overdue",
                                   nb::handle(ticket.object), reinterpret_cast<Address>(stream)));
    }
  }
  messages_ = std::move(messages);
  if (!external_owners_.empty() && !halted) release_external(last_references);
  if (!halted && events.size() == 0 && last_references.size() == 0) return nb::none();
  return nb::make_tuple(events, last_references, halted);
}

void Frontend::resolve_early() {
  launches_since_collect_ = 0;
  std::vector<Message> messages = std::move(messages_);
  pump().outbox.take_while(messages, kMessagesPerWake, needs_no_python);
  for (const Message& item : messages) unlink(static_cast<Ticket&>(*item.record));
  // Kept until `collect`, so that a producer that waits for room still has to yield to the loop.
  shared->pending += messages.size();
  early_pending_ += messages.size();
  nb::list no_events;
  for (const Message& item : messages)
    deliver(static_cast<Ticket&>(*item.record), no_events, early_references_);
  messages_ = std::move(messages);
}

void Frontend::unlink(Ticket& ticket) {
  ticket.reaped = true;
  (ticket.older ? ticket.older->newer : oldest_) = ticket.newer;
  (ticket.newer ? ticket.newer->older : newest_) = ticket.older;
  ticket.uncount();
}

void Frontend::deliver(Ticket& ticket, nb::list& events, nb::list& last_references) {
  static PyObject* const kSetResult = intern("set_result");
  const nb::object future = std::move(ticket.future);
  if (future && simply_finished(ticket)) {
    const nb::object result = std::move(ticket.result);
    PyObject* none =
        PyObject_CallMethodOneArg(future.ptr(), kSetResult, result ? result.ptr() : Py_None);
    if (none) {
      Py_DECREF(none);
    } else if (PyErr_ExceptionMatches(PyExc_Exception)) {
      // Somebody resolved the future by hand, or its loop is closed. The others must not suffer.
      PyErr_Clear();
    } else {  // from a signal handler
      const nb::python_error error;
      events.append(nb::make_tuple("interrupted", nb::handle(ticket.object), error.value()));
    }
  } else if (future) {
    events.append(nb::make_tuple("settled", nb::handle(ticket.object), future));
  }
  ticket.on_grant.reset();
  if (ticket.abandoned) {
    // The device may still be using this memory and this code, so they are leaked.
    ticket.keep.release();
    ticket.plan.release();
    ticket.result.release();
  }
  const nb::object keep = std::move(ticket.keep);
  find_last_references(keep.ptr(), last_references);
  ticket.plan.reset();
  Py_DECREF(ticket.object);
}

void Frontend::release_external(nb::list& last_references) {
  std::vector<void*> unused;
  pump().with_scheduler([&](Scheduler& scheduler) {
    for (const auto& [handle, owner] : external_owners_) {
      if (!scheduler.uses_external(handle)) unused.push_back(handle);
    }
  });
  for (void* handle : unused) {
    find_last_references(external_owners_.extract(handle).mapped().ptr(), last_references);
  }
}

}  // namespace aiogpu
