// What the pump leaves to its copiers: large pageable arrays, and the rows of large batches.
#include "core/batching/packing.hpp"
#include "pump.hpp"

namespace aiogpu {
namespace {

std::size_t pageable_chunks(const Transfer& transfer) {
  return transfer.pinned ? 0 : count_chunks(transfer.host.bytes);
}

Status wait_for(Stream stream, Event event, Device& device) {
  const Status status = device.record(stream, event);
  return status == kOk ? device.synchronize(event) : status;
}

Status move_chunk(Operation& operation, const Transfer& transfer, Direction direction,
                  std::size_t offset, CopyTools& tools, Resources& resources) {
  const bool up = direction == Direction::kToDevice;
  // An upload into the caller's array is never left half done.
  if (operation.cancelled && (!up || transfer.device & kScratch)) return kOk;
  if (Status status = tools.chunk ? kOk : resources.take_chunk(tools.chunk)) return status;
  if (Status status = tools.event ? kOk : resources.take_event(false, tools.event)) return status;

  Device& device = resources.device();
  const Run& run = operation.run;
  const std::size_t bytes = std::min(kChunkBytes, transfer.host.bytes - offset);
  const Address far = run.resolve(transfer.device) + offset;
  const auto near = reinterpret_cast<Address>(tools.chunk);

  if (up) transfer.host.gather(offset, bytes, tools.chunk);
  Status status = device.copy(run.stream, up ? far : near, up ? near : far, bytes, direction);
  if (status == kOk) status = wait_for(run.stream, tools.event, device);
  if (status == kOk && !up) operation.write_host(transfer, offset, bytes, tools.chunk);
  return status;
}

CopyJob pageable_job(Operation& operation, Direction direction, Resources& resources) {
  const Work& work = operation.work;
  const auto& transfers = direction == Direction::kToDevice ? work.uploads : work.downloads;
  std::size_t chunks = 0;
  for (const Transfer& each : transfers) chunks += pageable_chunks(each);
  return {chunks, [&, direction](std::size_t index, CopyTools& tools) {
            auto transfer = transfers.begin();
            while (index >= pageable_chunks(*transfer)) index -= pageable_chunks(*transfer++);
            return move_chunk(operation, *transfer, direction, index * kChunkBytes, tools,
                              resources);
          }};
}

// Calls copy(range) for each chunk of `all`.
template <class CopyRange>
CopyJob rows_job(ByteRange all, CopyRange copy) {
  return {count_chunks(all.end - all.begin), [all, copy](std::size_t index, CopyTools&) {
            const std::size_t begin = all.begin + index * kChunkBytes;
            return copy(ByteRange{begin, std::min(begin + kChunkBytes, all.end)});
          }};
}

}  // namespace

void Pump::start_copying(Operation& operation) {
  if (operation.work.batch.batch) return start_staging(operation);
  const bool up = operation.run.step != Step::kEnd;
  const Direction direction = up ? Direction::kToDevice : Direction::kToHost;
  const auto finished = [this, &operation](Status status) { finish_copying(operation, status); };
  Copier& copier = up ? *uploader_ : *downloader_;
  if (!copier.add(pageable_job(operation, direction, *resources_), finished, shared_from_this())) {
    finished(kOutOfMemory);
  }
}

// Packs a batch's inputs, and uploads them to its staging memory. That has a stream of its own,
// so that the upload need not wait for the previous replay.
void Pump::start_staging(Operation& operation) {
  Stream stream = nullptr;
  Event event = nullptr;
  Status ready = streams_->staging_stream(stream);
  if (ready == kOk) ready = resources_->take_event(false, event);
  if (ready != kOk) return finish_copying(operation, ready);
  const Batch& batch = *operation.work.batch.batch;
  Device& device = resources_->device();
  const auto upload = [&batch, &device, stream](ByteRange range) {
    pack_inputs(batch, range);
    const auto source = reinterpret_cast<Address>(batch.pinned + range.begin);
    return device.copy(stream, batch.staging + range.begin, source, range.end - range.begin,
                       Direction::kToDevice);
  };
  // A close may drop the job without finishing it.
  const std::shared_ptr<void> taken(
      event, [resources = resources_, event](void*) { resources->give_event(false, event); });
  const auto finished = [this, &operation, &device, stream, event, taken](Status status) {
    // After a refusal too, since the other chunks still use the batch's memory.
    const Status ended = wait_for(stream, event, device);
    finish_copying(operation, status != kOk ? status : ended);
  };
  const ByteRange inputs = pinned_range(batch, batch.staged_uploads.front());
  if (!uploader_->add(rows_job(inputs, upload), finished, shared_from_this())) {
    finished(kOutOfMemory);
  }
}

void Pump::finish_copying(Operation& operation, Status status) {
  const Visit visit(*this);
  if (status != kOk) operation.run.failure = {Cause::kRefused, status};
  if (resources_->device().is_fatal(status)) halt({Cause::kFault, status});
  scheduler_.issued(operation, Issued::kContinue);
}

void Pump::start_unpacking() {
  for (const BatchRef& ref : std::exchange(scheduler_.to_unpack(), {})) {
    const auto unpack = [batch = ref.batch](ByteRange range) {
      unpack_outputs(*batch, range);
      return kOk;
    };
    const auto finished = [this, ref](Status) {
      with_scheduler([&](Scheduler& scheduler) { scheduler.batch_unpacked(ref); });
    };
    const ByteRange outputs{0, output_bytes(*ref.batch)};
    if (downloader_->add(rows_job(outputs, unpack), finished, shared_from_this())) continue;
    ref.batch->failure = {Cause::kRefused, kOutOfMemory};
    scheduler_.batch_unpacked(ref);
  }
}

}  // namespace aiogpu
