// Submits the usual call of a captured function: packed NumPy arrays, of shapes that it has had
// before. It declines any other call, which _capture/captured.py then checks in full.
#pragma once

#include <map>

#include "frontend.hpp"

namespace aiogpu {

class FastPaths {
 public:
  explicit FastPaths(nb::object frontend) : frontend_(std::move(frontend)) {}

  // For later calls whose arrays have these shapes and dtypes. `make_result` gets a tuple of the
  // outputs, and is None if the only output is the result.
  void add(const nb::tuple& arrays, const nb::tuple& outputs, const Work& work, nb::object family,
           nb::object make_result);
  std::size_t size() const { return paths_.size(); }

  // The future, or None if it declines.
  nb::object call(nb::handle captured, const nb::tuple& arrays, nb::handle priority);
  // For the garbage collector: a result's containers are the user's, and may lead back here.
  int traverse(visitproc visit, void* arg) const;

 private:
  using Shapes = std::vector<Py_ssize_t>;  // each array's rank, and then its axes

  struct Layout {
    nb::object shape, dtype;
    std::size_t bytes;
  };

  struct Path {
    Work work;  // without the arrays
    std::vector<Layout> arguments, outputs;
    nb::object family, make_result;
  };

  bool read_shapes(const nb::tuple& arrays);
  const Path* find(const nb::tuple& arrays);
  // Returns the outputs, which it makes.
  static nb::object bind(const Path& path, const nb::tuple& arrays, Work& work);

  nb::object frontend_;
  std::map<Shapes, Path> paths_;  // never replaced or removed, since a call may be using one
  Shapes shapes_;                 // as `read_shapes` found them
};

}  // namespace aiogpu
