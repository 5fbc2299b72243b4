// Lets Python hand its graphs to the pump, and submit calls to them.
#include "core/batching/captured.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "reports.hpp"

namespace aiogpu {
namespace {

// These hold the pump's share apart from Python's, so that no native thread ever needs the GIL.
struct FunctionHandle {
  std::shared_ptr<CapturedFunction> function;
};

struct SetHandle {
  std::shared_ptr<GraphSet> set;
};

using Layouts = std::vector<std::pair<std::size_t, std::size_t>>;
using Addresses = std::vector<Address>;
using GraphFields = std::tuple<std::size_t, Address, Addresses, Addresses>;

void create_set(SetHandle* self, const FunctionHandle& function, const Layouts& inputs,
                const Layouts& outputs, std::size_t length) {
  GraphSet& set = *(new (self) SetHandle{std::make_shared<GraphSet>()})->set;
  set.function = function.function;
  for (auto [runs, pitch] : inputs) set.inputs.push_back({runs, pitch});
  for (auto [runs, pitch] : outputs) set.outputs.push_back({runs, pitch});
  set.length = length;
  set.copies = std::vector<GraphSet::Copy>(set.function->batches.size() / kBatchesPerCopy);
}

void set_copy(SetHandle& self, std::size_t index, const std::vector<GraphFields>& graphs,
              const Addresses& pinned, const Addresses& staging) {
  GraphSet::Copy& copy = self.set->copies.at(index);
  for (const auto& [rows, handle, inputs, outputs] : graphs) {
    RowsGraph& graph = copy.graphs.emplace_back();
    graph.handle = reinterpret_cast<void*>(handle);
    graph.rows = rows;
    graph.inputs = inputs;
    graph.outputs = outputs;
  }
  for (int i = 0; i < kBatchesPerCopy; ++i) {
    copy.pinned[i] = reinterpret_cast<std::byte*>(pinned.at(i));
    copy.staging[i] = staging.at(i);
  }
}

void set_rows(Work& work, const SetHandle& graphs, std::size_t rows, std::size_t length) {
  work.kind = WorkKind::kRows;
  work.label = graphs.set->function->label;
  work.graphs = graphs.set;
  work.rows = rows;
  work.length = length;
}

// (batches by their rows, used, computed, waits, calls that wait for a batch)
nb::tuple batch_counters(Reports& reports, const FunctionHandle& handle, bool reset) {
  CapturedFunction& function = *handle.function;
  std::size_t queued = 0;
  const BatchCounters all = reports.pump().with_scheduler([&](Scheduler&) {
    for (const auto& set : function.waiting) {
      set->queue.purge();
      queued += set->queue.size();
    }
    return reset ? std::exchange(function.counters, {}) : function.counters;
  });
  const Durations& waits = all.waits;
  return nb::make_tuple(all.batches_by_rows, all.used, all.computed,
                        nb::make_tuple(waits.count, waits.total, waits.least, waits.most), queued);
}

}  // namespace

void define_captured(nb::module_& module, nb::class_<Reports> reports) {
  module.attr("BATCHES_PER_COPY") = kBatchesPerCopy;
  nb::class_<FunctionHandle>(module, "CapturedFunction")
      .def("__init__", [](FunctionHandle* self, const std::string& label, std::size_t copies) {
        new (self) FunctionHandle{std::make_shared<CapturedFunction>(label_for(label), copies)};
      });
  nb::class_<SetHandle>(module, "GraphSet")
      .def("__init__", create_set)
      .def("set_copy", set_copy)
      .def_prop_ro("last_used", [](const SetHandle& self) { return self.set->last_used.load(); });
  module.def("set_rows", set_rows);
  reports.def("batch_counters", batch_counters);
}

}  // namespace aiogpu
