#include "issuer.hpp"

#include <utility>

#include "pacing.hpp"

namespace aiogpu {
namespace {

// Bounds a graph's size, and keeps a slice far from the depth at which the driver blocks.
constexpr std::size_t kMaxSlice = 256;
// Fewer launches than this are no faster as a graph.
constexpr std::size_t kMinGraph = 4;

// Setting a flag takes a kernel, which would wait for room if large ones were filling the GPU.
constexpr Nanoseconds kLongestWithFlag = 500 * kMicrosecond;
constexpr std::uint64_t kMostBlocksWithFlag = 128;

KernelCall call_of(Work& work, const Launch& launch) {
  std::byte* parameters = work.parameters.data() + launch.parameters;
  return {launch.kernel, &launch.geometry, parameters, &launch.kernel->device_note};
}

bool suits_flag(const Operation& operation, const Launch& launch) {
  const Run& run = operation.run;
  const bool small = run.expected < kLongestWithFlag && launch.blocks() <= kMostBlocksWithFlag;
  return run.wants_flag && small && !run.event && !operation.work.prints;
}

bool needs_copier(const Work& work, const std::vector<Transfer>& transfers) {
  return !work.fits_staging() &&
         std::any_of(transfers.begin(), transfers.end(), [](auto& each) { return !each.pinned; });
}

// The device itself reads or writes the caller's memory, whenever it gets there.
bool uses_callers_memory(const std::vector<Transfer>& transfers) {
  return std::any_of(transfers.begin(), transfers.end(),
                     [](auto& each) { return each.pinned && each.sharing != Sharing::kExclusive; });
}

// Ends the operation if the caller has changed an array that it was to read.
bool refuse_changed_sources(Operation& operation) {
  const HostArguments* arguments = operation.work.host_arguments;
  if (!arguments || arguments->sources_are_intact()) return false;
  operation.run.failure = {Cause::kHostArrayChanged};
  operation.run.step = Step::kEnd;
  return true;
}

// A call's function gets copies of its host arrays, and each transfer has the address of one. It
// gets those without an address as they are.
bool copy_for_call(Operation& call) {
  for (const Transfer& each : call.work.uploads) {
    if (each.device)
      each.host.gather(0, each.host.bytes, reinterpret_cast<std::byte*>(each.device));
  }
  if (refuse_changed_sources(call)) return false;
  for (const Transfer& each : call.work.downloads) {
    if (!each.device) each.argument->has_new_values = true;
  }
  return true;
}

void copy_back_from_call(Operation& call) {
  call.work.host_arguments->check_targets();
  for (const Transfer& each : call.work.downloads) {
    if (each.device)
      call.write_host(each, 0, each.host.bytes, reinterpret_cast<std::byte*>(each.device));
  }
  const auto is_lent = [](const Transfer& each) {
    return !each.device && each.argument && !each.argument->is_written;
  };
  for (const Transfer& each : call.work.uploads) {
    if (!call.run.failure && is_lent(each) && !each.argument->is_intact())
      call.run.failure = {Cause::kHostArrayChanged};
  }
}

}  // namespace

Issued Issuer::advance(Operation& operation, Status& fatal) {
  Run& run = operation.run;
  if (run.is_bundled) return issue_bundle(operation, fatal);
  Issued outcome = Issued::kOnDevice;
  Status status =
      operation.fence ? place_fence(operation, outcome) : take_steps(operation, outcome);
  if (status != kOk) {
    if (device_.is_fatal(status)) fatal = status;
    run.failure.cause = Cause::kRefused;
    run.failure.status = status;
    run.step = Step::kEnd;
    // What was issued before the refusal still uses the operation's memory.
    outcome = run.event && !operation.fence ? Issued::kOnDevice : Issued::kDone;
  }
  if (outcome == Issued::kOnDevice && !operation.fence && !run.flag) {
    if ((status = device_.record(run.stream, run.event))) {
      if (device_.is_fatal(status)) fatal = status;
      run.lose_track(status);
      outcome = Issued::kDone;
    }
    run.drained = false;
  }
  return outcome;
}

// A launch that the device refuses fails alone.
Issued Issuer::issue_bundle(Operation& first, Status& fatal) {
  Event event = nullptr;
  Status status = begin(first);
  if (status == kOk) status = resources_.take_event(false, event);
  const Stream stream = first.run.stream;
  const auto refuse = [&](Operation& each, Status refusal) {
    if (device_.is_fatal(refusal)) fatal = refusal;
    each.run.failure = {Cause::kRefused, refusal};
  };

  thread_local std::vector<KernelCall> calls;
  thread_local std::vector<Operation*> members;
  calls.clear();
  members.clear();
  for (Operation* each = &first; each; each = each->run.next_in_bundle) {
    members.push_back(each);
    calls.push_back(call_of(each->work, *each->work.lone_launch()));
    each->run.stream = stream;
    each->run.event = event;
    each->run.step = Step::kEnd;
    each->run.cursor = 1;
    if (status != kOk) refuse(*each, status);
  }
  if (status != kOk) return Issued::kDone;

  // Graphs for every mixture of kernels would push all others out of the cache.
  const auto is_alike = [&](const KernelCall& call) { return call.code == calls.front().code; };
  const bool suits_graph = calls.size() >= kMinGraph && !(calls.size() & (calls.size() - 1)) &&
                           std::all_of(calls.begin(), calls.end(), is_alike);
  CachedGraph* entry =
      suits_graph ? graphs_->acquire(calls, IssueMode::kSliced, stream, first.run.may_build_graph)
                  : nullptr;
  if (entry) first.graphs.push_back(entry);
  const Status replayed = entry ? device_.launch_graph(stream, entry->graph) : kOk;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (Status refusal = entry ? replayed : device_.launch(stream, calls[i]))
      refuse(*members[i], refusal);
  }
  if ((status = device_.record(stream, event)) == kOk) return Issued::kOnDevice;
  if (device_.is_fatal(status)) fatal = status;
  for (Operation* each : members) each->run.lose_track(status);
  return Issued::kDone;
}

Status Issuer::place_fence(Operation& operation, Issued& outcome) {
  Run& run = operation.run;
  const auto [handle, is_event] = *operation.fence;
  run.step = Step::kEnd;
  const Status status = is_event ? device_.query(handle) : device_.query_external(handle);
  if (status != kNotReady) {
    outcome = Issued::kDone;
    return status;
  }
  if (is_event) return kOk;
  if (Status refused = resources_.take_event(timed_, run.event)) return refused;
  return device_.record_external(handle, run.event);
}

Status Issuer::take_steps(Operation& operation, Issued& outcome) {
  Run& run = operation.run;
  const Work& work = operation.work;
  run.slice_begin = run.cursor;
  run.expected = run.earliest_end = run.seen_running = 0;

  if (run.step == Step::kStart) {
    if (Status status = begin(operation)) return status;
    run.step = Step::kGranted;
    if (work.host_arguments) {
      work.host_arguments->choose_sources(operation.work);
      if (work.is_call() && !copy_for_call(operation)) return kOk;
    }
    if (work.needs_grant()) {
      outcome = Issued::kGranted;
      return kOk;
    }
  } else if (operation.cancelled && (run.cursor < work.commands.size())) {
    run.cut_short = true;
  } else if (work.is_call()) {
    return end_call(operation);
  }
  if (run.failure || run.cut_short) {
    run.step = Step::kEnd;
    return kOk;
  }
  if (work.kind == WorkKind::kSignal) {
    run.step = Step::kEnd;
    outcome = Issued::kDone;
    if (Status status = device_.record(run.stream, run.event)) return status;
    return device_.wait(work.signalled, run.event);
  }

  if (run.step == Step::kGranted) {
    if (Status status = bind_memory(operation)) return status;
    run.step = Step::kUploads;
    if (work.host_steps && !work.host_steps->prepare(work)) {
      outcome = Issued::kCopying;
      return kOk;
    }
  }
  // The copier's few threads must never wait behind a kernel, so the stream drains first.
  if (run.step == Step::kUploads) {
    const bool chunked = needs_copier(work, work.uploads);
    if ((chunked && !run.drained) || refuse_changed_sources(operation)) return kOk;
    run.step = Step::kCommands;
    if (Status status = transfer(operation, Direction::kToDevice)) return status;
    if (chunked) outcome = Issued::kCopying;
    // A lent array is checked again once it has been read.
    if (chunked || uses_callers_memory(work.uploads)) return kOk;
  }
  if (run.step == Step::kCommands && run.cursor == 0 && refuse_changed_sources(operation))
    return kOk;
  if (run.step == Step::kCommands) {
    if (Status status = issue_slice(operation)) return status;
    if (run.cursor < work.commands.size()) return kOk;
    run.step = Step::kDownloads;
    // Waiting lets a cancel spare the copies, which does not matter for the work's own memory.
    if (run.expected > kLongWork && !work.downloads.empty() && !work.host_steps) return kOk;
  }
  if (run.step == Step::kDownloads && !operation.cancelled) {
    const bool chunked = needs_copier(work, work.downloads);
    // On the stream, a copy into the caller's memory would be past cancelling.
    const bool leaves_staging = chunked || uses_callers_memory(work.downloads);
    if (leaves_staging && !run.drained) return kOk;
    if (leaves_staging && work.host_arguments) work.host_arguments->check_targets();
    if (Status status = transfer(operation, Direction::kToHost)) return status;
    if (chunked) outcome = Issued::kCopying;
  }
  run.step = Step::kEnd;
  return kOk;
}

Status Issuer::begin(Operation& operation) {
  Run& run = operation.run;
  Stream& stream = operation.lane->streams[run.stream_priority];
  run.stream = operation.lane->for_calls ? device_.call_stream() : nullptr;
  if (!run.stream) {
    if (Status status = stream ? kOk : streams_.take(run.stream_priority, stream)) return status;
    run.stream = stream;
  }
  // Libraries will reuse memory here that its last owner may have used on the default stream.
  if (operation.work.is_call()) {
    if (Status status = device_.follow_default_stream(run.stream)) return status;
  }
  if (!timed_ && operation.work.lone_launch()) return kOk;  // a flag may replace its event
  if (Status status = resources_.take_event(timed_, run.event)) return status;
  if (!timed_) return kOk;
  if (Status status = resources_.take_event(true, run.start_event)) return status;
  return device_.record(run.stream, run.start_event);
}

Status Issuer::end_call(Operation& call) {
  Run& run = call.run;
  run.step = Step::kEnd;
  if (call.work.host_arguments) copy_back_from_call(call);
  const Status status = device_.end_capture(run.stream);
  // Some libraries launch on the default stream, whatever is current.
  const Status followed = device_.follow_default_stream(run.stream);
  return run.failure ? kOk : status != kOk ? status : followed;
}

Status Issuer::bind_memory(Operation& operation) {
  Run& run = operation.run;
  Work& work = operation.work;
  if (work.needs_staging()) {
    if (Status status = resources_.take_staging(run.staging)) return status;
    if (work.fits_staging()) run.scratch = run.staging.device;
  }
  for (std::size_t offset : work.scratch_pointers) {
    Address address;
    std::memcpy(&address, &work.parameters[offset], sizeof address);
    address = run.resolve(address);
    std::memcpy(&work.parameters[offset], &address, sizeof address);
  }
  if (!work.tokens.empty()) {
    const CancelToken token{reinterpret_cast<std::uint64_t*>(run.staging.host + kStagingBytes),
                            run.staging.device + kStagingBytes, operation.stop_value()};
    for (auto offset : work.tokens) std::memcpy(&work.parameters[offset], &token, sizeof token);
    operation.token_flag = token.flag;
    if (operation.cancelled) operation.raise_token();
  }
  return kOk;
}

// Issues every transfer in one direction that does not need the copier.
Status Issuer::transfer(Operation& operation, Direction direction) {
  const Run& run = operation.run;
  const Work& work = operation.work;
  const bool up = direction == Direction::kToDevice;
  const auto copy = [&](std::byte* host, Address device, std::size_t bytes) {
    const auto address = reinterpret_cast<Address>(host);
    return device_.copy(run.stream, up ? device : address, up ? address : device, bytes, direction);
  };

  // Both sides of a staging block have one layout, so a launch's host arrays need a single copy.
  std::size_t low = kStagingBytes, high = 0;
  for (const Transfer& each : up ? work.uploads : work.downloads) {
    const std::size_t bytes = each.host.bytes;
    if (each.pinned) {
      if (!up && each.argument) {
        each.argument->has_new_values = true;
        if (each.argument->was_changed) continue;
      }
      if (Status status = copy(each.host.data, run.resolve(each.device), bytes)) return status;
    } else if (work.fits_staging()) {
      std::byte* staged = run.staging.host + each.staging_offset;
      if (up) each.host.gather(0, bytes, staged);
      if (each.device & kScratch) {
        low = std::min(low, each.staging_offset);
        high = std::max(high, each.staging_offset + bytes);
      } else if (Status status = copy(staged, each.device, bytes)) {
        return status;
      }
    }
  }
  return low < high ? copy(run.staging.host + low, run.staging.device + low, high - low) : kOk;
}

// A slice is as many commands as should take a moment, so that a cancel can drop the rest.
Status Issuer::issue_slice(Operation& operation) {
  Run& run = operation.run;
  const Work& work = operation.work;
  const auto& commands = work.commands;
  const std::size_t limit = std::min(commands.size(), run.cursor + kMaxSlice);
  std::size_t end = run.cursor;
  while (end < limit && (work.issue_mode != IssueMode::kSliced || run.expected <= kLongWork)) {
    run.expected += expected_duration(commands[end++]);
  }
  if (end > run.cursor) run.drained = false;
  if (end == run.cursor + 1) run.earliest_end = earliest_end(commands[run.cursor]);

  while (run.cursor < end) {
    const std::size_t begin = run.cursor;
    while (run.cursor < end && std::holds_alternative<Launch>(commands[run.cursor])) ++run.cursor;
    const Status status = run.cursor > begin ? issue_launches(operation, begin, run.cursor)
                                             : issue_command(run, commands[run.cursor++]);
    if (status != kOk) return status;
  }
  return kOk;
}

Status Issuer::issue_launches(Operation& operation, std::size_t begin, std::size_t end) {
  Work& work = operation.work;
  Run& run = operation.run;
  const Stream stream = run.stream;
  if (end - begin >= kMinGraph || work.issue_mode == IssueMode::kParallel) {
    std::vector<KernelCall> calls;
    calls.reserve(end - begin);
    for (std::size_t i = begin; i < end; ++i)
      calls.push_back(call_of(work, std::get<Launch>(work.commands[i])));
    if (CachedGraph* entry =
            graphs_->acquire(calls, work.issue_mode, stream, run.may_build_graph)) {
      operation.graphs.push_back(entry);
      return device_.launch_graph(stream, entry->graph);
    }
  }
  for (std::size_t i = begin; i < end; ++i) {
    const auto& launch = std::get<Launch>(work.commands[i]);
    const KernelCall call = call_of(work, launch);
    if (suits_flag(operation, launch)) {
      if ((run.flag = device_.launch_with_flag(stream, call))) continue;
    }
    if (Status status = run.event ? kOk : resources_.take_event(timed_, run.event)) return status;
    if (Status status = device_.launch(stream, call)) {
      run.failure.culprit = launch.kernel->label;
      return status;
    }
  }
  return kOk;
}

Status Issuer::issue_command(const Run& run, const Command& command) {
  const Stream stream = run.stream;
  if (const auto* replay = std::get_if<Replay>(&command)) {
    return device_.launch_executable(stream, replay->graph->handle, replay->status);
  }
  if (const auto* copy = std::get_if<Copy>(&command)) {
    return device_.copy(stream, copy->target, copy->source, copy->bytes, Direction::kOnDevice);
  }
  if (const auto* rows = std::get_if<RowCopy>(&command)) {
    RowCopy resolved = *rows;
    resolved.target = run.resolve(rows->target);
    resolved.source = run.resolve(rows->source);
    return device_.copy_rows(stream, resolved);
  }
  if (const auto* fill = std::get_if<Fill>(&command)) {
    return device_.fill(stream, fill->target, fill->value, fill->width, fill->count);
  }
  const auto& prefetch = std::get<Prefetch>(command);
  return device_.prefetch(stream, prefetch.memory, prefetch.bytes, prefetch.to_host);
}

Status Issuer::issue_for_call(const Operation& call, const Work& copies) {
  const Run& run = call.run;
  for (const Transfer& each : copies.uploads) {
    const auto host = reinterpret_cast<Address>(each.host.data);
    if (Status status =
            device_.copy(run.stream, each.device, host, each.host.bytes, Direction::kToDevice))
      return status;
  }
  for (const Command& command : copies.commands) {
    if (Status status = issue_command(run, command)) return status;
  }
  if (device_.call_stream()) return kOk;
  // Without one, the call's function computes on its own thread, and follows no stream.
  const Status status = device_.record(run.stream, run.event);
  return status == kOk ? device_.synchronize(run.event) : status;
}

void Issuer::finish_step(Operation& operation) {
  Run& run = operation.run;
  for (CachedGraph* entry : operation.graphs) graphs_->release(*entry);
  operation.graphs.clear();
  if (operation.work.prints && run.event) device_.flush_output(run.event);
  if (run.step != Step::kEnd) return;
  const bool ran = !run.failure && !run.cut_short;
  if (ran && run.start_event) run.device_time = device_.elapsed(run.start_event, run.event);
  if (ran) write_results(operation);
  HostArguments* arguments = operation.work.host_arguments;
  if (arguments && !arguments->finish_writing() && ran && !operation.cancelled) {
    run.failure = {Cause::kHostArrayChanged};
  }
}

void Issuer::write_results(Operation& operation) {
  const Work& work = operation.work;
  if (work.host_steps) return work.host_steps->finish(work);
  if (work.is_call() || work.downloads.empty() || !work.fits_staging() || operation.cancelled)
    return;
  if (work.host_arguments) work.host_arguments->check_targets();
  std::byte* const staged = operation.run.staging.host;
  for (const Transfer& each : work.downloads) {
    if (!each.pinned) operation.write_host(each, 0, each.host.bytes, staged + each.staging_offset);
  }
}

void Issuer::release(Operation& operation) {
  Run& run = operation.run;
  if (operation.work.is_call()) --resources_.running_calls;
  operation.token_flag.store(nullptr, std::memory_order_relaxed);
  if (run.next_in_bundle) run.event = nullptr;
  if (run.event) resources_.give_event(timed_, std::exchange(run.event, nullptr));
  if (run.start_event) resources_.give_event(true, std::exchange(run.start_event, nullptr));
  if (run.staging.host) resources_.give_staging(std::exchange(run.staging, {}));
}

}  // namespace aiogpu
