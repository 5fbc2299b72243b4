#include "request_binder.hpp"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "autograd.hpp"
#include "slot.hpp"

namespace aiogpu {
namespace {

constexpr int kRows = 0;

nb::object steal_or_clear(PyObject* result) {
  if (!result) PyErr_Clear();
  return nb::steal(result);
}

HostView view_of(const ArrayView& array, std::size_t item_size) {
  auto view = HostView::packed(reinterpret_cast<std::byte*>(array.address), array.bytes);
  if (array.packed) return view;
  view.run = item_size;
  for (int i = array.rank - 1; i >= 0; --i) {
    if (view.axes.empty() && array.strides[i] == static_cast<std::int64_t>(view.run)) {
      view.run *= array.shape[i];
    } else if (array.shape[i] > 1) {
      view.axes.push_back({array.shape[i], array.strides[i]});
    }
  }
  return view;
}

bool read_slot(Address table, nb::handle value, Work& work, decltype(ArrayView::extent)& index) {
  if (!nb::isinstance<SlotHandle>(value) || !nb::inst_ready(value)) return false;
  const SlotHandle& slot = *nb::inst_ptr<SlotHandle>(value);
  if (slot.table != table || !slot.is_open) return false;
  slot.add_to(work);
  index = {reinterpret_cast<Address>(&slot.index), sizeof slot.index};
  return true;
}

template <class Item, class Convert>
nb::object tuple_of(std::vector<Item>& items, Convert convert) {
  nb::object tuple = nb::steal(PyTuple_New(items.size()));
  if (!tuple) throw nb::python_error();
  for (std::size_t i = 0; i < items.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, convert(items[i]).release().ptr());
  return tuple;
}

bool are_same(nb::handle one, nb::handle other) {
  return one.is(other) || (one.type().is(other.type()) && one.equal(other));
}

}  // namespace

RequestBinder::Node RequestBinder::read_node(nb::handle fields) {
  if (fields.is_none()) return {Node::kConstant, {}, {}, {}, {}};
  if (nb::len(fields) == 5) {
    using Element = std::tuple<nb::object, std::uint32_t, std::uint32_t>;
    const auto [dtype, code, size] = nb::cast<Element>(fields[0]);
    Leaf leaf{{dtype, code, size},
              fields[1],
              nb::cast<std::vector<int>>(fields[2]),
              nb::cast<bool>(fields[3]),
              nb::cast<Address>(fields[4])};
    return {Node::kArray, std::move(leaf), {}, {}, {}};
  }
  const nb::object keys = fields[1];
  Node node{keys.is_none() ? Node::kSequence : Node::kMapping, {}, fields[0], {}, {}};
  if (!keys.is_none()) node.keys = nb::cast<std::vector<nb::object>>(keys);
  for (nb::handle each : nb::object(fields[2])) node.children.push_back(read_node(each));
  return node;
}

void RequestBinder::configure(nb::object frontend, nb::handle tree, nb::handle axes, bool joins,
                              nb::tuple array_types, nb::object allocate, nb::object current_stream,
                              nb::object on_grant) {
  clear();
  root_ = read_node(tree);
  for (nb::handle each : axes) {
    axes_.push_back({nb::cast<std::vector<std::size_t>>(each[0]), nb::cast<bool>(each[1])});
  }
  joins_ = joins;
  types_ = {array_types[0], array_types[1], nb::cast<int>(array_types[2])};
  frontend_ = std::move(frontend);
  blocks_ = {std::move(allocate), std::move(current_stream)};
  on_grant_ = std::move(on_grant);
}

void RequestBinder::add_route(std::vector<std::size_t> key, nb::tuple constants, nb::object owner,
                              const Work& work, nb::handle outputs, nb::object build,
                              nb::object build_on_device, bool may_grow) {
  constexpr std::size_t kMostRoutes = 4096;
  if (routes_.size() >= kMostRoutes) clear_routes();
  for (auto [it, end] = routes_.equal_range(key); it != end; ++it) {
    if (it->second->owner.is(owner)) return;
  }
  Route route{constants, owner, build, build_on_device, work, {}, may_grow};
  for (nb::handle each : outputs) {
    Output& output =
        route.outputs.emplace_back(Output{each[0], nb::cast<std::size_t>(each[1]), {}});
    for (const auto& e : nb::cast<std::vector<std::vector<std::int64_t>>>(each[2])) {
      output.extents.push_back({e.at(0), e.at(1), e.at(2), e.at(3), e.at(4)});
    }
  }
  routes_.emplace(std::move(key), std::make_shared<Route>(std::move(route)));
}

nb::object RequestBinder::call(nb::handle self, nb::handle args, nb::handle kwargs) {
  static PyObject *const kPriority = intern("priority"), *const kNormal = intern("normal");
  if (!frontend_ || routes_.empty()) return {};
  Frontend& frontend = *nb::inst_ptr<Frontend>(frontend_);
  const nb::handle priority = kwargs ? PyDict_GetItem(kwargs.ptr(), kPriority) : nullptr;
  const Node &positional = root_.children[0], &keywords = root_.children[1];
  if (!kwargs && !keywords.keys.empty()) return {};

  Call call = std::move(spare_call_);
  call.key.clear(), call.constants.clear(), call.values.clear();
  call.sizes.assign(axes_.size(), 0);
  call.on_device = false;
  std::shared_ptr<const Route> route;
  nb::object outputs, keep;
  Inbox::Entry* entry =
      frontend.draft_fast_path(priority ? priority : nb::handle(kNormal), [&](Work& work) {
        if (!read(positional, args, call, work) ||
            (kwargs && !read(keywords, kwargs, call, work, bool(priority))) ||
            !(route = find_route(call))) {
          return false;
        }
        if (work.request.slot && call.sizes[kRows] != 1) return false;
        const Work& shared = route->work;
        const nb::handle sentry = static_cast<PyObject*>(shared.request.bucket->queue->sentry);
        if (!nb::inst_ptr<Sentry>(sentry)->holds(false)) return false;
        work.label = shared.label;
        work.kind = WorkKind::kRequest;
        work.accesses.insert(work.accesses.end(), shared.accesses.begin(), shared.accesses.end());
        add_written_tensors(work, shared);
        work.request.bucket = shared.request.bucket;
        work.request.rows = call.sizes[kRows];
        work.request.is_returning = frontend.collector.is_resuming_from(route->owner);
        work.request.cells = 1;
        for (std::size_t axis = kRows + 1; axis < axes_.size(); ++axis)
          work.request.cells *= call.sizes[axis];
        for (std::size_t index : call.values) {
          HostView& view = work.uploads[index].host;
          view.bytes *= work.request.rows;
          if (work.request.rows > 1) view.axes.push_back({work.request.rows, 0});
        }
        call.keep.push_back(nb::borrow(self));
        if (!route->build_on_device.is_none()) {  // or else the function's call makes the results
          if (!(outputs = add_outputs(*route, call, work))) return false;
          call.keep.push_back(outputs);
        }
        keep = tuple_of(call.keep, [](nb::object& each) { return each; });
        return true;
      });
  call.keep.clear();
  const bool on_device = call.on_device;
  spare_call_ = std::move(call);
  if (!entry) return {};

  const nb::handle build = on_device ? route->build_on_device : route->build;
  const bool is_bare = outputs && build.is_none();
  const nb::handle result = is_bare ? nb::handle(PyTuple_GET_ITEM(outputs.ptr(), 0)) : outputs;
  return frontend.post(*entry, keep, route->owner, result, on_grant_,
                       outputs && !is_bare ? build : nb::handle());
}

// `skipped` is how many of a dict's entries are not arguments.
bool RequestBinder::read(const Node& node, nb::handle value, Call& call, Work& work,
                         std::size_t skipped) {
  const Py_ssize_t count = node.children.size();
  switch (node.kind) {
    case Node::kArray:
      return read_leaf(node.leaf, value, call, work);
    case Node::kConstant:
      call.constants.push_back(nb::borrow(value));
      return true;
    case Node::kSequence:
      if (!PyTuple_Check(value.ptr()) && !PyList_CheckExact(value.ptr())) return false;
      for (Py_ssize_t i = 0; PySequence_Fast_GET_SIZE(value.ptr()) == count; ++i) {
        if (i == count) return true;
        const nb::object item = nb::borrow(PySequence_Fast_GET_ITEM(value.ptr(), i));
        if (!read(node.children[i], item, call, work)) break;
      }
      return false;
    case Node::kMapping:
      if (!PyDict_CheckExact(value.ptr()) && !value.type().is(node.type)) return false;
      if (PyObject_Size(value.ptr()) != count + Py_ssize_t(skipped)) return PyErr_Clear(), false;
      for (Py_ssize_t i = 0; i < count; ++i) {
        const nb::object item = steal_or_clear(PyObject_GetItem(value.ptr(), node.keys[i].ptr()));
        if (!item || !read(node.children[i], item, call, work)) return false;
      }
  }
  return true;
}

bool RequestBinder::read_leaf(const Leaf& leaf, nb::handle value, Call& call, Work& work) {
  const int rank = leaf.is_value ? 0 : leaf.axes.size();
  ArrayView array;
  if (leaf.table || (rank == 0 && value.type().is(leaf.scalar_type))) {
    if (leaf.table ? !read_slot(leaf.table, value, work, array.extent)
                   : !read_bytes(value, array.extent))
      return false;
    array.address = array.extent.begin;
    array.bytes = array.extent.bytes;
    array.on_device = false;
    array.immutable = true;
    array.owner = nb::borrow(value);
  } else if (!read_array(value, types_, leaf.element, true, array) || array.rank != rank) {
    return false;
  }
  if (array.on_device && !array.packed) return false;

  for (int i = 0; i < rank; ++i) {
    const int axis = leaf.axes[i];
    if (axis != kRows) work.request.extents.push_back(array.shape[i]);
    if (axis < 0) {
      call.key.push_back(array.shape[i]);
      continue;
    }
    std::size_t& size = call.sizes[axis];
    if (size && size != array.shape[i] && !axes_[axis].is_ragged) return false;
    size = std::max<std::size_t>(size, array.shape[i]);
  }
  if (leaf.is_value) call.values.push_back(work.uploads.size());
  const bool is_exclusive = array.on_device || array.immutable;
  work.uploads.push_back({view_of(array, leaf.element.size), array.on_device ? array.address : 0, 0,
                          true, is_exclusive ? Sharing::kExclusive : Sharing::kCopied});
  if (!array.immutable) work.access(array.extent.begin, array.extent.bytes, Mode::kRead);
  work.follows_calls |= array.is_tensor && array.on_device;
  call.on_device |= array.on_device;
  call.keep.push_back(std::move(array.owner));
  return true;
}

std::shared_ptr<const RequestBinder::Route> RequestBinder::find_route(Call& call) {
  call.sizes[kRows] = std::max<std::size_t>(call.sizes[kRows], 1);
  call.key.push_back(1);
  for (std::size_t axis = kRows + 1; axis < axes_.size(); ++axis) {
    const auto& sizes = axes_[axis].sizes;
    const auto padded = std::lower_bound(sizes.begin(), sizes.end(), call.sizes[axis]);
    if (padded == sizes.end()) return nullptr;
    call.key.push_back(*padded);
  }
  for (auto [it, end] = routes_.equal_range(call.key); it != end; ++it) {
    const Route& route = *it->second;
    if (!std::equal(call.constants.begin(), call.constants.end(), route.constants.begin(),
                    are_same))
      continue;
    const Bucket& bucket = *route.work.request.bucket;
    const bool wants_rows = route.may_grow && bucket.overflows >= Bucket::kOverflowsToGrow;
    return wants_rows || bucket.wants_replica() ? nullptr : it->second;
  }
  return nullptr;
}

nb::object RequestBinder::add_outputs(const Route& route, Call& call, Work& work) {
  const nb::object outputs = nb::steal(PyTuple_New(route.outputs.size()));
  for (std::size_t i = 0; outputs && i < route.outputs.size(); ++i) {
    const Output& output = route.outputs[i];
    std::size_t bytes = output.item_size;
    call.shape.clear();
    for (const auto [extra, axis, offset, stride, scale] : output.extents) {
      const std::int64_t shifted = axis < 0 ? 0 : call.sizes[axis] + offset;
      const std::int64_t steps = shifted >= 0 ? shifted / stride : (shifted + 1) / stride - 1;
      const std::int64_t size = std::max<std::int64_t>(steps * scale + extra, 0);
      if (!call.shape.empty() || !joins_) work.request.extents.push_back(size);
      call.shape.push_back(size);
      bytes *= size;
    }
    Address address;
    nb::object made =
        call.on_device ? blocks_.take(bytes, address) : new_host_array(output.dtype, call.shape);
    if (!made) return {};
    if (call.on_device) {
      made = nb::make_tuple(tuple_of(call.shape, [](auto size) { return nb::int_(size); }), made,
                            address);
    } else {
      address = numpy_address(made);
    }
    PyTuple_SET_ITEM(outputs.ptr(), i, made.release().ptr());
    const auto view = HostView::packed(reinterpret_cast<std::byte*>(address), bytes);
    work.downloads.push_back({view, call.on_device ? address : 0, 0, true, Sharing::kExclusive});
  }
  return outputs;
}

int RequestBinder::traverse(visitproc visit, void* arg) const {
  Py_VISIT(on_grant_.ptr());
  for (const auto& [key, route] : routes_) {
    for (nb::handle each : {route->owner, route->build, route->build_on_device})
      Py_VISIT(each.ptr());
  }
  return 0;
}

void RequestBinder::clear() {
  clear_routes();
  axes_.clear();
  frontend_.reset();
  on_grant_.reset();
  blocks_ = {};
}

namespace {

PyObject* call_binder(PyObject* self, PyObject* args, PyObject* kwargs) {
  static PyObject* const kSubmit = intern("_submit");
  return raising_in_python([&] {
    nb::object future = nb::inst_ptr<RequestBinder>(self)->call(self, args, kwargs);
    if (future) return future.release().ptr();
    return PyObject_Call(nb::getattr(self, kSubmit).ptr(), args, kwargs);
  });
}

int traverse_binder(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<RequestBinder>(self)->traverse(visit, arg) : 0;
}

int clear_binder(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<RequestBinder>(self)->clear();
  return 0;
}

}  // namespace

void define_request_binder(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_binder)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse_binder)},
                                {Py_tp_clear, reinterpret_cast<void*>(clear_binder)},
                                {}};
  const auto some = nb::arg();
  const auto any = nb::arg().none();
  nb::class_<RequestBinder>(module, "RequestBinder", nb::type_slots(slots))
      .def(nb::init<>())
      .def("_configure", &RequestBinder::configure)
      .def("_add_route", &RequestBinder::add_route, some, some, some, some, some, any, any, some)
      .def("_clear", &RequestBinder::clear)
      .def("_clear_routes", &RequestBinder::clear_routes);
}

}  // namespace aiogpu
