// Lets Python hand its graphs to the pump, and serve the batches that have none.
#include "batching.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "frontend.hpp"
#include "slot.hpp"

namespace aiogpu {
namespace {

// These hold the pump's share apart from Python's, so that no native thread ever needs the GIL.
struct QueueHandle {
  std::shared_ptr<BatchQueue> queue;
};

struct ReadSetHandle {
  std::shared_ptr<ReadSet> set = std::make_shared<ReadSet>();
};

struct BucketHandle {
  std::shared_ptr<Bucket> bucket;
};

using Layouts = std::vector<std::tuple<std::vector<std::size_t>, std::size_t, bool>>;
using Ranges = std::vector<std::pair<Address, std::size_t>>;
using Addresses = std::vector<Address>;
using GraphFields = std::tuple<std::size_t, Address, Addresses, Addresses>;

std::vector<RowLayout> row_layouts(const Layouts& layouts) {
  std::vector<RowLayout> rows;
  for (const auto& [shape, item_size, is_packed] : layouts)
    rows.push_back({shape, item_size, is_packed});
  return rows;
}

void create_bucket(BucketHandle* self, const QueueHandle& queue, std::size_t max_rows,
                   std::size_t cells, std::vector<std::size_t> totals) {
  Bucket& bucket = *(new (self) BucketHandle{std::make_shared<Bucket>()})->bucket;
  bucket.queue = queue.queue;
  bucket.max_rows = max_rows;
  bucket.cells = cells;
  bucket.totals = std::move(totals);
  bucket.generation = queue.queue->generation;
}

void set_graphs(BucketHandle& self, const Layouts& inputs, const Layouts& outputs,
                const BucketHandle& fallback, bool runs_ahead) {
  self.bucket->runs_ahead = runs_ahead;
  self.bucket->inputs = row_layouts(inputs);
  self.bucket->outputs = row_layouts(outputs);
  self.bucket->fallback = fallback.bucket;
  self.bucket->replicas.resize(self.bucket->queue->batches.size() / kBatchesPerReplica);
}

void add_replica(BucketHandle& self, const std::vector<GraphFields>& graphs,
                 const Addresses& pinned, const Addresses& staging, Address fault_counter) {
  Replica& replica = self.bucket->replicas.at(self.bucket->replica_count);
  for (const auto& [rows, handle, inputs, outputs] : graphs) {
    BatchGraph& graph = replica.graphs.emplace_back();
    graph.handle = reinterpret_cast<void*>(handle);
    graph.rows = rows;
    graph.inputs = inputs;
    graph.outputs = outputs;
    if (const auto& totals = self.bucket->totals; !totals.empty()) {
      graph.total = totals.at(replica.graphs.size() - 1);
      graph.longest = self.bucket->cells;
    }
  }
  for (int i = 0; i < kBatchesPerReplica; ++i) {
    replica.pinned[i] = reinterpret_cast<std::byte*>(pinned.at(i));
    replica.staging[i] = staging.at(i);
  }
  replica.fault_counter = reinterpret_cast<const std::uint32_t*>(fault_counter);
  self.bucket->crowding = 0;
  ++self.bucket->replica_count;
}

bool take_crowding(BucketHandle& self) {
  return self.bucket->wants_replica() && self.bucket->crowding.exchange(0);
}

void set_request(Work& work, const BucketHandle& bucket, std::size_t rows, std::size_t cells,
                 std::vector<std::size_t> extents) {
  work.kind = WorkKind::kRequest;
  work.request = {bucket.bucket, rows, cells, std::move(extents), work.request.slot};
}

void create_slot(SlotHandle* self, std::int64_t index, Address table, const Ranges& rows,
                 Address progress) {
  const auto use = std::make_shared<SlotUse>(SlotUse{reinterpret_cast<std::uint64_t*>(progress)});
  new (self) SlotHandle{index, table, {}, use};
  for (const auto& [begin, bytes] : rows)
    self->rows.push_back({begin, begin + bytes, Mode::kUpdate});
}

void set_scratch(QueueHandle& self, Frontend& frontend, const Ranges& ranges) {
  // No real address, since other work on the arrays waits for the requests that a batch serves.
  constexpr Address kStandIn = Address{1} << 62;
  std::vector<Access> exclusive;
  for (const auto& [begin, bytes] : ranges) {
    exclusive.push_back({kStandIn + begin, kStandIn + begin + bytes, Mode::kOrder});
  }
  frontend.pump().with_scheduler([&](Scheduler&) { self.queue->exclusive.swap(exclusive); });
}

void assign_reads(ReadSetHandle& self, Frontend& frontend, const Ranges& ranges) {
  frontend.pump().with_scheduler(
      [&](Scheduler& each) { each.read_sets().assign(self.set, ranges); });
}

// (batches by their rows, used, computed, waits, requests that wait for a batch)
nb::tuple batch_counters(Frontend& frontend, const QueueHandle& handle, bool reset) {
  BatchQueue& queue = *handle.queue;
  std::size_t queued = 0;
  const BatchCounters all = frontend.pump().with_scheduler([&](Scheduler&) {
    queue.requests.purge();
    queued = queue.requests.size();
    return reset ? std::exchange(queue.counters, {}) : queue.counters;
  });
  const Durations& waits = all.waits;
  return nb::make_tuple(all.batches_by_rows, all.used, all.computed,
                        nb::make_tuple(waits.count, waits.total, waits.least, waits.most), queued);
}

// A batch that has begun as a call. It is for the thread that makes that call, and may block.
class EagerBatch {
 public:
  EagerBatch(std::shared_ptr<Pump> pump, Operation& call)
      : pump_(std::move(pump)), call_(&call), batch_(*call.work.batch.batch) {
    // After a halt the loop may have dropped the tickets. Until we let go of the GIL, it cannot.
    if (pump_->with_scheduler([](Scheduler& each) { return bool(each.halted()); })) return;
    for (const BatchPart& part : batch_.parts) {
      const Work& work = part.request->work;
      const auto& ticket = static_cast<Ticket&>(*static_cast<ClientRecord*>(part.request->client));
      const auto is_on_device = [](const Transfer& each) { return each.device != 0; };
      const bool on_device = std::any_of(work.uploads.begin(), work.uploads.end(), is_on_device);
      tickets_.push_back(nb::borrow(ticket.object));
      requests.append(nb::make_tuple(ticket.plan, part.rows, work.request.extents, on_device));
    }
  }

  void upload(std::size_t first, std::size_t count, std::size_t rows, const Layouts& layouts,
              const Addresses& inputs, Address host) {
    const std::vector<RowLayout> shapes = row_layouts(layouts);
    BatchGraph graph;
    graph.rows = rows;
    graph.inputs = inputs;
    const auto begin = batch_.parts.begin() + first;
    BatchRows own{
        {begin, begin + count}, 0, &shapes, nullptr, &graph, reinterpret_cast<std::byte*>(host)};
    for (const BatchPart& part : own.parts) own.rows += part.rows;
    const GilRelease unlocked;
    if (Status status = pump_->upload_rows(*call_, own)) {
      throw std::runtime_error("the device refused a batch's inputs, with error " +
                               std::to_string(status));
    }
  }

  void settle(std::size_t index, nb::object outcome, bool failed, std::uint64_t whole_until) {
    Ticket& ticket = *nb::inst_ptr<Ticket>(tickets_.at(index));
    if (ticket.reaped || !call_) return;
    (failed ? ticket.error : ticket.result) = std::move(outcome);
    ticket.build_result.reset();
    ticket.stamp.whole_until = whole_until;
    if (failed) batch_.parts[index].failure = {Cause::kClient};
  }

  void end() {
    // Before the loop can hear of the end, so that it is the one to drop the arguments.
    tickets_.clear();
    requests.clear();
    Operation* const call = std::exchange(call_, nullptr);
    const GilRelease unlocked;
    if (call) pump_->end_call(*call, false);
  }

  nb::list requests;  // (route, rows, extents, whether any argument is on the device)

 private:
  std::shared_ptr<Pump> pump_;
  Operation* call_;
  Batch& batch_;
  std::vector<nb::object> tickets_;
};

std::optional<EagerBatch> begin_batch(Frontend& frontend, const QueueHandle& handle) {
  const auto pump = frontend.shared->pump;
  Operation* call;
  {
    const GilRelease unlocked;
    call = pump->begin_batch(*handle.queue);
  }
  return call ? std::optional(EagerBatch(pump, *call)) : std::nullopt;
}

}  // namespace

void define_batching(nb::module_& module, nb::class_<Work> work) {
  module.attr("BATCHES_PER_REPLICA") = kBatchesPerReplica;
  module.attr("OVERFLOWS_TO_GROW") = Bucket::kOverflowsToGrow;
  const auto any = nb::arg().none();
  nb::class_<SlotHandle>(module, "SlotHandle")
      .def("__init__", create_slot)
      .def("_add_to", &SlotHandle::add_to)
      .def_ro("index", &SlotHandle::index)
      .def_ro("_table", &SlotHandle::table)
      .def_rw("_is_open", &SlotHandle::is_open);
  nb::class_<ReadSetHandle>(module, "ReadSet")
      .def(nb::init<>())
      .def("assign", assign_reads)
      .def_prop_ro("stand_in",
                   [](ReadSetHandle& self) { return reinterpret_cast<Address>(self.set.get()); });
  nb::class_<QueueHandle>(module, "BatchQueue")
      .def(
          "__init__",
          [](QueueHandle* self, const std::string& label, std::size_t replicas, nb::handle sentry) {
            new (self) QueueHandle{std::make_shared<BatchQueue>(label_for(label), replicas)};
            self->queue->sentry = sentry.ptr();
          })
      .def("set_scratch", set_scratch)
      .def("outdate", [](QueueHandle& self) { ++self.queue->generation; });
  nb::class_<BucketHandle>(module, "Bucket")
      .def("__init__", create_bucket)
      .def("set_graphs", set_graphs)
      .def("add_replica", add_replica)
      .def("allow_replica",
           [](BucketHandle& self, bool may) { self.bucket->may_add_replica = may; })
      .def("take_crowding", take_crowding)
      .def("take_overflows", [](BucketHandle& self) { return self.bucket->overflows.exchange(0); })
      .def_prop_ro("max_rows", [](BucketHandle& self) { return self.bucket->max_rows; })
      .def_prop_ro("last_used", [](BucketHandle& self) { return self.bucket->last_used.load(); });
  nb::class_<EagerBatch>(module, "EagerBatch")
      .def_ro("requests", &EagerBatch::requests)
      .def("upload", &EagerBatch::upload)
      .def("settle", &EagerBatch::settle, nb::arg(), any, nb::arg(), nb::arg())
      .def("end", &EagerBatch::end);
  work.def("set_request", set_request);
  module.def("begin_batch", begin_batch);
  module.def("batch_counters", batch_counters);
}

}  // namespace aiogpu
