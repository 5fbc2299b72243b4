// `Runtime.launch`, for the usual call. Python takes as long to fill in that method's keywords as
// the frontend takes to launch. Any other call goes to the method that this one wraps.
#include <Python.h>
#include <structmember.h>

#include "frontend.hpp"

namespace aiogpu {
namespace {

struct LaunchMethod {
  PyObject head;
  vectorcallfunc call;
  PyObject *attributes, *weak_references, *wrapped, *kernel_type;
};

enum Keyword { kSize, kGrid, kBlock, kShared, kPriority, kCooperative, kCluster, kAfter, kCount };

// Null if the frontend does not take the call.
nb::object launch(const LaunchMethod& method, PyObject* const* given, PyObject* names) {
  static PyObject* const kFrontend = intern("_frontend");
  static const nb::handle kFrontendType = nb::type<Frontend>();
  static const std::array<PyObject*, kCount> kNames{
      intern("size"),     intern("grid"),        intern("block"),   intern("shared_mem"),
      intern("priority"), intern("cooperative"), intern("cluster"), intern("after")};
  static const std::array<PyObject*, kCount> kDefaults{
      Py_None,          Py_None,  Py_None, PyLong_FromLong(0),
      intern("normal"), Py_False, Py_None, PyTuple_New(0)};

  const nb::handle runtime = given[0], kernel = given[1], args = given[2];
  if (!kernel.type().is(method.kernel_type)) return {};
  auto values = kDefaults;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    const auto name = std::find(kNames.begin(), kNames.end(), PyTuple_GET_ITEM(names, i));
    if (name == kNames.end()) return {};
    values[name - kNames.begin()] = given[3 + i];
  }
  if (!std::equal(values.begin() + kCooperative, values.end(), kDefaults.begin() + kCooperative))
    return {};
  const nb::object frontend = attribute(runtime, kFrontend);
  if (!frontend || !frontend.type().is(kFrontendType)) return {};
  nb::object future =
      nb::inst_ptr<Frontend>(frontend)->launch(kernel, args, values[kSize], values[kGrid],
                                               values[kBlock], values[kShared], values[kPriority]);
  return future.is_none() ? nb::object() : future;
}

PyObject* call_method(PyObject* self, PyObject* const* given, std::size_t count, PyObject* names) {
  const auto& method = *reinterpret_cast<LaunchMethod*>(self);
  return raising_in_python([&] {
    nb::object future =
        PyVectorcall_NARGS(count) == 3 && names ? launch(method, given, names) : nb::object();
    return future ? future.release().ptr()
                  : PyObject_Vectorcall(method.wrapped, given, count, names);
  });
}

PyObject* bind_method(PyObject* self, PyObject* runtime, PyObject*) {
  return runtime ? PyMethod_New(self, runtime) : Py_NewRef(self);
}

}  // namespace

void define_launch_method(nb::module_& module) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(LaunchMethod, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(LaunchMethod, attributes), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(LaunchMethod, weak_references), READONLY,
       nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind_method)},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec{"aiogpu._pump._native.LaunchMethod", sizeof(LaunchMethod), 0,
                          Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                              Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          slots};
  auto* const type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!type) throw nb::python_error();

  // There is one, and it is never freed.
  module.def("launch_method", [type](nb::object wrapped, nb::object kernel_type) {
    auto* const method = reinterpret_cast<LaunchMethod*>(PyType_GenericAlloc(type, 0));
    if (!method) throw nb::python_error();
    method->call = call_method;
    method->wrapped = wrapped.release().ptr();
    method->kernel_type = kernel_type.release().ptr();
    return nb::borrow(&method->head);
  });
}

}  // namespace aiogpu
