// Lets Python describe work piece by piece. The values have been checked already.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "autograd.hpp"
#include "core/issuing/graph_cache.hpp"
#include "core/issuing/pacing.hpp"
#include "core/lending/lender.hpp"
#include "core/ordering/hazards.hpp"
#include "plan.hpp"

namespace aiogpu {
namespace {

using Triple = std::array<std::uint32_t, 3>;

constexpr Nanoseconds kShort = 200 * kMicrosecond;

// Each value is a pointer's address or a scalar's bytes.
void add_launch(Work& work, Plan& plan, Triple grid, Triple block, std::uint32_t shared,
                const nb::list& values) {
  const Geometry geometry{{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared};
  const std::size_t base = work.add_launch(plan.kernel, geometry);
  for (std::size_t i = 0; i < plan.layouts.size(); ++i) {
    const ParameterLayout& layout = plan.layouts[i];
    const nb::object value = values[i];
    if (nb::isinstance<nb::int_>(value) && layout.size == sizeof(Address)) {
      work.set_pointer(base + layout.offset, nb::cast<Address>(value));
      continue;
    }
    const auto bytes = nb::cast<nb::bytes>(value);
    if (bytes.size() != layout.size) throw nb::value_error("a packed argument has the wrong size");
    std::memcpy(&work.parameters[base + layout.offset], bytes.c_str(), layout.size);
  }
}

// Returns what must be kept besides the launches, or None if any launch is declined.
nb::object bind_all(Work& work, nb::handle device_key, const nb::tuple& launches) {
  nb::list keep;
  nb::handle last_kernel;
  Plan* plan = nullptr;
  work.commands.reserve(launches.size());
  work.accesses.reserve(2 * launches.size());
  for (nb::handle launch : launches) {
    // A BoundKernel is a subclass of tuple. Python refuses a bare tuple, and so must we.
    if (!PyTuple_Check(launch.ptr()) || PyTuple_CheckExact(launch.ptr()) ||
        PyTuple_GET_SIZE(launch.ptr()) != kBoundKernelFields) {
      return nb::none();
    }
    const auto field = [&](int index) { return nb::handle(PyTuple_GET_ITEM(launch.ptr(), index)); };
    if (!field(0).is(last_kernel)) {
      const nb::object found = find_plan(field(0), device_key);
      if (!found) return nb::none();
      keep.append(found);
      plan = nb::cast<Plan*>(found);
      last_kernel = field(0);
    }
    const LaunchShape shape{field(2), field(3), field(4), field(5)};
    const nb::object owners = plan->bind(work, field(1), shape, launches.size() == 1);
    if (!owners) return nb::none();
    if (!owners.is(field(1))) keep.append(owners);
  }
  return keep;
}

void add_transfer(Work& work, Direction direction, Address data, std::size_t bytes, std::size_t run,
                  const std::vector<std::pair<std::size_t, std::ptrdiff_t>>& axes, std::size_t swap,
                  Address device, bool pinned, Sharing sharing) {
  HostView view{reinterpret_cast<std::byte*>(data), bytes, run, {}, swap};
  for (auto [extent, stride] : axes) view.axes.push_back({extent, stride});
  const std::size_t offset = device & kScratch ? device & ~kScratch
                             : pinned          ? 0
                                               : work.reserve(bytes);
  auto& transfers = direction == Direction::kToDevice ? work.uploads : work.downloads;
  transfers.push_back({std::move(view), device, offset, pinned, sharing});
}

// Short, independent launches that keep coming back are fastest as a graph's branches. Any others
// go through the scheduler one by one, which orders those that conflict.
void run_side_by_side(Work& work) {
  static RecentShapes recent;
  if (work.commands.size() < 2 || work.staged_bytes > 0) return;
  const bool all_short = std::all_of(work.commands.begin(), work.commands.end(), [](auto& command) {
    return expected_duration(command) < kShort;
  });
  const auto kernel_of = [](const Command& command) { return std::get<Launch>(command).kernel; };
  const bool repeats = recent.seen_before(shape_of(work.commands, work.issue_mode, kernel_of));
  const bool parallel = repeats && all_short && merge_if_independent(work);
  work.issue_mode = parallel ? IssueMode::kParallel : IssueMode::kSpread;
}

void add_access(Work& work, Address begin, std::size_t bytes, Mode mode, nb::handle tensor) {
  work.access(begin, bytes, mode);
  if (is_write(mode) && !tensor.is_none()) add_written_tensor(work, tensor);
}

void extend(Work& work, const Work& other) {
  for (const Command& command : other.commands) work.append(other, command);
  work.accesses.insert(work.accesses.end(), other.accesses.begin(), other.accesses.end());
  add_written_tensors(work, other);
}

// A recorded graph tends to touch the same few buffers again and again.
void drop_repeated_accesses(Work& work) {
  std::set<std::tuple<Address, Address, Mode>> seen;
  const auto repeats = [&](const Access& a) {
    return !seen.emplace(a.begin, a.end, a.mode).second;
  };
  auto& all = work.accesses;
  all.erase(std::remove_if(all.begin(), all.end(), repeats), all.end());
}

// Returns what to call when the array is freed. Any thread may.
nb::object allocates(Work& work, Address begin, std::size_t bytes) {
  work.new_array.reset(new NewArray{begin, begin + bytes});
  return nb::cpp_function([array = work.new_array] { array->is_freed = true; });
}

}  // namespace

nb::class_<Work> define_work(nb::module_& module) {
  module.attr("STAGING_BYTES") = kStagingBytes;

  nb::enum_<Mode>(module, "Mode")
      .value("READ", Mode::kRead)
      .value("UPDATE", Mode::kUpdate)
      .value("OVERWRITE", Mode::kOverwrite)
      .value("ATOMIC", Mode::kAtomic)
      .value("STORE", Mode::kStore)
      .value("ORDER", Mode::kOrder);

  module.attr("LARGEST_SNAPSHOT") = kLargestSnapshot;
  module.attr("SNAPSHOT_BUDGET") = kSnapshotBudget;
  nb::enum_<Sharing>(module, "Sharing")
      .value("COPIED", Sharing::kCopied)
      .value("LENT", Sharing::kLent)
      .value("EXCLUSIVE", Sharing::kExclusive);

  nb::enum_<Direction>(module, "Direction")
      .value("TO_DEVICE", Direction::kToDevice)
      .value("TO_HOST", Direction::kToHost);

  nb::enum_<WorkKind>(module, "WorkKind")
      .value("COMMANDS", WorkKind::kCommands)
      .value("BORROW", WorkKind::kBorrow)
      .value("LEASE", WorkKind::kLease)
      .value("SIGNAL", WorkKind::kSignal)
      .value("CALL", WorkKind::kCall);

  nb::enum_<IssueMode>(module, "IssueMode")
      .value("SLICED", IssueMode::kSliced)
      .value("WHOLE", IssueMode::kWhole)
      .value("PARALLEL", IssueMode::kParallel)
      .value("SPREAD", IssueMode::kSpread);

  return nb::class_<Work>(module, "Work")
      .def(
          "__init__",
          [](Work* self, const std::string& label) { (new (self) Work)->label = label_for(label); })
      .def("access", add_access, nb::arg(), nb::arg(), nb::arg(), nb::arg() = nb::none())
      .def("order_on",
           [](Work& work, nb::handle object, Mode mode) {
             work.order_on(reinterpret_cast<Address>(object.ptr()), mode);
           })
      .def("launch", add_launch)
      .def("bind_all", bind_all)
      .def("transfer", add_transfer)
      .def("reserve_scratch",
           [](Work& work, std::size_t bytes) {
             work.uses_scratch = true;
             return kScratch | work.reserve(bytes);
           })
      .def("copy", [](Work& work, Address target, Address source,
                      std::size_t bytes) { work.commands.push_back(Copy{target, source, bytes}); })
      .def("copy_rows",
           [](Work& work, Address target, Address source, std::size_t width, std::size_t rows,
              std::size_t target_pitch, std::size_t source_pitch) {
             work.commands.push_back(
                 RowCopy{target, source, width, rows, target_pitch, source_pitch});
           })
      .def("fill",
           [](Work& work, Address target, std::uint32_t value, int width, std::size_t count) {
             work.commands.push_back(Fill{target, value, width, count});
           })
      .def("prefetch",
           [](Work& work, Address memory, std::size_t bytes, bool to_host) {
             work.commands.push_back(Prefetch{memory, bytes, to_host});
           })
      .def("signal",
           [](Work& work, Address stream) {
             work.kind = WorkKind::kSignal;
             work.signalled = reinterpret_cast<Stream>(stream);
           })
      .def("extend", extend)
      .def("read_by_value",
           [](Work& work, Address data, std::size_t bytes) {
             work.by_value.push_back(HostView::packed(reinterpret_cast<std::byte*>(data), bytes));
             work.access(data, bytes, Mode::kRead);
           })
      .def("allocates", allocates)
      .def_rw("code", &Work::code)
      .def("drop_repeated_accesses", drop_repeated_accesses)
      .def("run_side_by_side", run_side_by_side)
      .def_prop_ro("scratch_to_allocate",
                   [](const Work& work) {
                     return work.uses_scratch && !work.fits_staging() ? work.staged_bytes : 0;
                   })
      .def_rw("kind", &Work::kind)
      .def_rw("issue_mode", &Work::issue_mode);
}

}  // namespace aiogpu
