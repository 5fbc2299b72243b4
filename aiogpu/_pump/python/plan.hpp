// How to bind one kernel's arguments, worked out once by _work/plan.py.
//
// `bind` accepts only the commonest values, and only when they are plainly right. It declines
// everything else, which _work/binding.py then converts or refuses with a reason.
#pragma once

#include <array>
#include <optional>

#include "arguments.hpp"

namespace aiogpu {

enum class ParameterKind { kArray, kSigned, kUnsigned, kFloat, kBool, kOther };

struct ParameterLayout {
  ParameterKind kind;
  std::uint32_t offset;
  std::uint32_t size;
  ElementType element;       // for a scalar, `dtype` is its NumPy type
  std::uint32_t whole_size;  // an array's bytes are a multiple of this
  std::uint32_t alignment;
  Mode mode;
  bool holds_pointers;
};

struct Limits {
  std::uint32_t max_threads;
  std::uint32_t best_block;
  std::uint32_t max_shared;
  std::array<std::uint32_t, 3> max_block;
  std::array<std::uint32_t, 3> max_grid;
};

struct LaunchShape {
  nb::handle size, grid, block, shared;
};

struct Plan {
  Kernel kernel;
  std::vector<ParameterLayout> layouts;
  Limits limits;
  nb::object function;
  ArrayTypes array_types;
  bool casts_addresses = false;

  // Null if the shape is invalid or empty. `threads` is what `size` asks for, or 0.
  std::optional<Geometry> geometry(const LaunchShape& shape, std::uint64_t& threads) const;
  // Returns what keeps the arrays alive. If it declines, that is a null object and the work is
  // unusable. This may run Python.
  nb::object bind(Work& work, nb::handle args, const LaunchShape& shape, bool allow_host_arrays);
};

// The kernel's plan for a device, or a null object if it is not loaded there.
nb::object find_plan(nb::handle kernel, nb::handle device_key);

}  // namespace aiogpu
