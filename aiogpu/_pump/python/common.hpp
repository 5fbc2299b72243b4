// Everything in this folder runs with the GIL held.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <unordered_map>

#include "../core/work.hpp"

namespace aiogpu {

namespace nb = nanobind;

// Those of BoundKernel: kernel, args, size, grid, block and shared_mem.
inline constexpr Py_ssize_t kBoundKernelFields = 6;

// A name made once and kept for good, so that looking it up costs one pointer comparison.
inline PyObject* intern(const char* name) { return PyUnicode_InternFromString(name); }

// The attribute, or a null object if there is none.
inline nb::object attribute(nb::handle object, PyObject* name) {
  PyObject* value = PyObject_GetAttr(object.ptr(), name);
  if (!value) PyErr_Clear();
  return nb::steal(value);
}

inline const Label* label_for(const std::string& text) {
  constexpr std::size_t kMaxLabels = 16384;
  static auto& labels = *new std::unordered_map<std::string, Label>;
  if (const auto found = labels.find(text); found != labels.end()) return &found->second;
  const std::string name = labels.size() < kMaxLabels ? text : "(other)";
  return &labels.try_emplace(name, Label{name, labels.size()}).first->second;
}

void define_bound(nb::module_& module);
void define_plan(nb::module_& module);
void define_work(nb::module_& module);
void define_ticket(nb::module_& module);
void define_frontend(nb::module_& module);
class Frontend;
void define_reports(nb::class_<Frontend>& type);

}  // namespace aiogpu
