#include "autograd.hpp"

#include "ticket.hpp"

namespace aiogpu {
namespace {

nb::handle increment_version;  // which passes over tensors from inference mode

nb::handle written_by(const Work& work) { return static_cast<PyObject*>(work.written.get()); }

void raise_versions(nb::handle tensors) {
  if (!nb::steal(PyObject_CallOneArg(increment_version.ptr(), tensors.ptr())))
    PyErr_WriteUnraisable(increment_version.ptr());
  for (nb::handle each : nb::borrow<nb::list>(tensors)) Watch::overlook_write(each);
}

}  // namespace

void add_written_tensor(Work& work, nb::handle tensor) {
  if (!increment_version) {
    const nb::module_ internals = nb::module_::import_("aiogpu._third_party.torch_internals");
    increment_version = internals.attr("version_incrementer")().release();
  }
  if (work.written.use_count() != 1) {  // it has none, or shares it with the work it is a copy of
    nb::list own;
    if (work.written) own.extend(written_by(work));
    work.written.reset(own.release().ptr(), [](PyObject* list) { Py_DECREF(list); });
  }
  nb::borrow<nb::list>(written_by(work)).append(tensor);
}

void add_written_tensors(Work& work, const Work& other) {
  if (!other.written) return;
  for (nb::handle each : nb::borrow<nb::list>(written_by(other))) add_written_tensor(work, each);
}

// A call's function does its own writing, and a held operation's work is only a guess.
void TensorVersions::submit(Ticket& ticket, Work& work, bool held) {
  ticket.is_call = work.is_call();
  ticket.is_signal = work.kind == WorkKind::kSignal;
  calls_ += ticket.is_call;
  if (held || ticket.is_call) work.written.reset();
  amend(ticket, work);
}

void TensorVersions::amend(Ticket& ticket, Work& work) {
  if (!work.written) return;
  writers_ += !ticket.written;
  ticket.written = nb::borrow(written_by(work));
  work.written.reset();
  // A pending call may be a backward pass that this write is ordered after.
  if (calls_ == 0) raise_versions(ticket.written);
}

void TensorVersions::settle(Ticket& ticket) {
  calls_ -= ticket.is_call;
  if (ticket.written) finish(ticket);
  if (!ticket.is_signal) return;
  // The caller's stream now follows work that has not ended, so a forward pass may rightly begin.
  Ticket* earlier = ticket.shared->pending.oldest();
  for (; writers_ > 0 && earlier && earlier->serial < ticket.serial; earlier = earlier->newer) {
    if (earlier->written && earlier->progress().state != State::kQueued) finish(*earlier);
  }
}

void TensorVersions::finish(Ticket& ticket) {
  --writers_;
  raise_versions(nb::object(std::move(ticket.written)));
}

}  // namespace aiogpu
