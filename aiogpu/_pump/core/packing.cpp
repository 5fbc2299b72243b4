#include "packing.hpp"

#include <numeric>

namespace aiogpu {
namespace {

// About 50 us of one core.
constexpr std::size_t kMostBytesInline = 512 * 1024;

// The share of one array that a part has, in the call's array and in the batch's.
struct Span {
  const Transfer& array;
  std::size_t width;  // of a run in the call's array
  std::size_t runs;
  std::size_t call_offset;
  std::size_t batch_offset;

  bool on_host() const { return array.device == 0; }
};

using Arrays = std::vector<Transfer> Work::*;

template <class Visit>
void for_each_span(const Batch& batch, Arrays arrays, std::size_t index, const RowLayout& layout,
                   Visit visit) {
  std::size_t row = 0;
  for (const Batch::Part& part : batch.parts) {
    const Work& work = part.call->work;
    const Transfer& array = (work.*arrays)[index];
    const std::size_t row_bytes = array.host.bytes / work.rows;
    const std::size_t width = layout.runs ? row_bytes / layout.runs : 0;
    visit(*part.call, Span{array, width, part.rows * layout.runs, part.first_row * row_bytes,
                           row * layout.bytes()});
    row += part.rows;
  }
}

// Calls move(offset in the call's array, offset in the batch's, bytes) for each run of a span.
template <class Move>
void for_each_run(const Span& span, std::size_t pitch, Move move) {
  if (span.width == 0 || span.runs == 0) return;
  if (span.width == pitch) return move(span.call_offset, span.batch_offset, span.runs * pitch);
  for (std::size_t run = 0; run < span.runs; ++run) {
    move(span.call_offset + run * span.width, span.batch_offset + run * pitch, span.width);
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
  return {{host, bytes, bytes, {}, 0}, device, 0, true};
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

    for_each_span(batch, &Work::uploads, i, layout, [&](Operation&, const Span& span) {
      if (span.on_host()) return;
      if (span.width < layout.pitch) {
        work.commands.push_back(Fill{input + span.batch_offset, 0, 1, span.runs * layout.pitch});
      }
      for_each_run(span, layout.pitch, [&](std::size_t from, std::size_t to, std::size_t count) {
        work.commands.push_back(Copy{input + to, span.array.device + from, count});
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
    for_each_span(batch, &Work::downloads, i, layout, [&](Operation&, const Span& span) {
      if (span.on_host()) return;
      for_each_run(span, layout.pitch, [&](std::size_t to, std::size_t from, std::size_t count) {
        work.commands.push_back(Copy{span.array.device + to, output + from, count});
      });
    });
  }
}

// Tells `packed_to` how far into the pinned memory it has come, and whether an input ends there.
template <class Progress>
void pack(const Batch& batch, Progress packed_to) {
  for (std::size_t i = 0; i < batch.graph->inputs.size(); ++i) {
    const RowLayout layout = batch.set->inputs[i];
    if (!any_on(true, batch, &Work::uploads, i)) continue;
    std::byte* const packed = batch.pinned + input_offset(batch, i);
    for_each_span(batch, &Work::uploads, i, layout, [&](Operation&, const Span& span) {
      if (!span.on_host()) return;
      if (span.width < layout.pitch) {
        std::memset(packed + span.batch_offset, 0, span.runs * layout.pitch);
      }
      for_each_run(span, layout.pitch, [&](std::size_t from, std::size_t to, std::size_t count) {
        span.array.host.gather(from, count, packed + to);
      });
      packed_to(input_offset(batch, i) + span.batch_offset + span.runs * layout.pitch, false);
    });
    const std::byte* last_row = packed + (batch.rows - 1) * layout.bytes();
    for (std::size_t row = batch.rows; row < batch.graph->rows; ++row) {
      std::memcpy(packed + row * layout.bytes(), last_row, layout.bytes());
    }
    packed_to(input_offset(batch, i) + batch.graph->rows * layout.bytes(), true);
  }
}

}  // namespace

void describe_batch(Batch& batch, Work& work) {
  describe_inputs(batch, work);
  work.commands.push_back(Replay{batch.graph, &batch.replay_status});
  describe_outputs(batch, work);
}

void pack_inputs(const Batch& batch) {
  pack(batch, [](std::size_t, bool) {});
}

Status stage_inputs(const Batch& batch, StreamStock& streams) {
  Resources& resources = *streams.resources;
  Device& device = resources.device();
  device.enter_thread();
  Stream stream = nullptr;
  Event event = nullptr;
  Status status = streams.take(kHigh, stream);
  if (status != kOk) return status;
  if ((status = resources.take_event(false, event)) == kOk) {
    std::size_t sent = 0;
    pack(batch, [&](std::size_t end, bool input_ends) {
      if (status != kOk || end - sent < (input_ends ? 1 : kChunkBytes)) return;
      const auto source = reinterpret_cast<Address>(batch.pinned + sent);
      status = device.copy(stream, batch.staging + sent, source, end - sent, Direction::kToDevice);
      sent = end;
    });
    // After a refusal too, since the earlier pieces still use the batch's memory.
    Status ended = device.record(stream, event);
    if (ended == kOk) ended = device.synchronize(event);
    if (status == kOk) status = ended;
    resources.give_event(false, event);
  }
  streams.give(kHigh, stream);
  return status;
}

Copy from_staging(const Batch& batch, const Transfer& upload) {
  return {upload.device, batch.staging + (upload.host.data - batch.pinned), upload.host.bytes};
}

void unpack_outputs(const Batch& batch) {
  for (std::size_t i = 0; i < batch.graph->outputs.size(); ++i) {
    const RowLayout layout = batch.set->outputs[i];
    std::byte* const packed = batch.pinned + output_offset(batch, i);
    for_each_span(batch, &Work::downloads, i, layout, [&](Operation& call, const Span& span) {
      if (!span.on_host()) return;
      for_each_run(span, layout.pitch, [&](std::size_t to, std::size_t from, std::size_t count) {
        call.write_host(span.array.host, to, count, packed + from);
      });
    });
  }
}

bool is_slow_to_copy(const std::vector<Transfer>& transfers) {
  const auto add = [](std::size_t sum, const Transfer& each) { return sum + each.host.bytes; };
  return std::accumulate(transfers.begin(), transfers.end(), std::size_t{0}, add) >
         kMostBytesInline;
}

}  // namespace aiogpu
