#include "stamp.hpp"

#include <nanobind/stl/vector.h>

#include "core/batching/batch.hpp"
#include "core/lending/host_arguments.hpp"

namespace aiogpu {

void RecentWrites::note(const Work& work) {
  if (ring_.empty()) return;
  for (const Access& each : work.accesses) {
    if (each.mode != Mode::kRead) ring_[count_++ % kCapacity] = each;
  }
}

bool RecentWrites::may_touch(Address begin, std::size_t bytes, std::uint64_t since) const {
  if (count_ - since > kCapacity) return true;
  for (; since < count_; ++since) {
    const Access& each = ring_[since % kCapacity];
    if (each.begin < begin + bytes && begin < each.end) return true;
  }
  return false;
}

void Stamp::take(const Work& work, RecentWrites& writes) {
  if (work.kind != WorkKind::kRequest) return;
  if (!sentry) {
    sentry = nb::borrow(static_cast<PyObject*>(work.request.bucket->queue->sentry));
    const Sentry& own = *nb::inst_ptr<Sentry>(sentry);
    value_ = own.stamp;
    whole_until = own.was_thorough ? UINT64_MAX : 0;
    writes_mark_ = writes.mark();
    if (!spares_.empty()) arguments_ = std::move(spares_.back()), spares_.pop_back();
  }
  rows_ = work.request.rows;
  arguments_.extents = work.request.extents;
  arguments_.uploads = work.uploads;
}

void Stamp::clear() {
  constexpr std::size_t kMostSpares = 1024;
  if (sentry && spares_.size() < kMostSpares) spares_.push_back(std::move(arguments_));
  sentry.reset();
}

bool Stamp::is_outdated(std::uint64_t round) {
  Sentry& own = *nb::inst_ptr<Sentry>(sentry);
  if (std::exchange(own.round, round) != round) own.look(true);
  return own.stamp != value_;
}

nb::tuple Stamp::describe(const RecentWrites& writes) const {
  const bool is_whole = nb::inst_ptr<Sentry>(sentry)->stamp <= whole_until;
  return nb::make_tuple(value_, is_whole, repeats, int{priority}, rows_, arguments_.extents,
                        inputs(writes));
}

nb::object Stamp::inputs(const RecentWrites& writes) const {
  nb::list all;
  for (const Transfer& each : arguments_.uploads) {
    if (each.device) {
      if (!each.host.axes.empty() || writes.may_touch(each.device, each.host.bytes, writes_mark_))
        return nb::none();
      all.append(each.device);
      continue;
    }
    const HostArgument* argument = each.argument;
    const bool has_snapshot = argument && argument->snapshot.data;
    if (argument && (argument->writes || !(has_snapshot || argument->is_intact())))
      return nb::none();
    const HostView& source = has_snapshot ? argument->snapshot : each.host;
    const nb::object bytes = nb::steal(PyByteArray_FromStringAndSize(nullptr, source.bytes));
    if (!bytes) throw nb::python_error();
    source.gather(0, source.bytes,
                  reinterpret_cast<std::byte*>(PyByteArray_AS_STRING(bytes.ptr())));
    all.append(bytes);
  }
  return all;
}

}  // namespace aiogpu
