// The extension module. _native.pyi describes it for Python.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <pthread.h>

#include "batching.hpp"
#include "devices/devices.hpp"
#include "frontend.hpp"
#include "tag.hpp"

namespace aiogpu {
namespace {

using namespace nb::literals;

// These hold the pump's share apart from Python's, so that no native thread ever needs the GIL.
struct DeviceHandle {
  std::shared_ptr<Resources> resources;
};

struct StreamsHandle {
  std::shared_ptr<StreamStock> stock;
};

// Binding a launch takes under a microsecond, and waking the pump about fifty.
void expect_launches(Frontend& frontend, std::size_t count) {
  if (count >= 16)
    frontend.pump().keep_awake(std::min<Nanoseconds>(count + 50, 1000) * kMicrosecond);
}

void define_device(nb::module_& module) {
  const WithoutGil unlocked;
  module.def("is_cuda_fault", is_cuda_fault);
  nb::class_<StreamsHandle>(module, "Streams");
  nb::class_<DeviceHandle>(module, "Device")
      .def_static(
          "cuda",
          [](int ordinal) {
            return DeviceHandle{std::make_shared<Resources>(open_cuda_device(ordinal))};
          },
          unlocked)
      .def_static("cpu",
                  [](bool reversed) {
                    return DeviceHandle{std::make_shared<Resources>(open_cpu_device(reversed))};
                  })
      .def(
          "reserve",
          [](DeviceHandle& self, std::size_t lanes) {
            return StreamsHandle{std::make_shared<StreamStock>(self.resources, lanes)};
          },
          unlocked)
      .def("describe",
           [](DeviceHandle& self, Status status) {
             // The text of a failed assert may be cut in the middle of a character.
             const std::string text = self.resources->device().describe(status);
             return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
           })
      .def(
          "forget_kernels", [](DeviceHandle& self) { self.resources->forget_kernels(); }, unlocked)
      .def(
          "enter_thread", [](DeviceHandle& self) { self.resources->device().enter_thread(); },
          unlocked)
      .def(
          "precede_default_stream",
          [](DeviceHandle& self, Address stream) {
            self.resources->device().precede_default_stream(reinterpret_cast<Stream>(stream));
          },
          unlocked)
      .def_prop_ro("call_stream",
                   [](DeviceHandle& self) {
                     return reinterpret_cast<Address>(self.resources->device().call_stream());
                   })
      .def_prop_ro("pinned_bytes",
                   [](DeviceHandle& self) { return self.resources->pinned_bytes(); });
}

}  // namespace

void define_frontend(nb::module_& module) {
  nb::enum_<Verdict>(module, "Verdict")
      .value("PROCEED", Verdict::kProceed)
      .value("DROP", Verdict::kDrop)
      .value("FAIL", Verdict::kFail);

  const auto create = [](Frontend* self, std::size_t max_streams, std::size_t max_pending,
                         int cores, bool timed, Nanoseconds watchdog, std::size_t trace_capacity,
                         bool serial, bool always_spin, nb::object new_future,
                         nb::object running_loop, nb::object on_collected, bool runs_callbacks) {
    PumpOptions options{max_streams, cores, timed, watchdog, trace_capacity, always_spin, serial};
    new (self)
        Frontend(options, max_pending, new_future, running_loop, on_collected, runs_callbacks);
  };
  const auto any = nb::arg().none();

  nb::class_<Frontend>(module, "Frontend")
      .def("__init__", create, "max_streams"_a, "max_pending"_a, "cores"_a, "timed"_a, "watchdog"_a,
           "trace_capacity"_a, "serial"_a, "always_spin"_a, "new_future"_a, "running_loop"_a,
           "on_collected"_a, "runs_callbacks"_a)
      .def("start",
           [](Frontend& self, StreamsHandle& streams, nb::object key, nb::object caller_streams,
              std::uint64_t resident_threads) {
             self.pump().with_scheduler(
                 [&](Scheduler& each) { each.set_resident_threads(resident_threads); });
             self.start(streams.stock, key, caller_streams);
           })
      .def("expect_launches", expect_launches)
      .def("replay", &Frontend::replay, any, any, any, any)
      .def("launch", &Frontend::launch, any, any, any, any, any, any, any)
      .def("submit", &Frontend::submit, any, any, any, any, any, any, any)
      .def("amend", &Frontend::amend)
      .def("reorder",
           [](Frontend& self) {
             self.pump().with_scheduler([](Scheduler& scheduler) { scheduler.reorder(); });
           })
      .def("pause",
           [](Frontend& self) { self.pump().with_scheduler(std::mem_fn(&Scheduler::pause)); })
      .def("unpause",
           [](Frontend& self) { self.pump().with_scheduler(std::mem_fn(&Scheduler::unpause)); })
      .def("has_paused",
           [](Frontend& self) {
             return self.pump().with_scheduler(std::mem_fn(&Scheduler::has_paused));
           })
      .def("resume", &Frontend::resume)
      .def("free_snapshots", [](Frontend& self) { self.shared->lender.trim(); })
      .def("check_health", [](Frontend& self) { return self.pump().check_health(); })
      .def("stop", [](Frontend& self) { self.pump().stop(); })
      .def(
          "join", [](Frontend& self, Nanoseconds timeout) { return self.pump().join(timeout); },
          WithoutGil())
      .def("detach", &Frontend::detach)
      .def_rw("fast_path", &Frontend::fast_path)
      .def_prop_ro("inherited", [](Frontend& self) { return self.shared->inherited(); })
      .def_prop_ro("pending", [](Frontend& self) { return &self.shared->pending; })
      .def_prop_ro("collector", [](Frontend& self) { return &self.collector; })
      .def_prop_ro("spinner", [](Frontend& self) { return &self.spinner; })
      .def_prop_ro("reports", [](Frontend& self) { return &self.reports; });
}

}  // namespace aiogpu

NB_MODULE(_native, module) {
  // What a closed runtime leaves in use on the device is leaked on purpose.
  nanobind::set_leak_warnings(false);
  pthread_atfork(nullptr, nullptr, [] { ++aiogpu::fork_generation; });
  const auto work = aiogpu::define_work(module);
  aiogpu::define_bound(module);
  aiogpu::define_fingerprint(module);
  aiogpu::define_guard(module);
  aiogpu::define_plan(module);
  aiogpu::define_request_binder(module);
  aiogpu::define_tag(module);
  aiogpu::define_ticket(module);
  aiogpu::define_futures(module);
  aiogpu::define_calls(module);
  aiogpu::define_device(module);
  aiogpu::define_pending(module);
  aiogpu::define_collector(module);
  aiogpu::define_spinner(module);
  aiogpu::define_reports(module);
  aiogpu::define_batching(module, work);
  aiogpu::define_frontend(module);
  aiogpu::define_launch_method(module);
}
