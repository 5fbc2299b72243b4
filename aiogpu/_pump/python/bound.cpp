// The common case of Kernel.bind, which a batch calls for every launch.
#include <algorithm>

#include "common.hpp"

namespace aiogpu {
namespace {

bool has_type_in(PyObject* types, PyObject* value) {
  return value == Py_None || PyLong_CheckExact(value) ||
         PySet_Contains(types, reinterpret_cast<PyObject*>(Py_TYPE(value))) == 1;
}

// Not bound through nanobind, whose dispatch would take longer than the work.
PyObject* bind_as_is(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (count != 2 + kBoundKernelFields || !PyType_Check(given[0]) || !PySet_Check(given[1])) {
    return PyErr_Format(PyExc_TypeError, "expected a tuple class, a set and the class's fields");
  }
  auto* const bound_type = reinterpret_cast<PyTypeObject*>(given[0]);
  PyObject* const* const fields = given + 2;
  PyObject* const args = fields[1];
  const auto as_is = [&](PyObject* value) { return has_type_in(given[1], value); };
  if (!PyTuple_CheckExact(args) || !std::all_of(fields + 2, fields + 5, as_is)) Py_RETURN_NONE;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); ++i) {
    if (!as_is(PyTuple_GET_ITEM(args, i))) Py_RETURN_NONE;
  }

  PyObject* bound = bound_type->tp_alloc(bound_type, kBoundKernelFields);
  if (!bound) return nullptr;
  for (Py_ssize_t i = 0; i < kBoundKernelFields; ++i)
    PyTuple_SET_ITEM(bound, i, Py_NewRef(fields[i]));
#if PY_VERSION_HEX >= 0x030e0000
  reinterpret_cast<PyTupleObject*>(bound)->ob_hash = -1;  // not worked out yet
#endif
  return bound;
}

}  // namespace

void define_bound(nb::module_& module) {
  static PyMethodDef functions[] = {
      {"bind_as_is", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(bind_as_is)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw nb::python_error();
}

}  // namespace aiogpu
