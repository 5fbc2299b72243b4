#include "spoiled_memory.hpp"

namespace aiogpu {
namespace {

// A graph's replay, for one, fills its inputs before it reads them.
bool overwrites_first(const Work& work, const Access& read, Address begin, Address end) {
  return std::any_of(work.accesses.data(), &read, [=](const Access& each) {
    return each.mode == Mode::kOverwrite && each.begin <= begin && end <= each.end;
  });
}

}  // namespace

void SpoiledMemory::submitted(Operation& operation, Epoch epoch) {
  operation.epoch = epoch;
  ++unsettled_by_epoch_[epoch];
  ++unsettled_;
}

Failure SpoiledMemory::check(const Operation& operation) {
  if (!concerns(operation)) return {};
  for (const Access& access : operation.work.accesses) {
    if (access.mode == Mode::kOverwrite || access.mode == Mode::kOrder) continue;
    for (RangeMap<Range>* ranges : {&by_writes_, &by_atomics_}) {
      if (ranges == &by_atomics_ && access.mode == Mode::kAtomic) continue;
      auto it = ranges->at_or_after(access.begin);
      for (; it != ranges->end() && it->first < access.end; ++it) {
        const auto& [end, output] = it->second;
        if (operation.epoch <= output->last &&
            !overwrites_first(operation.work, access, std::max(it->first, access.begin),
                              std::min(end, access.end))) {
          return output->for_readers;
        }
      }
    }
  }
  return {};
}

void SpoiledMemory::succeeded(const Operation& operation) {
  if (!concerns(operation)) return;
  for (const Access& access : operation.work.accesses) {
    if (access.mode != Mode::kOverwrite) continue;
    by_writes_.erase_between(access.begin, access.end);
    by_atomics_.erase_between(access.begin, access.end);
  }
}

void SpoiledMemory::settled(Operation& operation) {
  --unsettled_;
  const auto it = unsettled_by_epoch_.find(operation.epoch);
  if (--it->second == 0 && it->first != epoch_) unsettled_by_epoch_.erase(it);

  const Failure& failure = operation.failure;
  if (operation.state != State::kFailed || failure.cause == Cause::kDependencyDropped) return;
  // One caller's bad values are no reason to fail the other callers of a function with state.
  if (operation.work.kind == WorkKind::kRequest) return;
  const Failure for_readers{Cause::kDependencyFailed, failure.status, operation.work.label};
  operation.spoiled_output =
      std::make_shared<SpoiledOutput>(SpoiledOutput{for_readers, operation.epoch});
  ++unreported_;
}

void SpoiledMemory::retired(const Operation& operation) {
  if (!may_spoil(operation)) return;
  for (const Access& access : operation.work.accesses) {
    if (!is_write(access.mode)) continue;
    RangeMap<Range>& ranges = access.mode == Mode::kAtomic ? by_atomics_ : by_writes_;
    ranges.sweep([this](const Range& range) { return !has_readers(*range.output); });
    ranges.emplace_hint(ranges.erase_between(access.begin, access.end), access.begin,
                        Range{access.end, operation.spoiled_output});
  }
}

void SpoiledMemory::reported(const Operation& operation) {
  if (!operation.spoiled_output) return;
  --unreported_;
  if (unsettled_by_epoch_[epoch_] == 0) unsettled_by_epoch_.erase(epoch_);
  operation.spoiled_output->last = epoch_++;
}

bool SpoiledMemory::has_readers(const SpoiledOutput& output) const {
  if (output.last >= epoch_) return true;
  const auto it = unsettled_by_epoch_.lower_bound(output.first);
  return it != unsettled_by_epoch_.end() && it->first <= output.last;
}

}  // namespace aiogpu
