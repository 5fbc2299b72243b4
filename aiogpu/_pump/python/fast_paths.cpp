#include "fast_paths.hpp"

#include "arguments.hpp"

namespace aiogpu {
namespace {

Transfer host_rows(void* data, std::size_t bytes) {
  return {{static_cast<std::byte*>(data), bytes, bytes, {}, 0}, 0, 0, false};
}

nb::object dtype_of(nb::handle array) {
  static PyObject* const kDtype = intern("dtype");
  return attribute(array, kDtype);
}

}  // namespace

FastPaths::FastPaths() {
  const nb::module_ numpy = nb::module_::import_("numpy");
  array_type_ = numpy.attr("ndarray");
  empty_ = numpy.attr("empty");
}

void FastPaths::add(const nb::tuple& arrays, const nb::tuple& outputs, const Work& work,
                    nb::object family, nb::object make_result) {
  Path path{work, {}, {}, std::move(family), std::move(make_result)};
  for (nb::handle each : arrays) path.dtypes.push_back(dtype_of(each));
  for (nb::handle each : outputs) path.outputs.push_back({each.attr("shape"), dtype_of(each)});
  std::vector<Transfer> unused;
  if (read_arguments(arrays, unused)) paths_.try_emplace(shapes_, std::move(path));
}

FastPaths::Bound FastPaths::bind(Work& work, nb::handle captured, const nb::tuple& arrays,
                                 nb::handle call_number) {
  static PyObject* const kLastUsed = intern("last_used");
  const auto found = read_arguments(arrays, work.uploads) ? paths_.find(shapes_) : paths_.end();
  if (found == paths_.end()) return {};
  const Path& path = found->second;
  for (std::size_t i = 0; i < path.dtypes.size(); ++i) {
    const nb::object dtype = dtype_of(PyTuple_GET_ITEM(arrays.ptr(), i));
    if (!dtype.is(path.dtypes[i]) && !dtype.equal(path.dtypes[i])) return {};
  }

  work.label = path.work.label;
  work.set_rows(path.work.graphs, path.work.rows, path.work.length);
  work.accesses = path.work.accesses;
  for (const Transfer& each : work.uploads) {
    work.access(reinterpret_cast<Address>(each.host.data), each.host.bytes, Mode::kRead);
  }
  const nb::object outputs = nb::steal(PyTuple_New(path.outputs.size()));
  if (!outputs) throw nb::python_error();
  for (std::size_t i = 0; i < path.outputs.size(); ++i) {
    PyTuple_SET_ITEM(outputs.ptr(), i, new_output(path.outputs[i], work.downloads).release().ptr());
  }
  nb::setattr(path.family, kLastUsed, call_number);
  return {nb::make_tuple(arrays, outputs, path.family, captured),
          path.make_result.is_none() ? nb::borrow(PyTuple_GET_ITEM(outputs.ptr(), 0))
                                     : path.make_result(outputs)};
}

bool FastPaths::read_arguments(const nb::tuple& arrays, std::vector<Transfer>& uploads) {
  shapes_.clear();
  for (nb::handle array : arrays) {
    if (!array.type().is(array_type_)) return false;
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS)) return PyErr_Clear(), false;
    shapes_.push_back(view.ndim);
    shapes_.insert(shapes_.end(), view.shape, view.shape + view.ndim);
    uploads.push_back(host_rows(view.buf, view.len));
    PyBuffer_Release(&view);
  }
  return true;
}

nb::object FastPaths::new_output(const Output& output, std::vector<Transfer>& downloads) const {
  const nb::object array = empty_(output.shape, output.dtype);
  Span span;
  if (!read_bytes(array, span)) throw std::bad_alloc();  // the only way for a new array to fail
  downloads.push_back(host_rows(reinterpret_cast<void*>(span.begin), span.bytes));
  return array;
}

void define_fast_paths(nb::module_& module) {
  nb::class_<FastPaths>(module, "FastPaths")
      .def(nb::init<>())
      .def("add", &FastPaths::add, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("__len__", &FastPaths::size);
}

}  // namespace aiogpu
