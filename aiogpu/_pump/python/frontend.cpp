#include "frontend.hpp"

#include <utility>

namespace aiogpu {
namespace {

// Bounds how long one wake holds the loop.
constexpr std::size_t kNewsPerWake = 512;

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

Frontend::Frontend(const PumpOptions& options, std::size_t max_pending, nb::object new_future,
                   nb::object running_loop)
    : ledger(std::make_shared<Ledger>(Ledger{std::make_shared<Pump>(options)})),
      max_pending_(max_pending),
      new_future_(std::move(new_future)),
      running_loop_(std::move(running_loop)),
      loop_(call(running_loop_)) {}

void Frontend::start(std::shared_ptr<StreamStock> streams, nb::object device_key,
                     nb::object caller_streams) {
  device_key_ = std::move(device_key);
  caller_streams_ = std::move(caller_streams);
  pump().start(std::move(streams));
}

void Frontend::allow_peeking(nb::object schedule_peek, nb::object new_brief_future,
                             nb::object hurry) {
  schedule_peek_ = std::move(schedule_peek);
  new_brief_future_ = std::move(new_brief_future);
  ledger->hurry = std::move(hurry);
}

// No Python may run between this and the post: it could launch in its turn, and take the draft.
Inbox::Letter* Frontend::draft_short_cut(nb::handle priority_name) {
  Priority priority;
  if (!fast_path || ledger->inherited() || ledger->places >= max_pending_ ||
      !read_priority(priority_name, priority) || !call(running_loop_).is(loop_)) {
    return nullptr;
  }
  const std::uint64_t look = on_default_stream_ ? pump().ask_for_look() : 0;
  const nb::object foreign = call(caller_streams_);
  Inbox::Letter& letter = pump().draft();
  letter.priority = priority;
  address(letter, foreign, look);
  return &letter;
}

nb::object Frontend::launch(nb::handle kernel, nb::handle args, nb::handle size, nb::handle grid,
                            nb::handle block, nb::handle shared, nb::handle priority) {
  const nb::object found = fast_path ? find_plan(kernel, device_key_) : nb::object();
  Inbox::Letter* letter = found ? draft_short_cut(priority) : nullptr;
  if (!letter) return nb::none();
  Plan& plan = *nb::inst_ptr<Plan>(found);
  letter->work.label = plan.kernel.label;
  if (!plan.bind(letter->work, args, {size, grid, block, shared}, true)) return nb::none();
  return post(*letter, args, found);
}

nb::object Frontend::replay(const Work& work, nb::handle keep, nb::handle priority) {
  Inbox::Letter* letter = draft_short_cut(priority);
  if (!letter) return nb::none();
  letter->work = work;
  return post(*letter, keep, {});
}

nb::object Frontend::submit(Work& work, nb::handle keep, int priority, const nb::list& needs,
                            nb::handle foreign, bool held, const Ticket* lease) {
  if (lease || needs.size() > 0) pump().flush();
  Inbox::Letter& letter = pump().draft();
  std::swap(letter.work, work);
  letter.priority = static_cast<Priority>(priority);
  letter.held = held;
  if (lease) letter.lease = lease->ref;
  for (nb::handle each : needs) {
    const auto& need = nb::cast<const Ticket&>(each);
    if (!need.reaped) {
      letter.needs.push_back(need.ref);
    } else if (!need.sound()) {
      const bool failed = need.failure && need.failure.cause != Cause::kDependencyDropped;
      letter.failure = {failed ? Cause::kDependencyFailed : Cause::kDependencyDropped,
                        need.failure.status, need.label};
    }
  }
  address(letter, foreign, 0);
  return post(letter, keep, {});
}

// The default stream goes as a request for a look at it, which is cheaper than a fence.
void Frontend::address(Inbox::Letter& letter, nb::handle foreign, std::uint64_t look) {
  auto& all = letter.foreign;
  read_foreign(foreign, all);
  const auto rest = std::remove_if(all.begin(), all.end(), [](Foreign f) { return !f.handle; });
  on_default_stream_ = rest != all.end();
  all.erase(rest, all.end());
  if (on_default_stream_) letter.look = look ? look : pump().ask_for_look();
}

// Each entry is (handle, is_event, owner).
void Frontend::read_foreign(nb::handle foreign, std::vector<Foreign>& handles) {
  for (nb::handle entry : nb::borrow<nb::tuple>(foreign)) {
    void* handle = PyLong_AsVoidPtr(PyTuple_GET_ITEM(entry.ptr(), 0));
    handles.push_back({handle, PyTuple_GET_ITEM(entry.ptr(), 1) == Py_True});
    const nb::handle owner = PyTuple_GET_ITEM(entry.ptr(), 2);
    if (!owner.is_none()) foreign_owners_.try_emplace(handle, nb::borrow(owner));
  }
}

nb::object Frontend::post(Inbox::Letter& letter, nb::handle keep, nb::handle plan) {
  static PyObject* const kTicket = intern("_ticket");
  const bool brief = schedule_peek_ && !letter.held && peeker_.expect(letter.work, ledger->places);

  const nb::object handle = nb::inst_alloc(nb::type<Ticket>());
  Ticket& ticket = *new (nb::inst_ptr<Ticket>(handle)) Ticket;
  nb::inst_mark_ready(handle);
  ticket.serial = ++serial_;
  ticket.ledger = ledger;
  ticket.label = letter.work.label;
  ticket.keep = nb::borrow(keep);
  ticket.plan = nb::borrow(plan);
  ticket.object = handle.inc_ref().ptr();
  ticket.has_place = true;
  ++ledger->places;
  ticket.older = std::exchange(newest_, &ticket);
  (ticket.older ? ticket.older->newer : oldest_) = &ticket;
  letter.client = static_cast<Receipt*>(&ticket);
  // First, so that the device works while we make the future.
  if (pump().post() && brief) peeker_.expect_after_wake();

  ticket.future = call(brief ? new_brief_future_ : new_future_);
  if (PyObject_SetAttr(ticket.future.ptr(), kTicket, handle.ptr())) throw nb::python_error();
  if (brief && peeker_.schedule()) call(schedule_peek_);
  return ticket.future;
}

void Frontend::amend(Ticket& ticket, Work& work) {
  if (ticket.reaped) return;
  pump().with_scheduler([&](Scheduler& scheduler) { scheduler.amend(ticket.ref, work); });
}

void Frontend::resume(Ticket& ticket, Verdict verdict, Address scratch, nb::handle foreign) {
  if (ticket.reaped) return;
  std::vector<Foreign> handles;
  read_foreign(foreign, handles);
  pump().with_scheduler(
      [&](Scheduler& scheduler) { scheduler.resume(ticket.ref, verdict, scratch, handles); });
  if (!schedule_peek_ || ledger->places > 1) return;
  peeker_.expect_after_wake();
  if (peeker_.schedule()) call(schedule_peek_);
}

bool Frontend::peek(bool inside_await) {
  if (ledger->places == 0 || ledger->inherited()) return false;
  const Nanoseconds deadline = peeker_.deadline(inside_await);
  if (deadline <= now()) return false;
  const nb::gil_scoped_release unlocked;
  return pump().outbox.peek(deadline);
}

nb::object Frontend::collect() {
  std::vector<News> news = std::move(news_);
  const bool halted = pump().outbox.take(news, kNewsPerWake);
  for (const News& item : news) __builtin_prefetch(item.receipt, 1);

  // Every ticket is marked before any Python runs, since that could ask about any of them.
  bool must_reap = false;
  for (const auto& [kind, receipt, stream] : news) {
    if (kind != Notice::kSettled) continue;
    auto& ticket = static_cast<Ticket&>(*receipt);
    ticket.reaped = true;
    (ticket.older ? ticket.older->newer : oldest_) = ticket.newer;
    (ticket.newer ? ticket.newer->older : newest_) = ticket.older;
    ticket.give_back_place();
    must_reap |= !ticket.sound();
  }
  if (must_reap) {
    pump().with_scheduler([&](Scheduler& scheduler) {
      for (const auto& [kind, receipt, stream] : news) {
        if (kind == Notice::kSettled && !receipt->sound()) scheduler.reap(*receipt->ref.operation);
      }
    });
  }

  nb::list events, orphans;
  for (const auto& [kind, receipt, stream] : news) {
    auto& ticket = static_cast<Ticket&>(*receipt);
    if (kind == Notice::kSettled) {
      deliver(ticket, events, orphans);
      Py_DECREF(ticket.object);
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

void Frontend::deliver(Ticket& ticket, nb::list& events, nb::list& orphans) {
  static PyObject* const kSetResult = intern("set_result");
  const nb::object future = std::move(ticket.future);
  const bool plain =
      ticket.outcome.state == State::kFinished && !ticket.cancel_requested && !ticket.listeners;
  if (future && plain) {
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
    all.append(nb::handle(ticket->object));
  return all;
}

// Passes over internal operations: a leased stream, for one, ends only when its user says so.
std::uint64_t Frontend::oldest_id() const {
  const Ticket* ticket = oldest_;
  while (ticket && ticket->internal) ticket = ticket->newer;
  return ticket ? ticket->serial : 0;
}

void Frontend::detach() {
  fast_path = false;
  pump().outbox.close_descriptor();
  new_future_ = running_loop_ = loop_ = caller_streams_ = nb::none();
  schedule_peek_.reset();
  new_brief_future_.reset();
  ledger->hurry.reset();
}

}  // namespace aiogpu
