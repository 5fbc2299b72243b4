// Sums up a Triton launch's arguments, so that Python can look up what it made of such a launch.
//
// Launches with one fingerprint have one specialization. The rules themselves are in
// _providers/triton/arguments.py; this only tells apart at least as much as they do.
#include <cstdint>
#include <cstring>
#include <vector>

#include "common.hpp"

namespace aiogpu {
namespace {

using Words = std::vector<std::uint64_t>;

constexpr std::uint64_t kDivisor = 16;

std::uint64_t identity(const void* object) { return reinterpret_cast<std::uintptr_t>(object); }

nb::object method_result(nb::handle object, PyObject* name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name);
  if (!result) PyErr_Clear();
  return nb::steal(result);
}

// A PyTorch tensor or a CuPy array.
bool add_array(nb::handle array, Words& words) {
  static PyObject *const kDtype = intern("dtype"), *const kData = intern("data"),
                         *const kPointer = intern("ptr"), *const kPacked = intern("_c_contiguous"),
                         *const kDataPointer = intern("data_ptr"),
                         *const kIsPacked = intern("is_contiguous");
  static nb::handle tensor_type;  // the first one seen, which is then known without a lookup
  const bool is_cupy =
      !array.type().is(tensor_type) && !PyObject_HasAttr(array.ptr(), kDataPointer);
  if (!is_cupy && !tensor_type) tensor_type = array.type().inc_ref();
  const nb::object data = is_cupy ? attribute(array, kData) : method_result(array, kDataPointer);
  if (!data) return false;
  const nb::object address = is_cupy ? attribute(data, kPointer) : data;
  const nb::object packed = is_cupy ? attribute(array, kPacked) : method_result(array, kIsPacked);
  const nb::object dtype = attribute(array, kDtype);
  if (!address || !packed || !dtype || !PyLong_CheckExact(address.ptr())) return false;
  const bool aligned = PyLong_AsUnsignedLongLongMask(address.ptr()) % kDivisor == 0;
  words.push_back(identity(dtype.ptr()) | aligned | (packed.ptr() == Py_True) << 1);
  return true;
}

bool add_value(PyObject* value, bool is_passed, Words& words) {
  words.push_back(identity(Py_TYPE(value)));
  if (PyLong_CheckExact(value)) {
    int overflow;
    const long long n = PyLong_AsLongLongAndOverflow(value, &overflow);
    const int traits = (n == 1) | (n % kDivisor == 0) << 1 | (n == std::int32_t(n)) << 2;
    words.push_back(is_passed ? traits : n);
    return !overflow;
  }
  if (PyFloat_CheckExact(value)) {
    const double number = is_passed ? 0 : PyFloat_AS_DOUBLE(value);
    std::memcpy(&words.emplace_back(), &number, sizeof number);
    return true;
  }
  if (is_passed && value != Py_None && !PyBool_Check(value)) return add_array(value, words);
  words.push_back(identity(value));
  return true;
}

nb::object by_name(PyObject* names, PyObject* args) {
  if (PyDict_CheckExact(args)) return nb::steal(PyDict_Copy(args));
  if (!PyTuple_CheckExact(args) || PyTuple_GET_SIZE(args) > PyTuple_GET_SIZE(names)) return {};
  nb::object named = nb::steal(PyDict_New());
  for (Py_ssize_t i = 0; named && i < PyTuple_GET_SIZE(args); ++i) {
    if (PyDict_SetItem(named.ptr(), PyTuple_GET_ITEM(names, i), PyTuple_GET_ITEM(args, i)))
      return {};
  }
  return named;
}

PyObject* mark_of(PyObject* named, PyObject* passed) {
  Words words;
  words.reserve(3 * PyDict_GET_SIZE(named));
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(named, &position, &name, &value);) {
    words.push_back(identity(name));
    if (!PyUnicode_CheckExact(name) || !add_value(value, PySet_Contains(passed, name), words))
      Py_RETURN_NONE;
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), 8 * words.size());
}

// Not bound through nanobind, whose dispatch would take a good part of the time.
PyObject* fingerprint(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(given[0]) || !PyFrozenSet_Check(given[1]))
    return PyErr_Format(PyExc_TypeError, "expected a tuple, a frozenset and the arguments");
  const nb::object named = by_name(given[0], given[2]);
  if (!named) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  const nb::object mark = nb::steal(mark_of(named.ptr(), given[1]));
  return mark ? PyTuple_Pack(2, mark.ptr(), named.ptr()) : nullptr;
}

}  // namespace

void define_fingerprint(nb::module_& module) {
  static PyMethodDef functions[] = {
      {"fingerprint", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fingerprint)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw nb::python_error();
}

}  // namespace aiogpu
