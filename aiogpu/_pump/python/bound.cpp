// The common cases of `Arg(...)` and `Kernel.bind(...)`, which in Python cost more than a launch.
#include <algorithm>

#include "arguments.hpp"

namespace aiogpu {
namespace {

enum ArgField { kValue, kAccess, kStrided, kReads, kWrites, kArgFields };

// Set once, by `register_arg`.
PyTypeObject* arg_type;
PyObject* field_names[kArgFields];
PyObject* field_descriptors[kArgFields];

// An `Arg` is frozen, so it goes on holding the value.
nb::handle field_of(nb::handle arg, ArgField field) {
  PyObject* const descriptor = field_descriptors[field];
  PyObject* const value = Py_TYPE(descriptor)->tp_descr_get(descriptor, arg.ptr(), nullptr);
  if (!value) throw nb::python_error();
  return nb::handle(value).dec_ref();
}

bool read_access(nb::handle name, ArgView& view) {
  static PyObject *const kRead = intern("read"), *const kWrite = intern("write"),
                         *const kAtomic = intern("atomic"), *const kNone = intern("none");
  if (name.is(kRead)) view.mode = Mode::kRead;
  if (name.is(kWrite)) view.mode = Mode::kStore;
  if (name.is(kAtomic)) view.mode = Mode::kAtomic;
  view.ordered = !name.is(kNone);
  return view.mode || !view.ordered || name.is_none();
}

// The class's own __init__, which has the checks and their messages.
PyObject* make_arg_in_python(PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  nb::list positional;
  nb::dict named;
  for (Py_ssize_t i = 0; i < count; ++i) positional.append(nb::handle(given[i]));
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i)
    named[nb::handle(PyTuple_GET_ITEM(keywords, i))] = nb::handle(given[count + i]);
  return PyType_Type.tp_call(reinterpret_cast<PyObject*>(arg_type), nb::tuple(positional).ptr(),
                             named.ptr());
}

PyObject* make_arg(PyObject*, PyObject* const* given, std::size_t flags, PyObject* keywords) try {
  static PyObject* const kNoArrays = PyTuple_New(0);
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  if (count != 1) return make_arg_in_python(given, count, keywords);
  nb::handle fields[kArgFields] = {given[0], Py_None, Py_False, kNoArrays, kNoArrays};
  nb::object copies[kArgFields];
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    const auto name =
        std::find(field_names + kAccess, std::end(field_names), PyTuple_GET_ITEM(keywords, i));
    const auto field = name - field_names;
    nb::handle value = given[1 + i];
    if (field == kArgFields) return make_arg_in_python(given, count, keywords);
    if (field >= kReads && PyList_CheckExact(value.ptr())) value = copies[field] = nb::tuple(value);
    fields[field] = value;
  }
  ArgView unused;
  if (!read_access(fields[kAccess], unused) || !PyTuple_CheckExact(fields[kReads].ptr()) ||
      !PyTuple_CheckExact(fields[kWrites].ptr())) {
    return make_arg_in_python(given, count, keywords);
  }
  PyObject* const arg = arg_type->tp_alloc(arg_type, 0);
  for (int field = 0; arg && field < kArgFields; ++field) {
    PyObject* const descriptor = field_descriptors[field];
    Py_TYPE(descriptor)->tp_descr_set(descriptor, arg, fields[field].ptr());
  }
  return arg;
} catch (const std::exception&) {
  return PyErr_NoMemory();  // the only way for a list, a tuple or a dict to fail
}

void register_arg(nb::type_object type) {
  const char* const names[kArgFields] = {"value", "access", "strided", "reads", "writes"};
  for (int field = 0; field < kArgFields; ++field) {
    field_names[field] = intern(names[field]);
    field_descriptors[field] = nb::getattr(type, field_names[field]).release().ptr();
    if (!Py_IS_TYPE(field_descriptors[field], &PyMemberDescr_Type))
      throw nb::type_error("the class must keep its fields in slots");
  }
  arg_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  arg_type->tp_vectorcall = make_arg;  // which subclasses do not inherit
}

// Set once, by `register_bind`.
PyTypeObject* bound_type;
PyObject* types_passed_as_is;
vectorcallfunc bind_in_python;

bool is_passed_as_is(PyObject* value) {
  if (is_arg(value)) {
    const nb::object inner = attribute(value, field_names[kValue]);
    return inner && !is_arg(inner) && is_passed_as_is(inner.ptr());
  }
  return value == Py_None || PyLong_CheckExact(value) ||
         PySet_Contains(types_passed_as_is, reinterpret_cast<PyObject*>(Py_TYPE(value))) == 1;
}

// Not bound through nanobind, whose dispatch would take longer than the work.
PyObject* bind_as_is(PyObject*, PyObject* const* fields, Py_ssize_t count) {
  if (count != kBoundKernelFields) return PyErr_Format(PyExc_TypeError, "expected every field");
  PyObject* const args = fields[1];
  if (!PyTuple_CheckExact(args) || !std::all_of(fields + 2, fields + 5, is_passed_as_is)) {
    Py_RETURN_NONE;
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); ++i) {
    if (!is_passed_as_is(PyTuple_GET_ITEM(args, i))) Py_RETURN_NONE;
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

// Answers a call of `Kernel.bind` without running its Python, which would take twice as long.
[[maybe_unused]] PyObject* bind(PyObject* method, PyObject* const* given, std::size_t flags,
                                PyObject* keywords) {
  static PyObject* const kKeywords[] = {intern("size"), intern("grid"), intern("block"),
                                        intern("shared_mem")};
  static PyObject* const kZero = PyLong_FromLong(0);
  if (PyVectorcall_NARGS(flags) != 2) return bind_in_python(method, given, flags, keywords);
  PyObject* fields[kBoundKernelFields] = {given[0], given[1], Py_None, Py_None, Py_None, kZero};
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    const auto name = std::find(kKeywords, std::end(kKeywords), PyTuple_GET_ITEM(keywords, i));
    if (name == std::end(kKeywords)) return bind_in_python(method, given, flags, keywords);
    fields[2 + (name - kKeywords)] = given[2 + i];
  }
  PyObject* const bound = bind_as_is(nullptr, fields, kBoundKernelFields);
  if (bound != Py_None) return bound;
  Py_DECREF(bound);
  return bind_in_python(method, given, flags, keywords);
}

void register_bind([[maybe_unused]] nb::handle method, nb::type_object type, nb::set types) {
  bound_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  types_passed_as_is = types.release().ptr();
#if PY_VERSION_HEX >= 0x030c0000  // before this, a Python function always runs its Python
  bind_in_python = PyVectorcall_Function(method.ptr());
  PyFunction_SetVectorcall(reinterpret_cast<PyFunctionObject*>(method.ptr()), bind);
#endif
}

}  // namespace

bool is_arg(nb::handle value) { return Py_IS_TYPE(value.ptr(), arg_type); }

bool read_arg(nb::handle value, ArgView& view) {
  if (!is_arg(value)) return false;
  view.value = field_of(value, kValue);
  view.strided = field_of(value, kStrided).is(Py_True);
  view.reads = field_of(value, kReads);
  view.writes = field_of(value, kWrites);
  return read_access(field_of(value, kAccess), view) && PyTuple_CheckExact(view.reads.ptr()) &&
         PyTuple_CheckExact(view.writes.ptr());
}

void define_bound(nb::module_& module) {
  module.def("register_arg", register_arg);
  module.def("register_bind", register_bind);
  static PyMethodDef functions[] = {
      {"bind_as_is", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(bind_as_is)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw nb::python_error();
}

}  // namespace aiogpu
