#include "packing.hpp"

#include <numeric>

namespace aiogpu {
namespace {

// About 50 us of one core.
constexpr std::size_t kMostBytesInline = 512 * 1024;

// The share of one array that some rows of a call have, in the call's array and in the batch's.
struct Span {
  const Transfer& array;
  std::size_t width;  // of a run in the call's array
  std::size_t pitch;  // and in the batch's
  std::size_t runs;
  std::size_t call_offset;
  std::size_t batch_offset;

  bool on_host() const { return array.device == 0; }
};

using Arrays = std::vector<Transfer> Work::*;

Span span_of(const Batch::Part& part, Arrays arrays, std::size_t index, const RowLayout& layout,
             std::size_t batch_offset) {
  const Work& work = part.call->work;
  const Transfer& array = (work.*arrays)[index];
  const std::size_t row_bytes = array.host.bytes / work.rows;
  const std::size_t width = layout.runs ? row_bytes / layout.runs : 0;
  return {array,       width, layout.pitch, part.rows * layout.runs, part.first_row * row_bytes,
          batch_offset};
}

// The batch's array begins at `offset`.
template <class Visit>
void for_each_span(const Batch& batch, Arrays arrays, std::size_t index, const RowLayout& layout,
                   std::size_t offset, Visit visit) {
  for (const Batch::Part& part : batch.parts) {
    visit(*part.call, span_of(part, arrays, index, layout, offset));
    offset += part.rows * layout.bytes();
  }
}

ByteRange overlap(ByteRange range, std::size_t begin, std::size_t bytes) {
  const std::size_t start = std::max(begin, range.begin);
  return {start, std::max(start, std::min(begin + bytes, range.end))};
}

// Calls move(offset in the call's array, offset in the batch's, bytes) for each run of a span, or
// for as much of it as lies within `range`.
template <class Move>
void for_each_run(const Span& span, ByteRange range, Move move) {
  const auto move_run = [&](std::size_t run, std::size_t bytes) {
    const std::size_t start = span.batch_offset + run * span.pitch;
    const auto [begin, end] = overlap(range, start, bytes);
    if (begin < end) move(span.call_offset + run * span.width + begin - start, begin, end - begin);
  };
  const auto [begin, end] = overlap(range, span.batch_offset, span.runs * span.pitch);
  if (begin == end) return;
  if (span.width == span.pitch) return move_run(0, span.runs * span.pitch);
  const std::size_t last = (end - 1 - span.batch_offset) / span.pitch;
  for (std::size_t run = (begin - span.batch_offset) / span.pitch; run <= last; ++run) {
    move_run(run, span.width);
  }
}

bool any_on(bool host, const Batch& batch, Arrays arrays, std::size_t index) {
  return std::any_of(batch.parts.begin(), batch.parts.end(), [&](const Batch::Part& part) {
    return ((part.call->work.*arrays)[index].device == 0) == host;
  });
}

std::size_t input_offset(const Batch& batch, std::size_t index) {
  return batch.graph->inputs[index] - batch.graph->inputs.front();
}

std::size_t output_offset(const Batch& batch, std::size_t index) {
  const auto& layouts = batch.set->outputs;
  const auto add = [&](std::size_t sum, RowLayout each) { return sum + batch.rows * each.bytes(); };
  return std::accumulate(layouts.begin(), layouts.begin() + index, std::size_t{0}, add);
}

Transfer pinned_transfer(std::byte* host, Address device, std::size_t bytes) {
  return {HostView::packed(host, bytes), device, 0, true, Sharing::kExclusive};
}

void describe_inputs(const Batch& batch, Work& work) {
  const RowsGraph& graph = *batch.graph;
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    const RowLayout layout = batch.set->inputs[i];
    const Address input = graph.inputs[i];
    const std::size_t bytes = graph.rows * layout.bytes();
    if (bytes == 0) continue;
    const bool from_host = any_on(true, batch, &Work::uploads, i);
    if (from_host) {
      const std::size_t start = work.uploads.empty() ? input : work.uploads.front().device;
      const std::size_t offset = start - graph.inputs.front();
      work.uploads.assign({pinned_transfer(batch.pinned + offset, start, input + bytes - start)});
    }
    if (!any_on(false, batch, &Work::uploads, i)) continue;

    for_each_span(batch, &Work::uploads, i, layout, input, [&](Operation&, const Span& span) {
      if (span.on_host()) return;
      if (span.width < layout.pitch) {
        work.commands.push_back(Fill{span.batch_offset, 0, 1, span.runs * layout.pitch});
      }
      for_each_run(span, {}, [&](std::size_t from, std::size_t to, std::size_t count) {
        work.commands.push_back(Copy{to, span.array.device + from, count});
      });
    });
    const Address last_row = input + (batch.rows - 1) * layout.bytes();
    for (std::size_t done = layout.bytes(), all = input + bytes - last_row; done < all; done *= 2) {
      work.commands.push_back(Copy{last_row + done, last_row, std::min(done, all - done)});
    }
  }
}

void describe_outputs(const Batch& batch, Work& work) {
  for (std::size_t i = 0; i < batch.graph->outputs.size(); ++i) {
    const RowLayout layout = batch.set->outputs[i];
    const Address output = batch.graph->outputs[i];
    if (layout.bytes() > 0 && any_on(true, batch, &Work::downloads, i)) {
      std::byte* host = batch.pinned + output_offset(batch, i);
      work.downloads.push_back(pinned_transfer(host, output, batch.rows * layout.bytes()));
    }
    for_each_span(batch, &Work::downloads, i, layout, output, [&](Operation&, const Span& span) {
      if (span.on_host()) return;
      for_each_run(span, {}, [&](std::size_t to, std::size_t from, std::size_t count) {
        work.commands.push_back(Copy{span.array.device + to, from, count});
      });
    });
  }
}

void pack(const Span& span, ByteRange range, std::byte* pinned) {
  if (!span.on_host()) return;
  const auto [begin, end] = overlap(range, span.batch_offset, span.runs * span.pitch);
  if (span.width < span.pitch && begin < end) std::memset(pinned + begin, 0, end - begin);
  for_each_run(span, range, [&](std::size_t from, std::size_t to, std::size_t count) {
    span.array.host.gather(from, count, pinned + to);
  });
}

}  // namespace

void describe_batch(Batch& batch, Work& work) {
  describe_inputs(batch, work);
  work.commands.push_back(Replay{batch.graph, &batch.replay_status});
  describe_outputs(batch, work);
}

ByteRange pinned_range(const Batch& batch, const Transfer& transfer) {
  const std::size_t begin = transfer.host.data - batch.pinned;
  return {begin, begin + transfer.host.bytes};
}

std::size_t output_bytes(const Batch& batch) {
  return output_offset(batch, batch.set->outputs.size());
}

void pack_inputs(const Batch& batch, ByteRange range) {
  const Batch::Part& last = batch.parts.back();
  const Batch::Part last_row{last.call, last.first_row + last.rows - 1, 1, {}};
  for (std::size_t i = 0; i < batch.graph->inputs.size(); ++i) {
    const RowLayout layout = batch.set->inputs[i];
    const std::size_t offset = input_offset(batch, i);
    for_each_span(batch, &Work::uploads, i, layout, offset,
                  [&](Operation&, const Span& span) { pack(span, range, batch.pinned); });
    for (std::size_t row = batch.rows; row < batch.graph->rows; ++row) {
      const std::size_t at = offset + row * layout.bytes();
      pack(span_of(last_row, &Work::uploads, i, layout, at), range, batch.pinned);
    }
  }
}

void unpack_outputs(const Batch& batch, ByteRange range) {
  for (std::size_t i = 0; i < batch.graph->outputs.size(); ++i) {
    const auto unpack = [&](Operation& call, const Span& span) {
      if (!span.on_host()) return;
      for_each_run(span, range, [&](std::size_t to, std::size_t from, std::size_t count) {
        call.write_host(span.array, to, count, batch.pinned + from);
      });
    };
    const RowLayout layout = batch.set->outputs[i];
    for_each_span(batch, &Work::downloads, i, layout, output_offset(batch, i), unpack);
  }
}

Copy from_staging(const Batch& batch, const Transfer& upload) {
  return {upload.device, batch.staging + pinned_range(batch, upload).begin, upload.host.bytes};
}

bool is_slow_to_copy(const std::vector<Transfer>& transfers) {
  const auto add = [](std::size_t sum, const Transfer& each) { return sum + each.host.bytes; };
  return std::accumulate(transfers.begin(), transfers.end(), std::size_t{0}, add) >
         kMostBytesInline;
}

}  // namespace aiogpu
