#include "former.hpp"

#include "packing.hpp"

namespace aiogpu {
namespace {

using Stage = Batch::Stage;

constexpr double kRecentRequests = 64;

bool is_running(const Batch& batch) { return batch.stage == Stage::kRunning; }

std::size_t rows_left(const Operation& request) {
  return request.work.request.rows - request.run.rows_taken;
}

bool runs_alone(const Operation& request) {
  return request.run.alone || request.work.request.bucket->max_rows == 0;
}

// Takes requests for as large as the first, which spares a count that cancels would have to keep.
bool fills_a_batch(const Operation& first) {
  Bucket& bucket = *first.work.request.bucket;
  if (runs_alone(first) || !bucket.requests.next().operation) return true;
  const std::size_t others = bucket.requests.size() - 1;
  return rows_left(first) + others * first.work.request.rows >= bucket.room(bucket.usual_cells);
}

// What a call of the function computes for a batch. It pads no rows, as a graph does.
std::size_t cells_of_call(const Batch& batch) {
  const Bucket& bucket = *batch.bucket;
  if (bucket.max_rows == 0) return batch.rows * batch.parts.front().request->work.request.cells;
  if (bucket.totals.empty()) return batch.rows * bucket.cells;
  const auto total = std::lower_bound(bucket.totals.begin(), bucket.totals.end(), batch.positions);
  return total == bucket.totals.end() ? batch.positions : *total;
}

std::size_t replicas_for(const Operation& request) {
  return std::max<std::size_t>(request.work.request.bucket->replica_count, 1);
}

// An unused batch of the replica that has the least on the device, and how many it has there.
std::pair<Batch*, int> least_busy(BatchQueue& queue, std::size_t replicas) {
  std::pair<Batch*, int> best{nullptr, kBatchesPerReplica};
  for (std::size_t replica = 0; replica < replicas; ++replica) {
    const auto it = queue.batches.begin() + replica * kBatchesPerReplica;
    const auto end = it + kBatchesPerReplica;
    const auto unused = std::find_if(it, end, [](auto& b) { return b.stage == Stage::kUnused; });
    const int running = std::count_if(it, end, is_running);
    if (unused != end && running < best.second) best = {&*unused, running};
  }
  return best;
}

bool has_half_the_callers(const Operation& first) {
  const Bucket& bucket = *first.work.request.bucket;
  const Callers& callers = bucket.queue->callers;
  return !first.work.request.slot && callers.gain_from_two_groups() &&
         2 * bucket.requests.size() >= callers.count();
}

// Whether so many batches will soon bring their callers back that this one had better join them.
bool has_enough_groups(const Operation& first, Nanoseconds time) {
  const Bucket& bucket = *first.work.request.bucket;
  const Callers& callers = bucket.queue->callers;
  if (!callers.all_return()) return false;
  const auto will_return = [&](const Batch& batch) {
    const Operation* request = batch.parts.empty() ? nullptr : batch.parts.back().request;
    return request && request->work.request.is_returning &&
           !callers.is_overdue(time - request->started_at);
  };
  const auto& batches = bucket.queue->batches;
  const std::size_t groups = std::count_if(batches.begin(), batches.end(), will_return);
  return groups >= (callers.gain_from_two_groups() ? 2 : 1) &&
         groups * bucket.room(bucket.usual_cells) >= callers.count() * first.work.request.rows;
}

std::size_t requests_in(const BatchQueue& queue) {
  std::size_t count = queue.requests.size();
  for (const Batch& batch : queue.batches) count += batch.parts.size();
  return count;
}

// Whether nearly all the callers in the running batches have queued their next steps.
bool next_steps_are_queued(const BatchQueue& queue) {
  std::size_t running = 0, queued = 0;
  for (const Batch& batch : queue.batches) {
    for (const BatchPart& part : batch.parts) {
      const SlotUse* slot = part.request->work.request.slot.get();
      ++running, queued += slot && slot->is_waiting;
    }
  }
  return 8 * queued >= 7 * running;
}

// The request is on the batch's lane as far as cancels and statistics can tell, but holds none.
void start_beside(Operation& request, const Operation& batch) {
  request.enqueued = false;
  request.claimed = true;
  request.lane = batch.lane;
  request.run.lane_index = batch.run.lane_index;
  request.state = State::kRunning;
  request.started_at = batch.started_at;
  if (HostArguments* arguments = request.work.host_arguments) {
    arguments->choose_sources(request.work);
  }
}

void give_up_rows(Operation& request) {
  request.run.cut_short |= rows_left(request) > 0;
  request.run.rows_taken = request.work.request.rows;
}

}  // namespace

void BatchFormer::add(Operation& request) {
  auto& own = request.work.request.bucket;
  if (own->fallback && own->generation != own->queue->generation)
    own = std::shared_ptr(own->fallback);
  Bucket& bucket = *own;
  BatchQueue& queue = *bucket.queue;
  for (ReadyQueue* each : {&queue.requests, runs_alone(request) ? nullptr : &bucket.requests}) {
    if (each) each->purge_beyond(dependencies_.unsettled()), each->push(request);
  }
  if (request.submitted_at > bucket.last_used) bucket.last_used = request.submitted_at;
  bucket.usual_cells += (request.work.request.cells - bucket.usual_cells) / kRecentRequests;
  if (SlotUse* slot = request.work.request.slot.get()) {
    slot->is_waiting = true;
    queue.callers.note_arrival(request.submitted_at);
  } else {
    queue.callers.note_request(request.submitted_at, &bucket, request.work.request.is_returning);
  }
  watch(bucket.queue);
}

bool BatchFormer::may_follow(const Operation& operation) const {
  const auto& slot = operation.work.request.slot;
  const auto is_own = [&](Ref ref) {
    return !ref.get() || ref.operation->retired ||
           (ref.operation->open && ref.operation->work.request.slot == slot);
  };
  const auto& earlier = operation.predecessors;
  return slot && dependencies_.predecessors_known() &&
         std::all_of(earlier.begin(), earlier.end(), is_own);
}

void BatchFormer::issued(Operation& operation) {
  const Batch& batch = *operation.work.batch.batch;
  if (batch.parts.empty() || !batch.bucket->runs_ahead || batch.replay_status != kOk) return;
  for (const BatchPart& part : batch.parts) dependencies_.open(*part.request);
}

void BatchFormer::watch(const std::shared_ptr<BatchQueue>& queue) {
  if (std::find(watched_.begin(), watched_.end(), queue) == watched_.end())
    watched_.push_back(queue);
  has_news_ = true;
}

void BatchFormer::open_batches() {
  has_news_ = awaits_burst_ = is_batch_imminent_ = false;
  const auto is_empty = [](const auto& queue) { return !queue->requests.next().operation; };
  watched_.erase(std::remove_if(watched_.begin(), watched_.end(), is_empty), watched_.end());
  for (const auto& queue : watched_) open_batch(queue);
}

void BatchFormer::open_batch(const std::shared_ptr<BatchQueue>& queue) {
  const Operation& first = *queue->requests.next().operation;
  for (Batch& batch : queue->batches) {
    if (batch.stage != Stage::kQueued) continue;
    Operation& waiting = *batch.operation.operation;
    if (waiting.priority <= first.priority || waiting.lane || queue->makes_calls) return;
    batch.stage = Stage::kUnused;
    dependencies_.settle(waiting, State::kDropped);
  }
  const auto [batch, ahead] = least_busy(*queue, replicas_for(first));
  queue->is_crowded |= ahead > 0;
  const Callers& callers = queue->callers;
  const auto running = std::count_if(queue->batches.begin(), queue->batches.end(), is_running);
  const bool burst_goes_on = (!queue->makes_calls || callers.are_awaited()) &&
                             known_until_ < callers.end_of_burst(running) &&
                             !has_half_the_callers(first);
  // A replay takes its rows as soon as it is queued behind another, so only a full one gains.
  const bool misses_callers =
      ahead > 0 && !(first.work.request.slot && next_steps_are_queued(*queue));
  const bool expects_more = burst_goes_on || has_enough_groups(first, known_until_);
  const bool gains_by_waiting = misses_callers || (expects_more && first.priority != kHigh);
  const bool may_wait = !queue->makes_calls || first.work.request.slot;
  if (!batch || (gains_by_waiting && may_wait && !fills_a_batch(first))) {
    awaits_burst_ |= expects_more;
    is_batch_imminent_ |=
        burst_goes_on && ahead == 0 && callers.are_nearly_in(known_until_, running);
    return;
  }

  Operation& operation = dependencies_.add();
  operation.priority = first.priority;
  operation.submitted_at = now();
  Work& work = operation.work;
  work.label = queue->label;
  work.kind = queue->makes_calls ? WorkKind::kCall : WorkKind::kBatch;
  work.issue_mode = IssueMode::kWhole;
  work.batch = {queue, batch};
  work.host_steps = batch;
  if (!queue->makes_calls) {
    work.order_on(reinterpret_cast<Address>(batch - batch->index), Mode::kOverwrite);
  }
  work.accesses.insert(work.accesses.end(), queue->exclusive.begin(), queue->exclusive.end());
  batch->stage = Stage::kQueued;
  batch->operation = operation.ref();
}

void BatchFormer::fill(Operation& operation) {
  const auto& [queue, batch] = operation.work.batch;
  batch->stage = Stage::kRunning;
  batch->rows = batch->positions = 0;
  queue->callers.note_start(operation.started_at);
  batch->replay_status = kOk;
  batch->is_suspect = batch->has_slow_downloads = false;
  batch->staged_uploads.clear();
  Operation* first = queue->requests.next().operation;
  if (!first) return;
  watch(queue);
  if (batch->replica >= replicas_for(*first)) return;  // it was opened for another bucket
  queue->requests.take();

  Bucket& bucket = *(batch->bucket = first->work.request.bucket.get());
  const int crowding = bucket.crowding + (std::exchange(queue->is_crowded, false) ? 1 : -1);
  bucket.crowding = std::clamp(crowding, 0, 2 * Bucket::kCrowdingToGrow);
  runs_alone(*first) ? take_rows(operation, *first, rows_left(*first))
                     : take_from_bucket(operation);
  if (rows_left(*first) > 0) queue->requests.push(*first);
  if (batch->parts.empty()) return;
  // The client splits a call's rows as we would a replay's.
  const std::size_t most = bucket.max_rows ? bucket.max_rows : batch->rows;
  if (batch->rows >= most) queue->counters.batches_by_rows[most] += batch->rows / most;
  if (batch->rows % most) ++queue->counters.batches_by_rows[batch->rows % most];
  if (queue->makes_calls) {
    queue->counters.computed += cells_of_call(*batch);
    return;
  }

  Replica& replica = bucket.replicas[batch->replica];
  const auto fits = [rows = batch->rows, positions = batch->positions](const BatchGraph& graph) {
    return graph.rows >= rows && graph.total >= positions;
  };
  batch->graph = &*std::find_if(replica.graphs.begin(), replica.graphs.end(), fits);
  // Only if the client has left sizes out, which it records sooner than a replica.
  if (batch->graph->rows >= 2 * batch->rows && bucket.totals.empty())
    bucket.crowding = 2 * Bucket::kCrowdingToGrow;
  batch->inputs = &bucket.inputs;
  batch->outputs = &bucket.outputs;
  batch->pinned = replica.pinned[batch->index];
  batch->staging = replica.staging[batch->index];
  batch->faults_before = replica.faults();
  describe_replay(*batch, operation.work);
  const BatchGraph& graph = *batch->graph;
  queue->counters.computed += graph.total ? graph.total : graph.rows * bucket.cells;
}

void BatchFormer::take_from_bucket(Operation& operation) {
  Batch& batch = *operation.work.batch.batch;
  Bucket& bucket = *batch.bucket;
  while (Operation* request = bucket.requests.next().operation) {
    const std::size_t length = request->work.request.cells, most = bucket.room(length);
    const std::size_t room = bucket.room(length, batch.rows, batch.positions);
    const std::size_t rows = rows_left(*request);
    // A call takes whole requests, and the client splits a large one.
    const bool splits = !bucket.queue->makes_calls;
    if (room == 0 || (!splits && rows > room && batch.rows > 0)) {
      ++bucket.overflows;
      return;
    }
    // A rest that fills more than a batch goes to the back, so that it holds nobody up.
    const std::size_t rest = splits ? rows - std::min(rows, room) : 0;
    if (rest == 0 || rest > most) bucket.requests.take();
    take_rows(operation, *request, rows - rest);
    if (rest > most && rows_left(*request) > 0) bucket.requests.push(*request);
  }
}

void BatchFormer::take_rows(Operation& operation, Operation& request, std::size_t rows) {
  const auto& [queue, batch] = operation.work.batch;
  Run& run = request.run;
  if (request.work.request.slot) request.work.request.slot->is_waiting = false;
  if (request.cancelled) {  // between two of its batches
    give_up_rows(request);
    if (run.batches == 0) end_request(request);
    return;
  }
  if (run.rows_taken == 0) start_beside(request, operation);
  if (run.rows_taken == 0 && !run.alone) {
    queue->counters.waits.add(request.started_at - request.submitted_at);
  }
  batch->parts.push_back({&request, run.rows_taken, rows});
  batch->rows += rows;
  if (!batch->bucket->totals.empty()) batch->positions += rows * request.work.request.cells;
  queue->counters.used += rows * request.work.request.cells;
  run.rows_taken += rows;
  ++run.batches;
}

void BatchFormer::ended(Operation& operation) {
  const BatchRef ref = operation.work.batch;
  Batch& batch = *ref.batch;
  batch.failure = operation.run.failure;
  batch.device_time = operation.run.device_time;
  batch.untracked = operation.run.untracked;
  batch.duration = now() - operation.started_at;
  // Its failure is its requests' alone: the next batch writes all that it reads.
  dependencies_.settle(operation, State::kFinished);
  if (batch.failure || batch.is_suspect || !batch.has_slow_downloads) return unpacked(ref);
  batch.stage = Stage::kUnpacking;
  to_unpack.push_back(ref);
  watch(ref.queue);
}

void BatchFormer::unpacked(const BatchRef& ref) {
  Batch& batch = *ref.batch;
  Callers& callers = ref.queue->callers;
  const std::size_t present = requests_in(*ref.queue);
  std::size_t returning = callers.all_return() ? batch.parts.size() : 0;
  bool has_suspects = false;
  for (const BatchPart& part : batch.parts) {
    Operation& request = *part.request;
    Run& run = request.run;
    if (const SlotUse* slot = request.work.request.slot.get()) {
      if (slot->first_lost < request.id) run.failure = {Cause::kStepLost};
      returning += !slot->is_waiting;
    }
    if (!run.failure) run.failure = batch.failure ? batch.failure : part.failure;
    run.untracked |= batch.untracked;
    run.is_suspect |= batch.is_suspect;
    run.alone |= batch.is_suspect && batch.parts.size() == 1;
    if (batch.device_time >= 0) {
      run.device_time = std::max<Nanoseconds>(run.device_time, 0) + batch.device_time;
    }
    if (run.failure || run.is_suspect || request.cancelled) give_up_rows(request);
    has_suspects |= run.is_suspect;
  }
  // Their old places would count again, once they are queued to be tried alone.
  if (has_suspects) ref.queue->requests.purge(), batch.bucket->requests.purge();
  for (const BatchPart& part : batch.parts) {
    Operation& request = *part.request;
    if (--request.run.batches == 0 && rows_left(request) == 0) end_request(request);
  }
  if (!batch.parts.empty()) callers.note_answers(now(), batch.duration, present, returning);
  batch.parts.clear();
  batch.stage = Stage::kUnused;
  watch(ref.queue);
}

// A suspect is replayed alone. If it is still one, the function itself is called, and says why.
void BatchFormer::end_request(Operation& request) {
  Run& run = request.run;
  Request& asked = request.work.request;
  if (run.is_suspect && !run.failure) {
    if (request.cancelled) {
      run.cut_short = true;
    } else {
      if (run.alone || asked.rows > asked.bucket->room(asked.cells)) {
        asked.bucket = std::shared_ptr(asked.bucket->fallback);
      }
      run = {};
      run.alone = request.enqueued = true;
      request.claimed = false;
      request.lane = nullptr;
      request.state = State::kQueued;
      return add(request);
    }
  }
  dependencies_.conclude(request);
}

}  // namespace aiogpu
