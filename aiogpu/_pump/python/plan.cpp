#include "plan.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace aiogpu {
namespace {

constexpr std::uint64_t kWarp = 32;

// Most axes are 1, and a division is slow.
std::uint64_t divide_up(std::uint64_t a, std::uint64_t b) {
  return a <= b ? a > 0 : (a - 1) / b + 1;
}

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

using ElementFields = std::tuple<nb::object, std::uint32_t, std::uint32_t>;
using LayoutFields = std::tuple<ParameterKind, std::uint32_t, std::uint32_t, ElementFields,
                                std::uint32_t, std::uint32_t, Mode, bool>;
using Triple = std::array<std::uint32_t, 3>;

std::optional<Geometry> choose_geometry(const Limits& limits, const LaunchShape& shape,
                                        std::uint64_t& threads) {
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

}  // namespace

std::optional<Geometry> Plan::geometry(const LaunchShape& shape, std::uint64_t& threads) const {
  if (kernel.attributes.any()) return {};  // _work/geometry.py has more to check
  return choose_geometry(limits, shape, threads);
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
         Address module_address, Address state_address) {
        static std::uint64_t next_id = 1;
        Plan& plan = *new (self) Plan;
        plan.kernel.id = next_id++;
        plan.kernel.label = label_for(name);
        plan.kernel.function = reinterpret_cast<void*>(handle);
        plan.kernel.offsets = std::move(offsets);
        plan.kernel.token_offsets = std::move(token_offsets);
        plan.kernel.parameter_bytes = parameter_bytes;
        for (const auto& [kind, offset, size, element, whole_size, alignment, mode, pointers] :
             layouts) {
          const auto type = std::apply([](auto... each) { return ElementType{each...}; }, element);
          plan.layouts.push_back({kind, offset, size, type, whole_size, alignment, mode, pointers});
        }
        plan.limits = std::apply([](auto... each) { return Limits{each...}; }, limits);
        plan.function = function;
        plan.array_types = {device_array_type, host_array_type, ordinal};
        plan.kernel.module = module_address;
        plan.kernel.state = nb::cast<bool>(function.attr("uses_state")) ? state_address : 0;
        plan.casts_addresses = nb::cast<bool>(function.attr("casts_addresses"));
        plan.kernel.prints = nb::cast<bool>(function.attr("prints"));
        plan.kernel.is_loop_free = nb::cast<bool>(function.attr("is_loop_free"));
        const auto cluster = nb::cast<std::optional<Triple>>(function.attr("cluster"));
        plan.kernel.attributes = {nb::cast<bool>(function.attr("cooperative")),
                                  cluster.value_or(Triple{})};
      };

  const auto geometry = [](const Plan& plan, nb::handle size, nb::handle grid, nb::handle block,
                           nb::handle shared) -> nb::object {
    std::uint64_t threads;
    const auto chosen = choose_geometry(plan.limits, {size, grid, block, shared}, threads);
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
           "host_array_type"_a, "ordinal"_a, "module_address"_a, "state_address"_a)
      .def("geometry", geometry, "size"_a.none(), "grid"_a.none(), "block"_a.none(), "shared"_a)
      .def_ro("function", &Plan::function);
}

}  // namespace aiogpu
