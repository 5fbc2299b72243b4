// The base class of `Captured`. It submits a call if its arrays are plainly right and its bucket
// has a route. It passes any other to `_submit`, and _capture/signature.py has the rules in full.
#pragma once

#include <map>

#include "frontend.hpp"
#include "results.hpp"

namespace aiogpu {

class RequestBinder {
 public:
  // Their arguments are described in _native.pyi.
  void configure(nb::object frontend, nb::handle tree, nb::handle axes, bool joins,
                 nb::tuple array_types, nb::object allocate, nb::object current_stream,
                 nb::object on_grant);
  void add_route(std::vector<std::size_t> key, nb::tuple constants, nb::object route,
                 const Work& work, nb::handle outputs, nb::object build, nb::object build_on_device,
                 bool may_grow);
  void clear_routes() { std::exchange(routes_, {}); }

  // The future, or a null object if it declines.
  nb::object call(nb::handle self, nb::handle args, nb::handle kwargs);
  // For the garbage collector: a result's containers are the user's, and may lead back here.
  int traverse(visitproc visit, void* arg) const;
  void clear();

 private:
  struct Leaf {
    ElementType element;
    nb::object scalar_type;
    std::vector<int> axes;  // which free axis each is, or -1
    bool is_value;
    Address table;  // if it is a slot
  };

  struct Node {
    enum Kind { kArray, kConstant, kSequence, kMapping } kind;
    Leaf leaf;
    nb::object type;
    std::vector<nb::object> keys;
    std::vector<Node> children;
  };

  struct Axis {
    std::vector<std::size_t> sizes;
    bool is_ragged;
  };

  struct Extent {  // as in _capture/results.py
    std::int64_t extra, axis, offset, stride, scale;
  };

  struct Output {
    nb::object dtype;
    std::size_t item_size;
    std::vector<Extent> extents;
  };

  struct Route {
    nb::tuple constants;
    nb::object owner, build, build_on_device;
    Work work;  // without the arrays
    std::vector<Output> outputs;
    bool may_grow;
  };

  // What is known of the call that is being bound.
  struct Call {
    std::vector<std::size_t> key, sizes;
    std::vector<nb::object> constants;
    std::vector<std::size_t> values;  // which uploads are one number for every row
    std::vector<nb::object> keep;
    std::vector<Py_ssize_t> shape;  // of the result that is being made
    bool on_device;
  };

  static Node read_node(nb::handle fields);
  bool read(const Node& node, nb::handle value, Call& call, Work& work, std::size_t skipped = 0);
  bool read_leaf(const Leaf& leaf, nb::handle value, Call& call, Work& work);
  std::shared_ptr<const Route> find_route(Call& call);
  // Returns a tuple with a host array, or else (shape, block, address), for each. Null if that
  // would block.
  nb::object add_outputs(const Route& route, Call& call, Work& work);

  nb::object frontend_, on_grant_;
  ResultBlocks blocks_;
  Node root_;
  std::vector<Axis> axes_;
  bool joins_ = false;
  ArrayTypes types_;
  // By the fixed sizes and then the padded ones. Those of one key differ in their constants.
  std::multimap<std::vector<std::size_t>, std::shared_ptr<const Route>> routes_;
  Call spare_call_;  // only for its buffers
};

}  // namespace aiogpu
