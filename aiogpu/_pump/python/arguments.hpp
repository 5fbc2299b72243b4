// Reads the device's own arrays, NumPy arrays, PyTorch tensors and `Arg`.
// Each reader declines whatever _work/binding.py might treat in any other way.
#pragma once

#include <array>
#include <optional>

#include "common.hpp"

namespace aiogpu {

using Dimensions = std::array<std::uint64_t, 3>;

struct Span {
  Address begin = 0;
  std::size_t bytes = 0;
};

// The elements that an array must hold. All are null or 0 if any will do.
struct ElementType {
  nb::object dtype;
  std::uint32_t dlpack = 0;  // DLPack's code times 256, plus the bits
  std::uint32_t size = 0;
};

struct ArrayTypes {
  nb::object device;
  nb::object host;
  int ordinal;  // of the GPU, or -1 where a device array wraps a NumPy array
};

struct ArrayView {
  static constexpr int kMaxRank = 8;

  Address address = 0;
  Span extent;  // from its lowest byte to its highest
  std::size_t count = 0;
  std::size_t bytes = 0;
  bool packed = true;  // in C order
  bool on_device = true;
  bool read_only = false;
  bool immutable = false;  // host memory that nothing can change
  bool is_tensor = false;
  int rank = 0;
  std::array<std::uint64_t, kMaxRank> shape{};  // then zeros
  std::array<std::int64_t, kMaxRank> strides;   // in bytes, and unset beyond the rank
  nb::object owner;                             // what keeps the memory alive
};

// Declines an empty array. A packed CuPy array's rank, shape and strides are read only
// `with_shape`. This may run Python.
bool read_array(nb::handle value, const ArrayTypes& types, const ElementType& element,
                bool with_shape, ArrayView& view);

Address numpy_address(nb::handle array);
bool read_bytes(nb::handle value, Span& span);
bool read_count(nb::handle value, std::uint64_t& count);
// An int or a tuple of up to three, none of them 0.
bool read_dimensions(nb::handle value, Dimensions& dimensions);

// The fields of an `Arg`, borrowed from it.
struct ArgView {
  nb::handle value;
  std::optional<Mode> mode;  // if it replaces the signature's
  bool ordered = true;
  bool strided = false;
  nb::handle reads, writes;
};

// In bound.cpp, which also makes them.
bool is_arg(nb::handle value);
bool read_arg(nb::handle value, ArgView& view);

}  // namespace aiogpu
