#include "frontend.hpp"

#include <utility>

namespace aiogpu {
namespace {

constexpr std::size_t kLongRun = 128;  // of launches, since the news was last read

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
  if (++launches_since_news_ >= kLongRun) resolve_early();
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
