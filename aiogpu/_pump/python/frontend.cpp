#include "frontend.hpp"

#include <utility>

#include "../core/pacing.hpp"

namespace aiogpu {
namespace {

// Bounds how long one wake holds the loop.
constexpr std::size_t kNoticesPerWake = 512;
// Going to sleep and being woken costs the loop about 15 us, which matters only to short work
// with little else in flight.
constexpr Nanoseconds kPeekMargin = 25 * kMicrosecond;
constexpr Nanoseconds kLongestPeek = 80 * kMicrosecond;
constexpr std::size_t kMaxPlacesToPeek = 32;

nb::object call(nb::handle function) {
  PyObject* result = PyObject_CallNoArgs(function.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

bool read_priority(nb::handle name, Priority& priority) {
  static PyObject* const kNames[] = {intern("high"), intern("normal"), intern("low")};
  const auto found = std::find(std::begin(kNames), std::end(kNames), name.ptr());
  priority = static_cast<Priority>(found - kNames);
  return found != std::end(kNames);
}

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

}  // namespace

Frontend::Frontend(const PumpOptions& options, std::size_t max_pending, std::size_t trace_capacity,
                   nb::object new_future, nb::object running_loop)
    : ledger(std::make_shared<Ledger>(Ledger{std::make_shared<Pump>(options)})),
      statistics(trace_capacity),
      max_pending_(max_pending),
      new_future_(std::move(new_future)),
      running_loop_(std::move(running_loop)),
      loop_(call(running_loop_)) {}

void Frontend::start(std::shared_ptr<Resources> resources, nb::object device_key,
                     nb::object caller_streams, nb::object schedule_peek) {
  device_key_ = std::move(device_key);
  caller_streams_ = std::move(caller_streams);
  if (!schedule_peek.is_none()) schedule_peek_ = std::move(schedule_peek);
  pump().start(std::move(resources));
}

nb::object Frontend::launch(nb::handle kernel, nb::handle args, nb::handle size, nb::handle grid,
                            nb::handle block, nb::handle shared, nb::handle priority) {
  if (!fast_path || ledger->inherited() || ledger->places >= max_pending_ ||
      !call(running_loop_).is(loop_)) {
    return nb::none();
  }
  const nb::object found = find_plan(kernel, device_key_);
  if (!found) return nb::none();
  // Before anything is written to `submission_`: Python code could launch in its turn.
  const nb::object foreign = call(caller_streams_);

  Plan& plan = *nb::inst_ptr<Plan>(found);
  submission_.work.clear();
  submission_.work.label = plan.kernel.label;
  if (!read_priority(priority, submission_.priority) ||
      !plan.bind(submission_.work, args, {size, grid, block, shared}, true)) {
    return nb::none();
  }
  submission_.held = false;
  submission_.lease = {};
  submission_.failure = {};
  submission_.needs.clear();
  read_foreign(foreign);
  return enqueue(args, found);
}

nb::object Frontend::submit(Work& work, nb::handle keep, int priority, nb::handle needs,
                            nb::handle foreign, bool held, const Ticket* lease) {
  std::swap(submission_.work, work);
  submission_.priority = static_cast<Priority>(priority);
  submission_.held = held;
  submission_.lease = lease ? lease->ref : Ref{};
  submission_.failure = {};
  submission_.needs.clear();
  for (nb::handle need : needs) add_need(nb::cast<const Ticket&>(need));
  read_foreign(foreign);
  return enqueue(keep, {});
}

void Frontend::add_need(const Ticket& ticket) {
  if (!ticket.reaped()) {
    submission_.needs.push_back(ticket.ref);
  } else if (ticket.outcome.state != State::kFinished || ticket.incomplete) {
    const bool failed = ticket.failure && ticket.failure.cause != Cause::kDependencyDropped;
    submission_.failure = {failed ? Cause::kDependencyFailed : Cause::kDependencyDropped,
                           ticket.failure.status, ticket.label};
  }
}

// Each entry is (handle, is_event, owner).
void Frontend::read_foreign(nb::handle foreign) {
  submission_.foreign.clear();
  for (nb::handle entry : nb::borrow<nb::tuple>(foreign)) {
    void* handle = PyLong_AsVoidPtr(PyTuple_GET_ITEM(entry.ptr(), 0));
    submission_.foreign.push_back({handle, PyTuple_GET_ITEM(entry.ptr(), 1) == Py_True});
    const nb::handle owner = PyTuple_GET_ITEM(entry.ptr(), 2);
    if (!owner.is_none()) foreign_owners_.try_emplace(handle, nb::borrow(owner));
  }
}

nb::object Frontend::enqueue(nb::handle keep, nb::handle plan) {
  static PyObject* const kTicket = intern("_ticket");
  Nanoseconds expected = kUnknownDuration;
  if (schedule_peek_ && !peek_patience_ && ledger->places == 0 && !submission_.held &&
      submission_.work.fits_slot() && !submission_.work.borrows_stream) {
    expected = 0;
    for (const Command& command : submission_.work.commands) expected += expected_duration(command);
  }

  const nb::object handle = nb::inst_alloc(nb::type<Ticket>());
  Ticket& ticket = *new (nb::inst_ptr<Ticket>(handle)) Ticket;
  nb::inst_mark_ready(handle);
  ticket.ledger = ledger;
  ticket.label = submission_.work.label;
  ticket.keep = nb::borrow(keep);
  ticket.plan = nb::borrow(plan);
  ticket.self = handle.inc_ref().ptr();
  ticket.has_place = true;
  ++ledger->places;
  ticket.older = std::exchange(newest_, &ticket);
  (ticket.older ? ticket.older->newer : oldest_) = &ticket;
  submission_.client = &ticket;
  // First, so that the device works while we make the future.
  ticket.ref =
      pump().with_scheduler([&](Scheduler& scheduler) { return scheduler.submit(submission_); });

  ticket.future = call(new_future_);
  if (PyObject_SetAttr(ticket.future.ptr(), kTicket, handle.ptr())) throw nb::python_error();
  if (expected < kLongestPeek) {
    peek_patience_ = std::min(expected + kPeekMargin, kLongestPeek);
    call(schedule_peek_);
  }
  return ticket.future;
}

void Frontend::amend(Ticket& ticket, Work& work) {
  if (ticket.reaped()) return;
  pump().with_scheduler([&](Scheduler& scheduler) { scheduler.amend(ticket.ref, work); });
}

void Frontend::resume(Ticket& ticket, Verdict verdict, Address scratch, nb::handle foreign) {
  if (ticket.reaped()) return;
  read_foreign(foreign);
  pump().with_scheduler([&](Scheduler& scheduler) {
    scheduler.resume(ticket.ref, verdict, scratch, submission_.foreign);
  });
}

void Frontend::peek() {
  peek_paid_off_ = false;
  if (ledger->places == 0 || ledger->places > kMaxPlacesToPeek) return;
  const nb::gil_scoped_release unlocked;
  peek_paid_off_ = pump().peek(peek_patience_);
}

bool Frontend::should_peek_again() {
  if (std::exchange(peek_paid_off_, false) && ledger->places > 0) return true;
  peek_patience_ = 0;
  return false;
}

nb::object Frontend::collect() {
  std::vector<Notice> notices = std::move(notices_);
  const bool halted = pump().take_notices(notices, kNoticesPerWake);
  nb::list events, orphans;
  std::vector<Ticket*> settled;
  settled.reserve(notices.size());
  for (const auto& [kind, operation] : notices) {
    Ticket& ticket = *static_cast<Ticket*>(operation->client);
    if (kind == Notice::kSettled) {
      ticket.outcome = Progress::of(*operation);
      ticket.failure = operation->failure;
      ticket.incomplete = operation->incomplete;
      ticket.abandoned = operation->abandoned;
      statistics.add(*operation, ticket);
      settled.push_back(&ticket);
    } else if (kind == Notice::kGranted) {
      const auto stream = reinterpret_cast<Address>(operation->run.stream);
      events.append(nb::make_tuple("granted", nb::handle(ticket.self), stream));
    } else {
      events.append(nb::make_tuple("overdue", nb::handle(ticket.self), nb::none()));
    }
  }
  notices_ = std::move(notices);

  if (!settled.empty()) {
    pump().with_scheduler([&](Scheduler& scheduler) {
      for (Ticket* ticket : settled) scheduler.reap(*ticket->ref.operation);
    });
  }
  // Every ticket is marked before any Python runs, since that could ask about any of them.
  std::vector<nb::object> handles;
  handles.reserve(settled.size());
  for (Ticket* ticket : settled) {
    handles.push_back(nb::steal(std::exchange(ticket->self, nullptr)));
    (ticket->older ? ticket->older->newer : oldest_) = ticket->newer;
    (ticket->newer ? ticket->newer->older : newest_) = ticket->older;
    if (std::exchange(ticket->has_place, false)) --ledger->places;
  }
  for (Ticket* ticket : settled) deliver(*ticket, events, orphans);
  if (!foreign_owners_.empty() && !halted) release_foreign(orphans);
  if (!halted && events.size() == 0 && orphans.size() == 0) return nb::none();
  return nb::make_tuple(events, orphans, halted);
}

void Frontend::deliver(Ticket& ticket, nb::list& events, nb::list& orphans) {
  static PyObject* const kSetResult = intern("set_result");
  const nb::object future = std::move(ticket.future);
  const bool plain =
      ticket.outcome.state == State::kFinished && !ticket.cancel_requested && !ticket.listeners;
  if (future && plain) {
    const nb::object result = std::move(ticket.result);
    PyObject* none =
        PyObject_CallMethodOneArg(future.ptr(), kSetResult, result ? result.ptr() : Py_None);
    // Somebody resolved the future by hand, or its loop is closed. The others must not suffer.
    none ? Py_DECREF(none) : PyErr_Clear();
  } else if (future) {
    events.append(nb::make_tuple("settled", nb::find(ticket), future));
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

nb::list Frontend::tickets() const {
  nb::list all;
  for (const Ticket* ticket = oldest_; ticket; ticket = ticket->newer)
    all.append(nb::handle(ticket->self));
  return all;
}

// Passes over internal operations: a leased stream, for one, ends only when its user says so.
std::uint64_t Frontend::oldest_id() const {
  const Ticket* ticket = oldest_;
  while (ticket && ticket->internal) ticket = ticket->newer;
  return ticket ? ticket->ref.id : 0;
}

void Frontend::detach() {
  fast_path = false;
  pump().close_descriptor();
  new_future_ = running_loop_ = loop_ = caller_streams_ = nb::none();
  schedule_peek_.reset();
}

}  // namespace aiogpu
