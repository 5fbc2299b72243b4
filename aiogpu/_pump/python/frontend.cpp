#include "frontend.hpp"

#include <exception>
#include <utility>

#include "tag.hpp"

namespace aiogpu {
namespace {

bool read_priority(nb::handle name, Priority& priority) {
  static PyObject* const kNames[] = {intern("high"), intern("normal"), intern("low")};
  const auto found = std::find(std::begin(kNames), std::end(kNames), name.ptr());
  priority = static_cast<Priority>(found - kNames);
  return found != std::end(kNames);
}

}  // namespace

Frontend::Frontend(const PumpOptions& options, std::size_t max_pending, nb::object new_future,
                   nb::object running_loop, nb::object on_collected, bool runs_callbacks)
    : shared(std::make_shared<SharedState>(SharedState{std::make_shared<Pump>(options)})),
      futures(std::move(new_future), call(running_loop), runs_callbacks),
      collector(*shared, call(running_loop), std::move(on_collected), futures.knows_layout()),
      spinner(*shared, collector, options.always_spin),
      reports{*shared},
      max_pending_(max_pending),
      running_loop_(std::move(running_loop)),
      loop_(call(running_loop_)) {
  // Allocates this thread's exception state now. A first throw that finds no memory for it aborts.
  [[maybe_unused]] const volatile int in_flight = std::uncaught_exceptions();
}

void Frontend::start(std::shared_ptr<StreamStock> streams, nb::object device_key,
                     nb::object caller_streams) {
  device_key_ = std::move(device_key);
  caller_streams_ = std::move(caller_streams);
  pump().start(std::move(streams));
}

bool Frontend::admits_fast_path(nb::handle priority_name, Priority& priority) {
  if (!fast_path || shared->inherited() || shared->pending.count >= max_pending_ ||
      !read_priority(priority_name, priority) || !call(running_loop_).is(loop_)) {
    return false;
  }
  collector.note_launch();
  return true;
}

nb::object Frontend::launch(nb::handle kernel, nb::handle args, nb::handle size, nb::handle grid,
                            nb::handle block, nb::handle shared_bytes, nb::handle priority) {
  const nb::object found = fast_path ? find_plan(kernel, device_key_) : nb::object();
  if (!found) return nb::none();
  Plan& plan = *nb::inst_ptr<Plan>(found);
  nb::object keep;
  Inbox::Entry* entry = draft_fast_path(priority, [&](Work& work) {
    work.label = plan.kernel.label;
    keep = plan.bind(work, args, {size, grid, block, shared_bytes}, true);
    return keep.is_valid();
  });
  return entry ? post(*entry, keep, found) : nb::none();
}

nb::object Frontend::replay(const Work& steps, nb::handle keep, nb::handle result,
                            nb::handle priority) {
  Inbox::Entry* entry = draft_fast_path(priority, [&](Work& work) {
    work = steps;
    return true;
  });
  return entry ? post(*entry, keep, {}, result) : nb::none();
}

nb::object Frontend::submit(Work& work, nb::handle keep, int priority, const nb::list& needs,
                            nb::handle external, bool held, const Ticket* lease) {
  if (lease || needs.size() > 0) pump().flush();
  Inbox::Entry& entry = pump().draft();
  std::swap(entry.work, work);
  entry.priority = static_cast<Priority>(priority);
  entry.held = held;
  if (lease) entry.lease = lease->ref;
  for (nb::handle each : needs) {
    const auto& need = nb::cast<const Ticket&>(each);
    if (!need.reaped) {
      entry.needs.push_back(need.ref);
    } else if (!need.sound()) {
      const bool failed = need.failure && need.failure.cause != Cause::kDependencyDropped;
      entry.failure = {failed ? Cause::kDependencyFailed : Cause::kDependencyDropped,
                       need.failure.status, need.label};
    }
  }
  address(entry, external, 0);
  return post(entry, keep, {});
}

// The default stream goes as a request for a check of it, which is cheaper than a fence.
void Frontend::address(Inbox::Entry& entry, nb::handle external, std::uint64_t check) {
  auto& all = entry.external;
  read_external(external, all);
  const auto rest = std::remove_if(all.begin(), all.end(), [](External f) { return !f.handle; });
  on_default_stream_ = rest != all.end();
  all.erase(rest, all.end());
  if (on_default_stream_) entry.check = check ? check : pump().request_check();
}

// Each entry is (handle, is_event, owner).
void Frontend::read_external(nb::handle external, std::vector<External>& handles) {
  for (nb::handle entry : nb::borrow<nb::tuple>(external)) {
    void* handle = PyLong_AsVoidPtr(PyTuple_GET_ITEM(entry.ptr(), 0));
    handles.push_back({handle, PyTuple_GET_ITEM(entry.ptr(), 1) == Py_True});
    const nb::handle owner = PyTuple_GET_ITEM(entry.ptr(), 2);
    if (!owner.is_none()) collector.keep_external(handle, owner);
  }
}

nb::object Frontend::post(Inbox::Entry& entry, nb::handle keep, nb::handle plan, nb::handle result,
                          nb::handle on_grant, nb::handle build_result) {
  static const nb::handle kTicket = nb::type<Ticket>();
  Tag tag = current_tag();
  entry.tag = tag.get();
  const bool held = entry.held, is_call = entry.work.kind == WorkKind::kCall;
  const auto spin_time = held ? std::nullopt : spinner.time_for(entry.work);
  auto host_arguments = shared->lender.lend(entry.work, held);

  const nb::object handle = nb::inst_alloc(kTicket);
  Ticket& ticket = *new (nb::inst_ptr<Ticket>(handle)) Ticket;
  nb::inst_mark_ready(handle);
  ticket.tag = std::move(tag);
  ticket.shared = shared;
  ticket.host_arguments = std::move(host_arguments);
  shared->versions.submit(ticket, entry.work, held);
  ticket.stamp.take(entry.work, shared->writes);
  ticket.stamp.priority = entry.priority;
  shared->writes.note(entry.work);
  ticket.slot = entry.work.request.slot;
  ticket.label = entry.work.label;
  ticket.keep = nb::borrow(keep);
  ticket.plan = nb::borrow(plan);
  ticket.result = nb::borrow(result);
  ticket.on_grant = nb::borrow(on_grant);
  ticket.build_result = nb::borrow(build_result);
  ticket.object = handle.inc_ref().ptr();
  shared->pending.add(ticket);
  entry.client = static_cast<ClientRecord*>(&ticket);
  // First, so that the device works while we make the future.
  const bool pump_slept = !is_call && pump().post();
  if (is_call) ticket.granted = pump().post_call();

  const nb::object future = ticket.future = futures.make(handle);
  if (spin_time) ticket.spin = spinner.for_await();
  if (ticket.granted) spinner.note_call();
  if (!held) spinner.note_submission(spin_time, pump_slept);
  return future;
}

void Frontend::amend(Ticket& ticket, Work& work) {
  if (ticket.reaped) return;
  shared->versions.amend(ticket, work);
  if (ticket.host_arguments) Lender::transfer_to(work, *ticket.host_arguments);
  ticket.stamp.take(work, shared->writes);
  pump().with_scheduler([&](Scheduler& scheduler) { scheduler.amend(ticket.ref, work); });
}

void Frontend::resume(Ticket& ticket, Verdict verdict, Address scratch, nb::handle external) {
  if (ticket.reaped) return;
  std::vector<External> handles;
  read_external(external, handles);
  pump().with_scheduler(
      [&](Scheduler& scheduler) { scheduler.resume(ticket.ref, verdict, scratch, handles); });
  spinner.note_resumption();
}

void Frontend::detach() {
  fast_path = false;
  running_loop_ = loop_ = caller_streams_ = nb::none();
  futures.detach();
  spinner.disable();
  shared->lender.trim();
  collector.detach();
}

}  // namespace aiogpu
