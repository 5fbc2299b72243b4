#include "fast_paths.hpp"

namespace aiogpu {
namespace {

// The start of PyArrayObject, which is part of NumPy's binary interface. The buffer protocol gives
// the same, but took a tenth of a call's time on the loop.
struct NumpyArray {
  static constexpr int kPacked = 1;  // NPY_ARRAY_C_CONTIGUOUS

  PyObject head;
  std::byte* data;
  int rank;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
  int flags;
};

const NumpyArray& fields_of(nb::handle array) {
  return *reinterpret_cast<NumpyArray*>(array.ptr());
}

Transfer host_rows(nb::handle array, std::size_t bytes) {
  return {{fields_of(array).data, bytes, bytes, {}, 0}, 0, 0, false};
}

// Set once, by `register_captured`.
ternaryfunc call_in_python;
nb::handle array_type, new_array;

// Answers a call without keywords before `Captured.__call__` would have begun to run.
PyObject* call_captured(PyObject* captured, PyObject* arrays, PyObject* keywords) try {
  static PyObject *const kFastPaths = intern("_fast_paths"), *const kNormal = intern("normal");
  const nb::object paths = keywords ? nb::object() : attribute(captured, kFastPaths);
  if (paths && nb::isinstance<FastPaths>(paths)) {
    nb::object future =
        nb::inst_ptr<FastPaths>(paths)->call(captured, nb::borrow<nb::tuple>(arrays), kNormal);
    if (!future.is_none()) return future.release().ptr();
  }
  return call_in_python(captured, arrays, keywords);
} catch (nb::python_error& error) {
  error.restore();
  return nullptr;
} catch (const std::bad_alloc& error) {
  return PyErr_Format(PyExc_MemoryError, "%s", error.what());
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<FastPaths>(self)->traverse(visit, arg) : 0;
}

void register_captured(nb::type_object type) {
  const nb::module_ numpy = nb::module_::import_("numpy");
  array_type = nb::getattr(numpy, "ndarray").release();
  new_array = nb::getattr(numpy, "empty").release();
  call_in_python =
      std::exchange(reinterpret_cast<PyTypeObject*>(type.ptr())->tp_call, call_captured);
}

}  // namespace

void FastPaths::add(const nb::tuple& arrays, const nb::tuple& outputs, const Work& work,
                    nb::object family, nb::object make_result) {
  const auto layout_of = [](nb::handle array) {
    return Layout{array.attr("shape"), array.attr("dtype"),
                  nb::cast<std::size_t>(array.attr("nbytes"))};
  };
  Path path{work, {}, {}, std::move(family), std::move(make_result)};
  for (nb::handle each : arrays) path.arguments.push_back(layout_of(each));
  for (nb::handle each : outputs) path.outputs.push_back(layout_of(each));
  if (read_shapes(arrays)) paths_.try_emplace(shapes_, std::move(path));
}

nb::object FastPaths::call(nb::handle captured, const nb::tuple& arrays, nb::handle priority) {
  const Path* path = find(arrays);
  if (!path) return nb::none();
  Frontend& frontend = *nb::inst_ptr<Frontend>(frontend_);
  nb::object keep, result;
  Inbox::Entry* entry = frontend.draft_fast_path(priority, [&](Work& work) {
    const nb::object outputs = bind(*path, arrays, work);
    keep = nb::make_tuple(arrays, outputs, path->family, captured);
    result = path->make_result.is_none() ? nb::borrow(PyTuple_GET_ITEM(outputs.ptr(), 0))
                                         : path->make_result(outputs);
    return true;
  });
  return entry ? frontend.post(*entry, keep, {}, result) : nb::none();
}

int FastPaths::traverse(visitproc visit, void* arg) const {
  for (const auto& [shapes, path] : paths_) {
    Py_VISIT(path.family.ptr());
    Py_VISIT(path.make_result.ptr());
  }
  return 0;
}

bool FastPaths::read_shapes(const nb::tuple& arrays) {
  shapes_.clear();
  for (nb::handle each : arrays) {
    if (!each.type().is(array_type)) return false;
    const NumpyArray& array = fields_of(each);
    if (!(array.flags & NumpyArray::kPacked)) return false;
    shapes_.push_back(array.rank);
    for (int axis = 0; axis < array.rank; ++axis) shapes_.push_back(array.shape[axis]);
  }
  return true;
}

const FastPaths::Path* FastPaths::find(const nb::tuple& arrays) {
  const auto found = read_shapes(arrays) ? paths_.find(shapes_) : paths_.end();
  if (found == paths_.end()) return nullptr;
  const auto has_dtype = [](const Layout& layout, nb::handle array) {
    const nb::handle dtype = fields_of(array).dtype;
    return dtype.is(layout.dtype) || dtype.equal(layout.dtype);
  };
  const auto& layouts = found->second.arguments;
  return std::equal(layouts.begin(), layouts.end(), arrays.begin(), has_dtype) ? &found->second
                                                                               : nullptr;
}

nb::object FastPaths::bind(const Path& path, const nb::tuple& arrays, Work& work) {
  work = path.work;
  for (std::size_t i = 0; i < path.arguments.size(); ++i) {
    const nb::handle array = PyTuple_GET_ITEM(arrays.ptr(), i);
    const HostView& rows =
        work.uploads.emplace_back(host_rows(array, path.arguments[i].bytes)).host;
    work.access(reinterpret_cast<Address>(rows.data), rows.bytes, Mode::kRead);
  }
  const nb::object outputs = nb::steal(PyTuple_New(path.outputs.size()));
  if (!outputs) throw nb::python_error();
  for (std::size_t i = 0; i < path.outputs.size(); ++i) {
    const Layout& layout = path.outputs[i];
    const nb::handle array = new_array(layout.shape, layout.dtype).release();
    PyTuple_SET_ITEM(outputs.ptr(), i, array.ptr());
    work.downloads.emplace_back(host_rows(array, layout.bytes)).sharing = Sharing::kExclusive;
  }
  return outputs;
}

void define_fast_paths(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("register_captured", register_captured);
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {}};
  nb::class_<FastPaths>(module, "FastPaths", nb::type_slots(slots))
      .def("add", &FastPaths::add, any, any, any, any, any)
      .def("call", &FastPaths::call, any, any, any)
      .def("__len__", &FastPaths::size);
}

}  // namespace aiogpu
