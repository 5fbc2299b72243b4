#include "poller.hpp"

#include <utility>

#include "pacing.hpp"

namespace aiogpu {
namespace {

// Past this age a stream's head is a long kernel, and what is behind it is not worth asking about.
constexpr Nanoseconds kYoung = 200 * kMicrosecond;
// A kernel that has been told to stop is about to end, whatever its habits.
constexpr Nanoseconds kStoppingNap = 50 * kMicrosecond;

// How many of one stream's operations, oldest first, are done. A query that succeeds takes ten
// times as long as one that does not, so they are asked from the newest back.
std::size_t count_done(const Query* first, std::size_t count, Device& device, Status& status) {
  if (const Run& run = first->operation->run; run.flag) {
    // An old one may never set its flag, as after a fault.
    const bool young = now() - first->since < kYoung;
    status = first->flag_set ? kOk : young ? kNotReady : device.query_idle(run.stream);
    return status == kOk;
  }
  Event asked = nullptr;
  const auto ask = [&](const Query& query) {
    const Operation& operation = *query.operation;
    const Event event = operation.run.event ? operation.run.event : operation.fence->handle;
    return std::exchange(asked, event) == event ? status : status = device.query(event);
  };
  if (count > 1 && now() - first->since > kYoung && ask(*first) != kOk) return 0;
  while (count > 0 && ask(first[count - 1]) == kNotReady) --count;
  return status == kOk ? count : 0;
}

// A flag says nothing of errors, so those that are set count only once the driver has answered
// for one of them. Returns its error, if any.
Status read_flags(std::vector<Query>& queries, Device& device) {
  const Query* oldest = nullptr;
  for (Query& query : queries) {
    const CompletionFlag* flag = query.operation->run.flag;
    query.flag_set = flag && flag->load(std::memory_order_acquire);
    if (query.flag_set && (!oldest || query.since < oldest->since)) oldest = &query;
  }
  const Status status = oldest ? device.query_idle(oldest->operation->run.stream) : kOk;
  if (status == kOk || device.is_fatal(status)) return status;
  for (Query& query : queries) query.flag_set = false;
  return kOk;
}

// The loop hears nothing of a single member of a batch, or of an earlier slice.
bool is_last_of_awaited_work(const Operation& operation) {
  return !operation.group.operation && operation.run.cursor == operation.work.commands.size();
}

}  // namespace

Sweep sweep(std::vector<Query>& queries, Device& device, Issuer& issuer, Nanoseconds watchdog) {
  Sweep result;
  if ((result.fatal = read_flags(queries, device))) return result;
  for (std::size_t begin = 0, end; begin < queries.size(); begin = end) {
    Query* const head = &queries[begin];
    Operation& operation = *head->operation;
    end = begin + 1;
    while (head->lane && end < queries.size() && queries[end].lane == head->lane) ++end;

    const Nanoseconds asked_at = now();
    Status status = kOk;
    std::size_t done = count_done(head, end - begin, device, status);
    if (status != kOk && status != kNotReady) {
      if (device.is_fatal(status)) {
        result.fatal = status;
        break;
      }
      // A failed operation of several slices still holds its lane, and must ask again.
      done = operation.run.step == Step::kEnd;
      if (done) operation.run.lose_track(status);
    }

    const Nanoseconds age = now() - head->since;
    // If several ended at once and one of them was long, we cannot tell which.
    const bool measured = done == 1 || age < kYoung;
    for (std::size_t i = 0; i < done; ++i) {
      Operation& ended = *head[i].operation;
      if (measured) learn_duration(ended, {ended.run.seen_running, age / Nanoseconds(done)});
      issuer.finish_step(ended);
      result.progress = head[i].done = true;
    }
    if (done > 0) continue;
    operation.run.seen_running = asked_at - head->since;
    result.keeping_up &= age < kYoung;
    const bool stopping = operation.cancelled && !operation.work.tokens.empty();
    const Nanoseconds least = end - begin > 1 ? nap_with_work_behind(age) : 0;
    const Nanoseconds nap = std::max(nap_length(operation.run, age), least);
    result.end_is_near |= is_last_of_awaited_work(operation) && is_end_near(operation.run, age);
    result.nap = std::min({result.nap, nap, stopping ? kStoppingNap : nap});
    if (watchdog && head->lane && age > watchdog && !operation.reported_overdue) {
      result.overdue = &operation;
    }
  }
  return result;
}

}  // namespace aiogpu
