#include "unwritten_memory.hpp"

namespace aiogpu {

UnwrittenMemory::Writer UnwrittenMemory::writer_of(const Operation& operation) {
  const Work& work = operation.work;
  return {work.label, work.code, operation.group.operation ? operation.group.id : operation.id};
}

Failure UnwrittenMemory::check(const Operation& operation) {
  if (ranges_.empty()) return {};
  const auto& accesses = operation.work.accesses;
  const Writer own = writer_of(operation);
  for (const Access& access : accesses) {
    if (access.mode == Mode::kOrder) continue;
    auto it = ranges_.at_or_after(access.begin);
    for (; it != ranges_.end() && it->first < access.end; ++it) {
      const Writer& lost = it->second.lost;
      if (!lost.label || lost.position > own.position || it->second.array->is_freed) continue;
      const Address begin = std::max(it->first, access.begin);
      const Address end = std::min(it->second.end, access.end);
      const bool is_retry = lost.label == own.label && lost.code == own.code;
      const auto writes_it = [&](const Access& each) {
        const bool only_writes = each.mode == Mode::kOverwrite || each.mode == Mode::kStore;
        return (only_writes || (is_retry && each.mode != Mode::kRead)) && each.begin <= begin &&
               end <= each.end;
      };
      if (std::none_of(accesses.data(), &access + 1, writes_it)) {
        return {Cause::kUnwritten, kOk, lost.label};
      }
    }
  }
  return {};
}

void UnwrittenMemory::succeeded(const Operation& operation) {
  const Work& work = operation.work;
  // Reading counts too: the array was then written where we cannot see it, as by CuPy itself.
  if (!ranges_.empty()) {
    for (const Access& access : work.accesses) {
      if (access.mode != Mode::kOrder) ranges_.erase_between(access.begin, access.end);
    }
  }
  if (const auto& array = work.new_array) {
    ranges_.sweep([](const Range& range) { return range.array->is_freed.load(); });
    ranges_.emplace_hint(ranges_.erase_between(array->begin, array->end), array->begin,
                         Range{array->end, array, {}});
  }
}

void UnwrittenMemory::lost(const Operation& operation) {
  if (ranges_.empty()) return;
  const Writer own = writer_of(operation);
  for (const Access& access : operation.work.accesses) {
    if (!is_write(access.mode)) continue;
    auto it = ranges_.split_at(access.begin);
    for (const auto end = ranges_.split_at(access.end); it != end; ++it) {
      Writer& lost = it->second.lost;
      if (!lost.label || own.position < lost.position) lost = own;
    }
  }
}

}  // namespace aiogpu
