// Everything in this folder runs with the GIL held, unless it is marked WithoutGil.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string>
#include <unordered_map>

#include "core/work.hpp"

namespace aiogpu {

namespace nb = nanobind;

// Those of BoundKernel: kernel, args, size, grid, block and shared_mem.
inline constexpr Py_ssize_t kBoundKernelFields = 6;

class GilRelease {
 public:
  // Python ends a daemon thread that asks for the GIL during its shutdown, by unwinding the stack.
  // That would abort the process here, so the thread waits for the end instead.
  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using WithoutGil = nb::call_guard<GilRelease>;

// A name made once and kept for good, so that looking it up costs one pointer comparison.
inline PyObject* intern(const char* name) { return PyUnicode_InternFromString(name); }

// The attribute, or a null object if there is none.
inline nb::object attribute(nb::handle object, PyObject* name) {
  PyObject* value = PyObject_GetAttr(object.ptr(), name);
  if (!value) PyErr_Clear();
  return nb::steal(value);
}

inline nb::object call(nb::handle function) {
  PyObject* result = PyObject_CallNoArgs(function.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// For a function that Python calls without nanobind.
template <class Body>
PyObject* raising_in_python(Body body) try {
  return body();
} catch (nb::python_error& error) {
  error.restore();
  return nullptr;
} catch (const std::bad_alloc& error) {
  return PyErr_Format(PyExc_MemoryError, "%s", error.what());
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

inline const Label* label_for(const std::string& text) {
  constexpr std::size_t kMaxLabels = 16384;
  static auto& labels = *new std::unordered_map<std::string, Label>;
  if (const auto found = labels.find(text); found != labels.end()) return &found->second;
  const std::string name = labels.size() < kMaxLabels ? text : "(other)";
  return &labels.try_emplace(name, Label{name, labels.size()}).first->second;
}

void define_bound(nb::module_& module);
void define_fingerprint(nb::module_& module);
void define_request_binder(nb::module_& module);
void define_plan(nb::module_& module);
nb::class_<Work> define_work(nb::module_& module);
void define_ticket(nb::module_& module);
void define_frontend(nb::module_& module);
void define_launch_method(nb::module_& module);
void define_calls(nb::module_& module);

}  // namespace aiogpu
