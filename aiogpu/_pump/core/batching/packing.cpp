#include "packing.hpp"

#include <numeric>

namespace aiogpu {
namespace {

// About 50 us of one core.
constexpr std::size_t kMostBytesInline = 512 * 1024;

enum Side { kInputs, kOutputs };

// Some rows of a request's array. They are `runs` pieces of `width` bytes, which lie side by side
// there, and with the padding between them in the batch's array.
class Span {
 public:
  // `extents` is the shape of one of the request's rows.
  Span(const BatchPart& part, const Transfer& array, const std::size_t* extents,
       const RowLayout& layout, std::size_t batch_offset)
      : array(array),
        batch_offset(batch_offset),
        batch_bytes(layout.bytes(part.rows, part.rows * part.request->work.request.cells)),
        width(layout.item_size),
        extents_(extents),
        shape_(layout.is_packed ? extents : layout.shape.data()),
        outer_axes_(layout.shape.size()),
        pitch_(layout.item_size) {
    while (outer_axes_ > 0 && width == pitch_) {
      --outer_axes_;
      width *= extents[outer_axes_];
      pitch_ *= shape_[outer_axes_];
    }
    runs = std::accumulate(extents, extents + outer_axes_, std::size_t{1}, std::multiplies());
    request_offset = part.first_row * runs * width;
    runs = width ? runs * part.rows : 0;
    if (runs > 0 && is_dense()) width *= std::exchange(runs, 1);
  }

  bool on_host() const { return array.device == 0; }
  bool is_dense() const { return runs * width == batch_bytes; }
  std::size_t pitch() const { return pitch_; }

  // How many runs in a row are evenly spaced.
  std::size_t even_runs() const {
    std::size_t count = 1;
    for (std::size_t axis = outer_axes_; axis-- > 0;) {
      count *= extents_[axis];
      if (extents_[axis] != shape_[axis]) return count;
    }
    return runs;
  }

  std::size_t start_of(std::size_t run) const {
    std::size_t start = batch_offset, pitch = pitch_;
    for (std::size_t axis = outer_axes_; axis-- > 0 && run > 0; pitch *= shape_[axis]) {
      start += run % extents_[axis] * pitch;
      run /= extents_[axis];
    }
    return start + run * pitch;
  }

  const Transfer& array;
  const std::size_t batch_offset, batch_bytes;
  std::size_t request_offset, width, runs;

 private:
  const std::size_t *extents_, *shape_;
  std::size_t outer_axes_;  // those outside a run
  std::size_t pitch_;       // of a run and its padding
};

Span span_of(const BatchRows& batch, const BatchPart& part, Side side, std::size_t index,
             std::size_t batch_offset) {
  const Work& work = part.request->work;
  const std::size_t* extents = work.request.extents.data();
  if (side == kOutputs) {
    for (const RowLayout& each : *batch.inputs) extents += each.shape.size();
  }
  const auto& layouts = side == kInputs ? *batch.inputs : *batch.outputs;
  for (std::size_t i = 0; i < index; ++i) extents += layouts[i].shape.size();
  const Transfer& array = (side == kInputs ? work.uploads : work.downloads)[index];
  return {part, array, extents, layouts[index], batch_offset};
}

// The batch's array begins at `offset`.
template <class Visit>
void for_each_span(const BatchRows& batch, Side side, std::size_t index, std::size_t offset,
                   Visit visit) {
  for (const BatchPart& part : batch.parts) {
    const Span span = span_of(batch, part, side, index, offset);
    visit(*part.request, span);
    offset += span.batch_bytes;
  }
}

ByteRange overlap(ByteRange range, std::size_t begin, std::size_t bytes) {
  const std::size_t start = std::max(begin, range.begin);
  return {start, std::max(start, std::min(begin + bytes, range.end))};
}

// Calls move(offset in the request's array, offset in the batch's, bytes) for each run of a span,
// or for as much of it as lies within `range`.
template <class Move>
void for_each_run(const Span& span, ByteRange range, Move move) {
  std::size_t run = 0;
  for (std::size_t last = span.runs; range.begin > span.batch_offset && run < last;) {
    const std::size_t middle = (run + last) / 2;
    span.start_of(middle) + span.width > range.begin ? last = middle : run = middle + 1;
  }
  for (std::size_t start; run < span.runs && (start = span.start_of(run)) < range.end; ++run) {
    const auto [begin, end] = overlap(range, start, span.width);
    move(span.request_offset + run * span.width + begin - start, begin, end - begin);
  }
}

// Adds the copies between a request's device array and the batch's.
void copy_on_device(const Span& span, Side side, Work& work) {
  const auto add = [&](Address own, Address in_batch, std::size_t width, std::size_t runs) {
    RowCopy copy{in_batch, own, width, runs, span.pitch(), width};
    if (side == kOutputs) copy = {own, in_batch, width, runs, width, span.pitch()};
    work.commands.push_back(runs > 1 ? Command(copy) : Copy{copy.target, copy.source, width});
  };
  const HostView& view = span.array.host;
  if (view.axes.empty()) {
    for (std::size_t run = 0, count = span.even_runs(); run < span.runs; run += count) {
      const Address own = span.array.device + span.request_offset + run * span.width;
      add(own, span.start_of(run), span.width, count);
    }
    return;
  }
  for_each_run(span, {}, [&](std::size_t offset, std::size_t in_batch, std::size_t bytes) {
    view.for_each_run(offset, bytes, [&](std::ptrdiff_t from, std::size_t at, std::size_t width) {
      add(span.array.device + from, in_batch + at, width, 1);
    });
  });
}

bool any_on(bool host, const BatchRows& batch, Side side, std::size_t index) {
  return std::any_of(batch.parts.begin(), batch.parts.end(), [&](const BatchPart& part) {
    const Work& work = part.request->work;
    return ((side == kInputs ? work.uploads : work.downloads)[index].device == 0) == host;
  });
}

std::size_t used_bytes(const BatchRows& batch, const RowLayout& layout) {
  return layout.bytes(batch.rows, batch.positions);
}

std::size_t input_offset(const BatchRows& batch, std::size_t index) {
  return batch.graph->inputs[index] - batch.graph->inputs.front();
}

std::size_t output_offset(const BatchRows& batch, std::size_t index) {
  const auto add = [&](std::size_t sum, auto& each) { return sum + used_bytes(batch, each); };
  const auto& layouts = *batch.outputs;
  return std::accumulate(layouts.begin(), layouts.begin() + index, std::size_t{0}, add);
}

Transfer pinned_transfer(std::byte* host, Address device, std::size_t bytes) {
  return {HostView::packed(host, bytes), device, 0, true, Sharing::kExclusive};
}

void describe_outputs(const BatchRows& batch, Work& work) {
  for (std::size_t i = 0; i < batch.outputs->size(); ++i) {
    const std::size_t bytes = used_bytes(batch, (*batch.outputs)[i]);
    const Address output = batch.graph->outputs[i];
    if (bytes > 0 && any_on(true, batch, kOutputs, i)) {
      work.downloads.push_back(
          pinned_transfer(batch.pinned + output_offset(batch, i), output, bytes));
    }
    if (!any_on(false, batch, kOutputs, i)) continue;
    for_each_span(batch, kOutputs, i, output, [&](Operation&, const Span& span) {
      if (!span.on_host()) copy_on_device(span, kOutputs, work);
    });
  }
}

void pack(const Span& span, ByteRange range, std::byte* pinned) {
  const auto [begin, end] = overlap(range, span.batch_offset, span.batch_bytes);
  if (!span.on_host() || begin == end) return;
  if (!span.is_dense()) std::memset(pinned + begin, 0, end - begin);
  for_each_run(span, range, [&](std::size_t from, std::size_t to, std::size_t count) {
    span.array.host.gather(from, count, pinned + to);
  });
}

// Writes the offsets, and each position's row and place in that row. No range splits a number.
void write_packing(const BatchRows& batch, ByteRange range) {
  const BatchGraph& graph = *batch.graph;
  const std::size_t first = batch.inputs->size(), offsets = input_offset(batch, first);
  const std::size_t row_ids = input_offset(batch, first + 1);
  const std::size_t positions = input_offset(batch, first + 2);
  const auto put = [range, pinned = batch.pinned](std::size_t array, std::size_t index,
                                                  auto number) {
    const std::size_t at = array + index * sizeof number;
    if (range.begin <= at && at < range.end) std::memcpy(pinned + at, &number, sizeof number);
  };
  std::size_t row = 0, end = 0;
  const auto add_row = [&](std::size_t length) {
    for (std::size_t place = 0; place < length; ++place, ++end) {
      put(row_ids, end, std::int64_t(row));
      put(positions, end, std::int64_t(place));
    }
    put(offsets, ++row, std::int32_t(end));
  };
  put(offsets, 0, std::int32_t{0});
  for (const BatchPart& part : batch.parts) {
    for (std::size_t i = 0; i < part.rows; ++i) add_row(part.request->work.request.cells);
  }
  while (row < graph.rows) add_row(std::min(graph.longest, graph.total - end));
}

// One upload takes all that comes from the host, so this extends it.
void upload_through(const BatchRows& batch, Address input, std::size_t bytes, Work& work) {
  const std::size_t start = work.uploads.empty() ? input : work.uploads.front().device;
  const std::size_t offset = start - batch.graph->inputs.front();
  work.uploads.assign({pinned_transfer(batch.pinned + offset, start, input + bytes - start)});
}

bool is_slow_to_copy(const std::vector<Transfer>& transfers) {
  const auto add = [](std::size_t sum, const Transfer& each) { return sum + each.host.bytes; };
  return std::accumulate(transfers.begin(), transfers.end(), std::size_t{0}, add) >
         kMostBytesInline;
}

}  // namespace

void describe_inputs(const BatchRows& batch, Work& work) {
  const BatchGraph& graph = *batch.graph;
  for (std::size_t i = 0; i < batch.inputs->size(); ++i) {
    const RowLayout& layout = (*batch.inputs)[i];
    const std::size_t used = used_bytes(batch, layout),
                      bytes = layout.bytes(graph.rows, graph.total);
    const Address input = graph.inputs[i];
    if (bytes == 0) continue;
    if (any_on(true, batch, kInputs, i)) upload_through(batch, input, bytes, work);
    if (!any_on(false, batch, kInputs, i)) continue;

    for_each_span(batch, kInputs, i, input, [&](Operation&, const Span& span) {
      if (span.on_host()) return;
      if (!span.is_dense())
        work.commands.push_back(Fill{span.batch_offset, 0, 1, span.batch_bytes});
      copy_on_device(span, kInputs, work);
    });
    if (layout.is_packed) {
      if (used < bytes) work.commands.push_back(Fill{input + used, 0, 1, bytes - used});
      continue;
    }
    const std::size_t row_bytes = used / batch.rows;
    const Address last_row = input + used - row_bytes;
    for (std::size_t done = row_bytes, all = input + bytes - last_row; done < all; done *= 2) {
      work.commands.push_back(Copy{last_row + done, last_row, std::min(done, all - done)});
    }
  }
  if (graph.total == 0) return;
  const Address packing = graph.inputs[batch.inputs->size()];
  const Address end = graph.inputs.back() + graph.total * sizeof(std::int64_t);
  upload_through(batch, packing, end - packing, work);
}

void describe_replay(Batch& batch, Work& work) {
  describe_inputs(batch, work);
  if (is_slow_to_copy(work.uploads)) {
    std::swap(batch.staged_uploads, work.uploads);
    const Transfer& upload = batch.staged_uploads.front();
    const Address staged = batch.staging + pinned_range(batch, upload).begin;
    work.commands.insert(work.commands.begin(), Copy{upload.device, staged, upload.host.bytes});
  }
  work.commands.push_back(Replay{batch.graph, &batch.replay_status});
  describe_outputs(batch, work);
  batch.has_slow_downloads = is_slow_to_copy(work.downloads);
}

bool Batch::prepare(const Work& work) {
  if (!work.uploads.empty()) pack_inputs(*this);
  return staged_uploads.empty();
}

void Batch::finish(const Work& work) {
  for (BatchPart& part : parts) {
    const HostArguments* arguments = part.request->work.host_arguments;
    if (arguments && !part.failure && !arguments->sources_are_intact())
      part.failure = {Cause::kHostArrayChanged};
  }
  if (work.commands.empty()) return;
  is_suspect = replay_status != kOk || bucket->replicas[replica].faults() != faults_before;
  for (BatchPart& part : parts) {
    SlotUse* slot = part.request->work.request.slot.get();
    if (slot && !is_suspect && slot->has_faulted()) part.failure = {Cause::kBadValue};
  }
  if (!work.downloads.empty() && !has_slow_downloads && !is_suspect) unpack_outputs(*this);
}

ByteRange pinned_range(const BatchRows& batch, const Transfer& transfer) {
  const std::size_t begin = transfer.host.data - batch.pinned;
  return {begin, begin + transfer.host.bytes};
}

std::size_t output_bytes(const BatchRows& batch) {
  return output_offset(batch, batch.outputs->size());
}

void pack_inputs(const BatchRows& batch, ByteRange range) {
  const BatchGraph& graph = *batch.graph;
  const BatchPart& last = batch.parts.back();
  const BatchPart last_row{last.request, last.first_row + last.rows - 1, 1};
  for (std::size_t i = 0; i < batch.inputs->size(); ++i) {
    const RowLayout& layout = (*batch.inputs)[i];
    const std::size_t offset = input_offset(batch, i), used = used_bytes(batch, layout);
    for_each_span(batch, kInputs, i, offset,
                  [&](Operation&, const Span& span) { pack(span, range, batch.pinned); });
    if (layout.is_packed) {
      const auto [begin, end] = overlap(range, offset + used, layout.bytes(0, graph.total) - used);
      std::memset(batch.pinned + begin, 0, end - begin);
      continue;
    }
    for (std::size_t row = batch.rows; row < graph.rows; ++row) {
      pack(span_of(batch, last_row, kInputs, i, offset + layout.bytes(row, 0)), range,
           batch.pinned);
    }
  }
  if (graph.total) write_packing(batch, range);
}

void unpack_outputs(const BatchRows& batch, ByteRange range) {
  for (std::size_t i = 0; i < batch.outputs->size(); ++i) {
    const auto unpack = [&](Operation& request, const Span& span) {
      if (!span.on_host()) return;
      for_each_run(span, range, [&](std::size_t to, std::size_t from, std::size_t count) {
        request.write_host(span.array, to, count, batch.pinned + from);
      });
    };
    for_each_span(batch, kOutputs, i, output_offset(batch, i), unpack);
  }
}

}  // namespace aiogpu
