// Joins the calls of captured functions into batches, with no timer.
//
// A call that is free to run waits in its graph set's queue. While any do, an empty batch asks for
// a stream like other work, and takes its rows only when it gets one. So a lone call goes at once,
// and batches grow with the load. Beside a running batch, the next waits for a burst of calls to
// end.
#include "core/scheduling/scheduler.hpp"
#include "packing.hpp"

namespace aiogpu {
namespace {

using Stage = Batch::Stage;

// A burst of calls has ended once none has come for this long. The loop takes under 10 us for each.
constexpr Nanoseconds kCallGap = 25 * kMicrosecond;

bool is_running(const Batch& batch) { return batch.stage == Stage::kRunning; }

// The call that a set would serve first, if priorities did not age.
Operation* first_call(GraphSet& set) {
  if (Operation* call = set.split.get(); call && !call->settled()) return call;
  for (int priority = 0; priority < kPriorities; ++priority) {
    if (Operation* call = set.queue.front(priority)) return call;
  }
  return nullptr;
}

// Takes calls for as large as the first, which spares a count that cancels would have to keep.
bool has_full_batch(GraphSet& set) {
  const Operation& first = *first_call(set);
  const std::size_t split_rows = set.split.get() ? first.work.rows - first.run.rows_taken : 0;
  return split_rows + set.queue.size() * first.work.rows >= set.max_rows();
}

void forget_empty_sets(CapturedFunction& function) {
  auto& sets = function.waiting;
  const auto is_empty = [](const auto& set) { return !first_call(*set); };
  sets.erase(std::remove_if(sets.begin(), sets.end(), is_empty), sets.end());
}

std::string_view tag_of(const Operation& call) { return call.tag ? *call.tag : std::string_view(); }

// The set with the most urgent call, then with another tag than was just served, then with the
// oldest call, unless another set has been skipped too often.
const std::shared_ptr<GraphSet>& next_set(const CapturedFunction& function) {
  const auto rank = [&](const std::shared_ptr<GraphSet>& set) {
    const Operation& call = *first_call(*set);
    return std::tuple(set->skips <= ReadyQueue::kMaxSkips, call.priority,
                      tag_of(call) == function.last_tag, call.id);
  };
  return *std::min_element(function.waiting.begin(), function.waiting.end(),
                           [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
}

// Small calls may have half of each batch of a split call, so that they need not wait for its end.
Operation* take_call(GraphSet& set, std::size_t rows_filled) {
  Operation* split = set.split.get();
  const Operation* next = split ? set.queue.next().operation : nullptr;
  const bool overtakes = next && next->priority <= split->priority &&
                         rows_filled + next->work.rows <= set.max_rows() / 2;
  return split && !overtakes ? split : set.queue.take().operation;
}

// An unused batch of the copy that has the least on the device, and how many it has there.
std::pair<Batch*, int> least_busy(CapturedFunction& function) {
  std::pair<Batch*, int> best{nullptr, kBatchesPerCopy};
  for (auto it = function.batches.begin(); it != function.batches.end(); it += kBatchesPerCopy) {
    const auto end = it + kBatchesPerCopy;
    const auto unused = std::find_if(it, end, [](auto& b) { return b.stage == Stage::kUnused; });
    const int running = std::count_if(it, end, is_running);
    if (unused != end && running < best.second) best = {&*unused, running};
  }
  return best;
}

// The first calls of a burst would each take a copy, and leave none for the rest. The more copies
// are running, the less a small batch adds, so the longer a pause in the burst may be.
bool should_fill_first(const GraphSet& set, Nanoseconds known_until) {
  const auto& batches = set.function->batches;
  const auto running = std::count_if(batches.begin(), batches.end(), is_running);
  return running > 0 && known_until < set.last_used + running * kCallGap;
}

}  // namespace

// A function and the graph sets that have calls own each other, and a halt leaves them so.
Scheduler::~Scheduler() {
  for (Operation* each = dependencies_.oldest(); each; each = each->newer) {
    if (!each->work.graphs) continue;
    CapturedFunction& function = *each->work.graphs->function;
    function.waiting.clear();
    for (Batch& batch : function.batches) batch.set.reset();
  }
}

void Scheduler::join(Operation& call) {
  const std::shared_ptr<GraphSet>& set = call.work.graphs;
  auto& waiting = set->function->waiting;
  if (std::find(waiting.begin(), waiting.end(), set) == waiting.end()) waiting.push_back(set);
  set->queue.purge_beyond(dependencies_.unsettled());
  set->queue.push(call);
  if (call.submitted_at > set->last_used) set->last_used = call.submitted_at;
  want_batch(set->function);
}

// `absorb` looks into it, once all the calls that have become ready are in their queues.
void Scheduler::want_batch(const std::shared_ptr<CapturedFunction>& function) {
  if (batch_wanted_.empty() || batch_wanted_.back() != function) batch_wanted_.push_back(function);
}

void Scheduler::request_batch(const std::shared_ptr<CapturedFunction>& function,
                              Nanoseconds known_until) {
  forget_empty_sets(*function);
  if (function->waiting.empty()) return;
  GraphSet& set = *next_set(*function);
  const Priority priority = first_call(set)->priority;
  for (Batch& batch : function->batches) {
    if (batch.stage != Stage::kQueued) continue;
    if (batch.operation.operation->priority <= priority) return;
    batch.stage = Stage::kUnused;
    drop(*batch.operation.operation);
  }
  const auto [batch, running] = least_busy(*function);
  if (!batch) return;
  if (!has_full_batch(set)) {
    // A batch takes its rows as soon as it is queued behind another, so only a full one gains.
    if (running > 0) return;
    if (priority != kHigh && should_fill_first(set, known_until)) {
      if (!std::count(filling_.begin(), filling_.end(), function)) filling_.push_back(function);
      needs_polling = true;  // so that the lead comes round to `end_bursts`
      return;
    }
  }

  Operation& operation = dependencies_.add();
  operation.priority = priority;
  operation.submitted_at = now();
  Work& work = operation.work;
  work.label = function->label;
  work.kind = WorkKind::kBatch;
  work.batching = Batching::kWhole;
  work.batch = {function, batch};
  // The graphs of one copy share their memory.
  work.order_on(reinterpret_cast<Address>(batch - batch->index), Mode::kOverwrite);
  batch->stage = Stage::kQueued;
  batch->operation = operation.ref();
}

void Scheduler::end_bursts(Nanoseconds known_until) {
  if (halted_) return;
  for (const auto& function : std::exchange(filling_, {})) request_batch(function, known_until);
  absorb();
}

void Scheduler::fill_batch(Operation& operation) {
  const auto& [function, batch] = operation.work.batch;
  batch->stage = Stage::kRunning;
  batch->rows = 0;
  batch->replay_status = kOk;
  forget_empty_sets(*function);
  if (function->waiting.empty()) return;

  batch->set = next_set(*function);
  GraphSet& set = *batch->set;
  for (const auto& other : function->waiting) ++other->skips;
  set.skips = 0;
  function->last_tag = tag_of(*first_call(set));
  BatchCounters& counters = function->counters;
  while (batch->rows < set.max_rows()) {
    Operation* call = take_call(set, batch->rows);
    if (!call) break;
    if (call->run.rows_taken == 0) {
      start_beside(*call, operation);
      counters.waits.add(call->started_at - call->submitted_at);
    }
    Run& run = call->run;
    const std::size_t rows =
        std::min(call->work.rows - run.rows_taken, set.max_rows() - batch->rows);
    batch->parts.push_back({call, run.rows_taken, rows, {}});
    batch->rows += rows;
    counters.used += rows * call->work.length;
    run.rows_taken += rows;
    ++run.batches;
    if (rows < call->work.rows) set.split = run.rows_taken < call->work.rows ? call->ref() : Ref{};
  }

  GraphSet::Copy& copy = set.copies[batch->copy];
  const auto fits = [&](const RowsGraph& graph) { return graph.rows >= batch->rows; };
  batch->graph = &*std::find_if(copy.graphs.begin(), copy.graphs.end(), fits);
  batch->pinned = copy.pinned[batch->index];
  batch->staging = copy.staging[batch->index];
  describe_batch(*batch, operation.work);
  ++counters.batches_by_rows[batch->rows];
  counters.computed += batch->graph->rows * set.length;
  want_batch(function);
}

// The call is on the batch's lane as far as cancels and snapshots can tell, but holds none of it.
void Scheduler::start_beside(Operation& call, const Operation& batch) {
  call.enqueued = false;
  call.claimed = true;
  call.lane = batch.lane;
  call.run.lane_index = batch.run.lane_index;
  call.state = State::kRunning;
  call.started_at = batch.started_at;
  if (HostArguments* arguments = call.work.host_arguments) arguments->choose_sources(call.work);
}

void Scheduler::conclude_batch(Operation& operation) {
  const BatchRef ref = operation.work.batch;
  Batch& batch = *ref.batch;
  batch.failure = operation.run.failure;
  if (batch.replay_status != kOk) batch.failure = {Cause::kRefused, batch.replay_status};
  batch.device_time = operation.run.device_time;
  batch.untracked = operation.run.untracked;
  // Its failure is its calls' alone: the next batch writes all that it reads.
  dependencies_.settle(operation, State::kFinished);
  if (batch.failure || !is_slow_to_copy(operation.work.downloads)) return release_batch(ref);
  batch.stage = Stage::kUnpacking;
  to_unpack.push_back(ref);
  want_batch(ref.function);
}

void Scheduler::batch_unpacked(const BatchRef& ref) {
  if (halted_) return;
  release_batch(ref);
  absorb();
}

void Scheduler::release_batch(const BatchRef& ref) {
  Batch& batch = *ref.batch;
  for (const Batch::Part& part : batch.parts) {
    Operation& call = *part.call;
    Run& run = call.run;
    if (!run.failure) run.failure = batch.failure ? batch.failure : part.failure;
    run.untracked |= batch.untracked;
    if (batch.device_time >= 0) {
      run.device_time = std::max<Nanoseconds>(run.device_time, 0) + batch.device_time;
    }
    if (run.rows_taken < call.work.rows && (run.failure || call.cancelled)) {
      run.rows_taken = call.work.rows;
      run.cut_short = true;
      batch.set->split = {};
    }
    if (--run.batches == 0 && run.rows_taken == call.work.rows) settle_started(call);
  }
  batch.parts.clear();
  batch.set.reset();
  batch.stage = Stage::kUnused;
  want_batch(ref.function);
}

}  // namespace aiogpu
