#include "plan.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <limits>

namespace aiogpu {
namespace {

using Dimensions = std::array<std::uint64_t, 3>;

constexpr std::uint64_t kWarp = 32;

struct Span {
  Address begin = 0;
  std::size_t bytes = 0;
};

bool read_count(nb::handle value, std::uint64_t& count) {
  if (!value || !PyLong_CheckExact(value.ptr())) return false;
  int overflow;
  const long long number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  count = number;
  return number >= 0;
}

bool read_dimensions(nb::handle value, Dimensions& dimensions) {
  dimensions = {1, 1, 1};
  if (!PyTuple_CheckExact(value.ptr())) return read_count(value, dimensions[0]) && dimensions[0];
  const Py_ssize_t rank = PyTuple_GET_SIZE(value.ptr());
  if (rank < 1 || rank > 3) return false;
  for (Py_ssize_t i = 0; i < rank; ++i) {
    if (!read_count(PyTuple_GET_ITEM(value.ptr(), i), dimensions[i]) || !dimensions[i])
      return false;
  }
  return true;
}

std::uint64_t divide_up(std::uint64_t a, std::uint64_t b) { return a / b + (a % b != 0); }

// Rows of a whole warp keep accesses coalesced; the other axes share what threads are left.
Dimensions choose_block(const Dimensions& size, const Limits& limits) {
  const std::uint64_t budget = limits.best_block;
  if (size[1] == 1 && size[2] == 1) {
    return {std::min(budget, divide_up(std::min(size[0], budget), kWarp) * kWarp), 1, 1};
  }
  Dimensions block{std::min({size[0], kWarp, budget}), 1, 1};
  for (int axis : {1, 2, 0}) {
    while (block[axis] < size[axis] && 2 * block[0] * block[1] * block[2] <= budget &&
           2 * block[axis] <= limits.max_block[axis]) {
      block[axis] *= 2;
    }
  }
  return block;
}

bool read_buffer(nb::handle object, bool writable, Span& span) {
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view,
                         PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0))) {
    PyErr_Clear();
    return false;
  }
  span = {reinterpret_cast<Address>(view.buf), static_cast<std::size_t>(view.len)};
  PyBuffer_Release(&view);
  return true;
}

bool read_cupy_array(nb::handle array, int ordinal, std::size_t item_size, Span& span) {
  static PyObject *const kContiguous = intern("_c_contiguous"), *const kData = intern("data"),
                         *const kPointer = intern("ptr"), *const kDevice = intern("device_id"),
                         *const kSize = intern("size");
  const nb::object data = attribute(array, kData);
  std::uint64_t device;
  return data && attribute(array, kContiguous).ptr() == Py_True &&
         read_count(attribute(data, kDevice), device) && static_cast<int>(device) == ordinal &&
         read_count(attribute(data, kPointer), span.begin) &&
         read_count(attribute(array, kSize), span.bytes) && (span.bytes *= item_size);
}

template <class T>
bool store(std::byte* target, T value) {
  std::memcpy(target, &value, sizeof value);
  return true;
}

bool pack_scalar(const ParameterLayout& layout, PyObject* value, std::byte* target) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(value)) == layout.type.ptr()) {
    Span span;
    if (!read_buffer(value, false, span) || span.bytes != layout.size) return false;
    std::memcpy(target, reinterpret_cast<void*>(span.begin), layout.size);
    return true;
  }
  if (layout.kind == ParameterKind::kBool)
    return PyBool_Check(value) && store(target, value == Py_True);

  int overflow = 0;
  const bool is_int = PyLong_CheckExact(value);
  const long long integer = is_int ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
  if (overflow) return false;
  if (layout.kind == ParameterKind::kFloat && (is_int || PyFloat_CheckExact(value))) {
    const double number = is_int ? static_cast<double>(integer) : PyFloat_AS_DOUBLE(value);
    if (layout.size == sizeof(double)) return store(target, number);
    return layout.size == sizeof(float) && std::abs(number) <= std::numeric_limits<float>::max() &&
           store(target, static_cast<float>(number));
  }
  const bool is_signed = layout.kind == ParameterKind::kSigned;
  if (!is_int || layout.size > 8 || !(is_signed || layout.kind == ParameterKind::kUnsigned))
    return false;
  const long long excess = integer >> std::min(8 * layout.size - is_signed, 63u);
  if (excess != 0 && !(is_signed && excess == -1)) return false;
  std::memcpy(target, &integer, layout.size);  // little-endian, like every CUDA host
  return true;
}

// Returns the array's place in scratch memory, or 0 if it is large or overlaps another.
Address stage(Work& work, Span span, bool writes) {
  for (const Transfer& other : work.uploads) {
    const auto begin = reinterpret_cast<Address>(other.host.data);
    if (span.begin < begin + other.host.bytes && begin < span.begin + span.bytes) return 0;
  }
  const std::size_t offset = work.reserve(span.bytes);
  if (!work.fits_staging()) return 0;
  const HostView view{reinterpret_cast<std::byte*>(span.begin), span.bytes, span.bytes, {}, 0};
  work.uses_scratch = true;
  work.uploads.push_back({view, kScratch | offset, offset, false});
  if (writes) work.downloads.push_back(work.uploads.back());
  return kScratch | offset;
}

using LayoutFields = std::tuple<ParameterKind, std::uint32_t, std::uint32_t, nb::object,
                                std::uint32_t, std::uint32_t, Mode>;
using Triple = std::array<std::uint32_t, 3>;

}  // namespace

std::optional<Geometry> Plan::geometry(const LaunchShape& shape, std::uint64_t& threads) const {
  Dimensions grid, block, size;
  std::uint64_t shared;
  threads = 0;
  if (shape.size.is_none() == shape.grid.is_none()) return {};
  if (!read_count(shape.shared, shared) || shared > limits.max_shared) return {};
  if (shape.size.is_none()) {
    if (!read_dimensions(shape.grid, grid) || !read_dimensions(shape.block, block)) return {};
  } else {
    if (!read_dimensions(shape.size, size)) return {};
    if (shape.block.is_none()) {
      block = choose_block(size, limits);
    } else if (!read_dimensions(shape.block, block)) {
      return {};
    }
    for (int axis = 0; axis < 3; ++axis) grid[axis] = divide_up(size[axis], block[axis]);
    threads = size[0] * size[1] * size[2];
  }
  Geometry geometry;
  for (int axis = 0; axis < 3; ++axis) {
    if (grid[axis] > limits.max_grid[axis] || block[axis] > limits.max_block[axis]) return {};
    geometry.grid[axis] = grid[axis];
    geometry.block[axis] = block[axis];
  }
  if (block[0] * block[1] * block[2] > limits.max_threads) return {};
  geometry.shared = shared;
  return geometry;
}

bool Plan::bind(Work& work, nb::handle args, const LaunchShape& shape, bool allow_host_arrays) {
  static PyObject* const kDtype = intern("dtype");
  if (!PyTuple_CheckExact(args.ptr()) ||
      static_cast<std::size_t>(PyTuple_GET_SIZE(args.ptr())) != layouts.size()) {
    return false;
  }
  std::uint64_t threads;
  const auto chosen = geometry(shape, threads);
  if (!chosen) return false;

  const std::size_t base = work.add_launch(kernel, *chosen);
  std::size_t longest = 0;
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const ParameterLayout& layout = layouts[i];
    const nb::handle value = PyTuple_GET_ITEM(args.ptr(), i);
    if (layout.kind != ParameterKind::kArray) {
      if (!pack_scalar(layout, value.ptr(), &work.parameters[base + layout.offset])) return false;
      continue;
    }
    const bool on_device = value.type().is(device_array_type);
    if (!on_device && !(allow_host_arrays && value.type().is(host_array_type))) return false;
    if (!attribute(value, kDtype).is(layout.type)) return false;
    const bool writes = layout.mode != Mode::kRead;
    Span span;
    const bool read = on_device && ordinal >= 0
                          ? read_cupy_array(value, ordinal, layout.element_size, span)
                          : read_buffer(value, writes, span);
    if (!read || span.bytes == 0) return false;
    const Address address = on_device ? span.begin : stage(work, span, writes);
    if (address == 0 || address % layout.alignment != 0) return false;
    work.set_pointer(base + layout.offset, address);
    work.access(span.begin, span.bytes, layout.mode);
    longest = std::max(longest, span.bytes / layout.element_size);
  }
  return warned_of_size || longest == 0 || threads <= longest;
}

nb::object find_plan(nb::handle kernel, nb::handle device_key) {
  static PyObject* const kPlans = intern("_plans");
  const nb::object plans = attribute(kernel, kPlans);
  if (!plans || !PyDict_Check(plans.ptr())) return {};
  return nb::borrow(PyDict_GetItem(plans.ptr(), device_key.ptr()));
}

void define_plan(nb::module_& module) {
  nb::enum_<ParameterKind>(module, "ParameterKind")
      .value("ARRAY", ParameterKind::kArray)
      .value("SIGNED", ParameterKind::kSigned)
      .value("UNSIGNED", ParameterKind::kUnsigned)
      .value("FLOAT", ParameterKind::kFloat)
      .value("BOOL", ParameterKind::kBool)
      .value("OTHER", ParameterKind::kOther);

  const auto create =
      [](Plan* self, const std::string& name, Address handle,
         const std::vector<LayoutFields>& layouts, std::vector<std::uint32_t> offsets,
         std::vector<std::uint32_t> token_offsets, std::uint32_t parameter_bytes,
         std::tuple<std::uint32_t, std::uint32_t, std::uint32_t, Triple, Triple> limits,
         nb::object function, nb::object device_array_type, nb::object host_array_type, int ordinal,
         Address module_address) {
        static std::uint64_t next_id = 1;
        Plan& plan = *new (self) Plan;
        plan.kernel.id = next_id++;
        plan.kernel.label = label_for(name);
        plan.kernel.function = reinterpret_cast<void*>(handle);
        plan.kernel.offsets = std::move(offsets);
        plan.kernel.token_offsets = std::move(token_offsets);
        plan.kernel.parameter_bytes = parameter_bytes;
        for (const auto& fields : layouts) {
          plan.layouts.push_back(
              std::apply([](auto... each) { return ParameterLayout{each...}; }, fields));
        }
        plan.limits = std::apply([](auto... each) { return Limits{each...}; }, limits);
        plan.function = function;
        plan.device_array_type = device_array_type;
        plan.host_array_type = host_array_type;
        plan.ordinal = ordinal;
        plan.kernel.module = module_address;
      };

  const auto geometry = [](const Plan& plan, nb::handle size, nb::handle grid, nb::handle block,
                           nb::handle shared) -> nb::object {
    std::uint64_t threads;
    const auto chosen = plan.geometry({size, grid, block, shared}, threads);
    if (!chosen) return nb::none();
    const auto triple = [](const std::uint32_t* axes) {
      return nb::make_tuple(axes[0], axes[1], axes[2]);
    };
    return nb::make_tuple(triple(chosen->grid), triple(chosen->block));
  };

  using namespace nb::literals;
  nb::class_<Plan>(module, "Plan")
      .def("__init__", create, "name"_a, "handle"_a, "layouts"_a, "offsets"_a, "token_offsets"_a,
           "parameter_bytes"_a, "limits"_a, "function"_a, "device_array_type"_a,
           "host_array_type"_a, "ordinal"_a, "module_address"_a)
      .def("geometry", geometry, "size"_a.none(), "grid"_a.none(), "block"_a.none(), "shared"_a)
      .def_ro("function", &Plan::function)
      .def_rw("warned_of_size", &Plan::warned_of_size);
}

}  // namespace aiogpu
