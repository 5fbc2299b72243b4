#include "tag.hpp"

#include <nanobind/stl/string.h>

namespace aiogpu {
namespace {

struct TagHandle {
  Tag tag;
};

PyObject* variable = nullptr;  // a ContextVar that holds a TagHandle or None
bool any_tag_made = false;

}  // namespace

Tag current_tag() {
  if (!any_tag_made) return nullptr;
  PyObject* found = nullptr;
  if (PyContextVar_Get(variable, nullptr, &found)) throw nb::python_error();
  const nb::object value = nb::steal(found);
  return value.is_none() ? nullptr : nb::cast<const TagHandle&>(value).tag;
}

void define_tag(nb::module_& module) {
  variable = PyContextVar_New("aiogpu.tag", Py_None);
  if (!variable) throw nb::python_error();
  module.attr("current_tag") = nb::handle(variable);
  nb::class_<TagHandle>(module, "Tag")
      .def("__init__",
           [](TagHandle* self, std::string name) {
             new (self) TagHandle{std::make_shared<const std::string>(std::move(name))};
             any_tag_made = true;
           })
      .def_prop_ro("name", [](const TagHandle& self) { return *self.tag; });
}

}  // namespace aiogpu
