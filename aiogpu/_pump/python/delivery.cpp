// The frontend's way back: turning the pump's messages into resolved futures.
#include <optional>
#include <utility>

#include "frontend.hpp"

namespace aiogpu {
namespace {

// Bounds how long one wake holds the loop.
constexpr std::size_t kMessagesPerWake = 512;
// Fewer futures than this are no faster with their callbacks in a batch.
constexpr std::size_t kFewestInBatch = 4;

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
  if (item.kind != Notification::kSettled) return false;  // and the pump may be writing the record
  const auto& ticket = static_cast<const Ticket&>(*item.record);
  return ticket.future && ticket.counted && ticket.sound() && simply_finished(ticket) &&
         callbacks_of(ticket.future).ptr() == Py_None;
}

}  // namespace

void Frontend::on_wake() {
  pump().outbox.clear_descriptor();
  collect();
}

void Frontend::collect() {
  const nb::object on_collected = on_collected_;
  if (on_collected.is_none()) return;  // detached
  try {
    const bool halted = take_messages();
    if (!external_owners_.empty() && !halted) release_external();
    on_collected(for_python_, last_references_, halted);
    if (last_references_.size() > 0) last_references_ = nb::list();
  } catch (const nb::python_error&) {
    pump().outbox.wake();  // so that the rest is done in the loop's next turn
    throw;
  }
}

// Returns whether the pump has halted.
bool Frontend::take_messages() {
  const bool on_loop = call(running_loop_).is(loop_);
  launches_since_collect_ = 0;
  shared->pending -= std::exchange(resolved_early_, 0);
  std::vector<Message> messages = std::move(messages_);
  const bool halted = pump().outbox.take(messages, kMessagesPerWake);
  for (const Message& item : messages) prefetch_to_write(item.record);

  // Every ticket is marked before any Python runs, since that could ask about any of them.
  bool must_reap = false;
  for (const auto& [kind, record, stream] : messages) {
    if (kind != Notification::kSettled) continue;
    unlink(static_cast<Ticket&>(*record));
    static_cast<Ticket&>(*record).uncount();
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

  std::optional<CallbackBatch> batch;
  if (on_loop && messages.size() >= kFewestInBatch) batch.emplace(loop_, shared);
  for (const auto& [kind, record, stream] : messages) {
    auto& ticket = static_cast<Ticket&>(*record);
    if (kind == Notification::kSettled) {
      deliver(ticket, batch ? &*batch : nullptr);
    } else {
      for_python_.append(nb::make_tuple(kind == Notification::kGranted ? "granted" : "overdue",
                                        nb::handle(ticket.object),
                                        reinterpret_cast<Address>(stream)));
    }
  }
  if (!messages.empty()) spin_policy_.note_completions();
  messages_ = std::move(messages);
  if (batch) std::move(*batch).schedule();
  return halted;
}

// A future that is done before anyone waits for it spares asyncio a callback. Whatever needs
// Python is left to `collect`.
void Frontend::resolve_early() {
  launches_since_collect_ = 0;
  std::vector<Message> messages = std::move(messages_);
  pump().outbox.take_while(messages, kMessagesPerWake, needs_no_python);
  // They count until `collect`, so that a producer that waits for room still yields to the loop.
  resolved_early_ += messages.size();
  for (const Message& item : messages) {
    auto& ticket = static_cast<Ticket&>(*item.record);
    ticket.counted = false;
    unlink(ticket);
  }
  for (const Message& item : messages) deliver(static_cast<Ticket&>(*item.record), nullptr);
  messages_ = std::move(messages);
}

void Frontend::unlink(Ticket& ticket) {
  ticket.reaped = true;
  (ticket.older ? ticket.older->newer : oldest_) = ticket.newer;
  (ticket.newer ? ticket.newer->older : newest_) = ticket.older;
}

void Frontend::deliver(Ticket& ticket, CallbackBatch* batch) {
  static PyObject* const kSetResult = intern("set_result");
  const nb::object future = std::move(ticket.future);
  if (future && simply_finished(ticket)) {
    const nb::object result = std::move(ticket.result);
    if (batch) batch->take_from(future);
    if (!nb::steal(
            PyObject_CallMethodOneArg(future.ptr(), kSetResult, result ? result.ptr() : Py_None))) {
      const nb::python_error error;
      for_python_.append(nb::make_tuple("raised", nb::handle(ticket.object), error.value()));
    }
  } else if (future) {
    for_python_.append(nb::make_tuple("settled", nb::handle(ticket.object), future));
  }
  ticket.on_grant.reset();
  if (ticket.abandoned) {
    // The device may still be using this memory and this code, so they are leaked.
    ticket.keep.release();
    ticket.plan.release();
    ticket.result.release();
  }
  const nb::object keep = std::move(ticket.keep);
  find_last_references(keep.ptr(), last_references_);
  ticket.plan.reset();
  Py_DECREF(ticket.object);
}

void Frontend::release_external() {
  std::vector<void*> unused;
  pump().with_scheduler([&](Scheduler& scheduler) {
    for (const auto& [handle, owner] : external_owners_) {
      if (!scheduler.uses_external(handle)) unused.push_back(handle);
    }
  });
  for (void* handle : unused) {
    find_last_references(external_owners_.extract(handle).mapped().ptr(), last_references_);
  }
}

}  // namespace aiogpu
