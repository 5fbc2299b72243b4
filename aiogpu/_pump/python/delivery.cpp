// The frontend's way back: turning the pump's news into resolved futures.
#include <utility>

#include "frontend.hpp"

namespace aiogpu {
namespace {

// Bounds how long one wake holds the loop.
constexpr std::size_t kNewsPerWake = 512;

// Dropping the last reference to device memory can block, so Python decides where that happens.
void find_orphans(PyObject* object, nb::list& orphans) {
  if (!object || Py_REFCNT(object) > 1 || PyLong_CheckExact(object) || PyFloat_CheckExact(object)) {
    return;
  }
  if (!PyTuple_Check(object) && !PyList_CheckExact(object))
    return orphans.append(nb::handle(object));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    find_orphans(PySequence_Fast_GET_ITEM(object, i), orphans);
  }
}

// Whether resolving its future is all there is to do.
bool simply_finished(const Ticket& ticket) {
  return ticket.outcome.state == State::kFinished && !ticket.cancel_requested && !ticket.listeners;
}

bool needs_no_python(const News& item) {
  static PyObject* const kCallbacks = intern("_callbacks");
  if (item.kind != Notice::kSettled) return false;  // and the pump may be writing the receipt
  const auto& ticket = static_cast<const Ticket&>(*item.receipt);
  // Only asyncio's native future says None here, and only while nobody waits for it.
  return ticket.future && ticket.has_place && ticket.sound() && simply_finished(ticket) &&
         attribute(ticket.future, kCallbacks).ptr() == Py_None;
}

}  // namespace

nb::object Frontend::collect() {
  launches_since_news_ = 0;
  ledger->places -= std::exchange(early_places_, 0);
  std::vector<News> news = std::move(news_);
  const bool halted = pump().outbox.take(news, kNewsPerWake);
  for (const News& item : news) prefetch_to_write(item.receipt);

  // Every ticket is marked before any Python runs, since that could ask about any of them.
  bool must_reap = false;
  for (const auto& [kind, receipt, stream] : news) {
    if (kind != Notice::kSettled) continue;
    strike_off(static_cast<Ticket&>(*receipt));
    must_reap |= !receipt->sound();
  }
  if (must_reap) {
    pump().with_scheduler([&](Scheduler& scheduler) {
      for (const auto& [kind, receipt, stream] : news) {
        if (kind == Notice::kSettled && !receipt->sound()) scheduler.reap(*receipt->ref.operation);
      }
    });
  }

  nb::list events, orphans = std::exchange(early_orphans_, nb::list());
  for (const auto& [kind, receipt, stream] : news) {
    auto& ticket = static_cast<Ticket&>(*receipt);
    if (kind == Notice::kSettled) {
      deliver(ticket, events, orphans);
    } else {
      events.append(nb::make_tuple(kind == Notice::kGranted ? "granted" : "overdue",
                                   nb::handle(ticket.object), reinterpret_cast<Address>(stream)));
    }
  }
  news_ = std::move(news);
  if (!foreign_owners_.empty() && !halted) release_foreign(orphans);
  if (!halted && events.size() == 0 && orphans.size() == 0) return nb::none();
  return nb::make_tuple(events, orphans, halted);
}

void Frontend::resolve_early() {
  launches_since_news_ = 0;
  std::vector<News> news = std::move(news_);
  pump().outbox.take_while(news, kNewsPerWake, needs_no_python);
  for (const News& item : news) strike_off(static_cast<Ticket&>(*item.receipt));
  // Kept until `collect`, so that a producer that waits for room still has to yield to the loop.
  ledger->places += news.size();
  early_places_ += news.size();
  nb::list no_events;
  for (const News& item : news)
    deliver(static_cast<Ticket&>(*item.receipt), no_events, early_orphans_);
  news_ = std::move(news);
}

void Frontend::strike_off(Ticket& ticket) {
  ticket.reaped = true;
  (ticket.older ? ticket.older->newer : oldest_) = ticket.newer;
  (ticket.newer ? ticket.newer->older : newest_) = ticket.older;
  ticket.give_back_place();
}

void Frontend::deliver(Ticket& ticket, nb::list& events, nb::list& orphans) {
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
  find_orphans(keep.ptr(), orphans);
  ticket.plan.reset();
  Py_DECREF(ticket.object);
}

void Frontend::release_foreign(nb::list& orphans) {
  std::vector<void*> unused;
  pump().with_scheduler([&](Scheduler& scheduler) {
    for (const auto& [handle, owner] : foreign_owners_) {
      if (!scheduler.uses_foreign(handle)) unused.push_back(handle);
    }
  });
  for (void* handle : unused) {
    find_orphans(foreign_owners_.extract(handle).mapped().ptr(), orphans);
  }
}

}  // namespace aiogpu
