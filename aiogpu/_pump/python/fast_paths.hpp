// Binds the usual call of a captured function: packed NumPy arrays, of shapes that it has had
// before. It declines any other call, which _runtime/capture/captured.py then checks in full.
#pragma once

#include <map>

#include "common.hpp"

namespace aiogpu {

class FastPaths {
 public:
  struct Bound {
    nb::object keep, result;
  };

  FastPaths();

  // For later calls whose arrays have these shapes and dtypes. `make_result` gets a tuple of the
  // outputs, and is None if the only output is the result.
  void add(const nb::tuple& arrays, const nb::tuple& outputs, const Work& work, nb::object family,
           nb::object make_result);
  std::size_t size() const { return paths_.size(); }

  // Makes the outputs, and sets the family's `last_used`. If it declines, `keep` is a null object
  // and the work is unusable. This may run Python.
  Bound bind(Work& work, nb::handle captured, const nb::tuple& arrays, nb::handle call_number);

 private:
  using Shapes = std::vector<Py_ssize_t>;  // each array's rank, and then its axes

  struct Output {
    nb::object shape, dtype;
  };

  struct Path {
    Work work;  // without the arrays
    std::vector<nb::object> dtypes;
    std::vector<Output> outputs;
    nb::object family, make_result;
  };

  bool read_arguments(const nb::tuple& arrays, std::vector<Transfer>& uploads);
  nb::object new_output(const Output& output, std::vector<Transfer>& downloads) const;

  nb::object array_type_, empty_;
  std::map<Shapes, Path> paths_;  // never replaced or removed, since a call may be using one
  Shapes shapes_;                 // that `read_arguments` found
};

void define_fast_paths(nb::module_& module);

}  // namespace aiogpu
