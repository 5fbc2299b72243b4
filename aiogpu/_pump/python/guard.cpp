#include "guard.hpp"

#include <algorithm>
#include <cstring>
#include <unordered_map>

namespace aiogpu {
namespace {

using Subject = Watch::Subject;

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Stands for a key that a dict lacks, and for the contents of an empty cell.
PyObject* absent() {
  static PyObject* const value =
      PyObject_CallNoArgs(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  return value;
}

#if PY_VERSION_HEX >= 0x030C0000
auto& subjects_by_dict = *new std::unordered_multimap<PyObject*, Subject*>;

int on_dict_event(PyDict_WatchEvent, PyObject* dict, PyObject*, PyObject*) {
  for (auto [each, end] = subjects_by_dict.equal_range(dict); each != end; ++each)
    each->second->watch->suspect(*each->second);
  return 0;
}

int watcher() {
  static const int id = PyDict_AddWatcher(on_dict_event);
  return id;
}

// Python 3.13 tells no watcher of an attribute that is stored within its object. `popitem` moves
// all of an object's attributes into its dict for good.
void separate_from_object(nb::handle dict) {
  if (!reinterpret_cast<PyDictObject*>(dict.ptr())->ma_values) return;
  dict["aiogpu.guard"] = nb::none();
  dict.attr("popitem")();
}

bool subscribe(Subject& dict) {
  separate_from_object(dict.object);
  if (PyDict_Watch(watcher(), dict.object.ptr())) throw nb::python_error();
  subjects_by_dict.emplace(dict.object.ptr(), &dict);
  return true;
}

void unsubscribe(Subject& subject) {
  const auto [first, end] = subjects_by_dict.equal_range(subject.object.ptr());
  const auto found = std::find_if(first, end, [&](auto& each) { return each.second == &subject; });
  if (found == end) return;
  subjects_by_dict.erase(found);
  if (!subjects_by_dict.count(subject.object.ptr()))
    PyDict_Unwatch(watcher(), subject.object.ptr());
}

std::uint64_t dict_mark(PyObject*) { return 0; }
#else
bool subscribe(Subject&) { return false; }
void unsubscribe(Subject&) {}
std::uint64_t dict_mark(PyObject* dict) {
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}
#endif

// Visits the value of each of `keys`, or with None, each key and its value.
template <typename Visit>
void visit_dict(nb::handle dict, nb::handle keys, Visit visit) {
  if (keys.is_none()) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value);) visit(key), visit(value);
    return;
  }
  for (nb::handle key : nb::borrow<nb::tuple>(keys)) {
    PyObject* value = PyDict_GetItem(dict.ptr(), key.ptr());
    visit(value ? value : absent());
  }
}

template <typename Visit>
void visit_items(nb::handle object, Visit visit) {
  if (PyCell_Check(object.ptr())) {
    PyObject* value = PyCell_GET(object.ptr());
    return visit(value ? value : absent());
  }
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object.ptr()); ++i)
    visit(PyList_GET_ITEM(object.ptr(), i));
}

template <typename Visit>
void visit_contents(nb::handle object, nb::handle keys, Visit visit) {
  PyDict_Check(object.ptr()) ? visit_dict(object, keys, visit) : visit_items(object, visit);
}

// A list, since appending to one cannot start the collector, and with it other Python code.
nb::object contents_of(nb::handle object, nb::handle keys) {
  nb::list all;
  visit_contents(object, keys, [&](PyObject* each) { all.append(nb::handle(each)); });
  return all;
}

bool has_same_contents(const Subject& subject) {
  PyObject* before = subject.value.ptr();
  Py_ssize_t count = 0;
  bool same = true;
  visit_contents(subject.object, subject.detail, [&](PyObject* each) {
    same = same && count < PyList_GET_SIZE(before) && PyList_GET_ITEM(before, count++) == each;
  });
  return same && count == PyList_GET_SIZE(before);
}

template <typename Word>
Word word_at(const void* object, std::size_t offset) {
  Word word{};
  if (object) std::memcpy(&word, static_cast<const char*>(object) + offset, sizeof word);
  return word;
}

// By the address of a version counter, which a tensor shares with its views.
auto& marks_by_counter = *new std::unordered_multimap<const void*, std::pair<Watch*, std::size_t>>;
TensorLayout layout;

const void* counter_of(PyObject* tensor) {
  return word_at<void*>(word_at<void*>(tensor, layout.impl), layout.counter);
}

// It grows by one with the version.
std::uint64_t tensor_mark(PyObject* tensor) {
  const void* impl = word_at<void*>(tensor, layout.impl);
  std::uint64_t mark = word_at<std::uint64_t>(word_at<void*>(impl, layout.storage), layout.data);
  for (std::size_t offset = layout.fields_begin; offset < layout.fields_end; offset += 8)
    mark = (mark << 13 | mark >> 51) + word_at<std::uint64_t>(impl, offset);
  return mark * 0x9E3779B97F4A7C15 + word_at<std::uint32_t>(counter_of(tensor), layout.version);
}

template <typename Type>
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Type>(self)->traverse(visit, arg) : 0;
}

template <typename Type>
PyType_Slot collected[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse<Type>)}, {}};

nb::object first_argument(PyFrameObject* frame, PyCodeObject* code) {
  if (!code->co_argcount) return {};
  const nb::object name = checked(PyCode_GetVarnames(code))[0];
#if PY_VERSION_HEX >= 0x030C0000
  PyObject* value = PyFrame_GetVar(frame, name.ptr());
#else
  PyObject* value = PyObject_GetItem(checked(PyFrame_GetLocals(frame)).ptr(), name.ptr());
#endif
  if (!value) PyErr_Clear();  // a generator may have deleted it
  return nb::steal(value);
}

int note_call(PyObject* ran, PyFrameObject* frame, int event, PyObject*) try {
  if (event != PyTrace_CALL) return 0;
  PyCodeObject* code = PyFrame_GetCode(frame);
  const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(code));
  const nb::object key = checked(PyLong_FromVoidPtr(code));
  nb::object entry = nb::borrow(PyDict_GetItem(ran, key.ptr()));
  if (!entry) {
    entry = nb::make_tuple(owner, checked(PyFrame_GetGlobals(frame)), nb::set());
    nb::handle{ran}[key] = entry;
  }
  if (const nb::object receiver = first_argument(frame, code))
    nb::borrow<nb::set>(entry[2]).add(checked(PyLong_FromVoidPtr(receiver.type().ptr())));
  return 0;
} catch (nb::python_error& error) {
  error.restore();
  return -1;
}

// A call that runs this much code is importing or compiling, which a profiler would slow down.
int note_first_calls(PyObject* ran, PyFrameObject* frame, int event, PyObject* arg) {
  constexpr Py_ssize_t kMostFunctions = 1000;
  if (PyDict_GET_SIZE(ran) < kMostFunctions) return note_call(ran, frame, event, arg);
  PyEval_SetProfile(nullptr, nullptr);
  return 0;
}

// Native, since a profiler in Python would itself be compiled under torch.compile.
nb::object call_profiled(nb::handle function, nb::dict ran, bool is_first) {
  const PyThreadState& thread = *PyThreadState_Get();
  const Py_tracefunc outer = thread.c_profilefunc;
  const nb::object outer_argument = nb::borrow(thread.c_profileobj);
  PyEval_SetProfile(is_first ? note_first_calls : note_call, ran.ptr());
  PyObject* result = PyObject_CallNoArgs(function.ptr());
  {
    const nb::error_scope keep_error;
    PyEval_SetProfile(outer, outer_argument.ptr());
  }
  return checked(result);
}

}  // namespace

Watch::~Watch() {
  for (Subject& each : subjects_) unsubscribe(each);
  for (auto it = marks_by_counter.begin(); !tensors_.empty() && it != marks_by_counter.end();) {
    it = it->second.first == this ? marks_by_counter.erase(it) : std::next(it);
  }
}

void Watch::overlook_write(nb::handle tensor) {
  if (marks_by_counter.empty()) return;
  for (auto [it, end] = marks_by_counter.equal_range(counter_of(tensor.ptr())); it != end; ++it)
    ++it->second.first->tensors_[it->second.second].mark;
}

Subject& Watch::add(nb::object object, nb::object detail, nb::object value) {
  return subjects_.emplace_back(Subject{this, subjects_.size(), object, value, detail});
}

nb::object Watch::add_dict(nb::dict dict, nb::object keys) {
  Subject& subject = add(dict, keys, contents_of(dict, keys));
  if (!subscribe(subject)) polled_dicts_.push_back({dict.ptr(), dict_mark(dict.ptr()), &subject});
  return subject.value;
}

nb::object Watch::add_items(nb::object object) {
  if (!PyList_Check(object.ptr()) && !PyCell_Check(object.ptr()))
    throw nb::type_error("expected a list or a cell");
  return items_.emplace_back(&add(object, {}, contents_of(object, {})))->value;
}

nb::object Watch::add_reading(nb::object read) {
  return readings_.emplace_back(&add(read, {}, read()))->value;
}

nb::object Watch::add_tensor(nb::object tensor, nb::object read, const TensorLayout& offsets) {
  layout = offsets;
  const std::uint64_t mark = tensor_mark(tensor.ptr());
  Subject& subject = add(tensor, read, read(tensor));
  if (const void* counter = counter_of(tensor.ptr()))
    marks_by_counter.emplace(counter, std::pair(this, tensors_.size()));
  tensors_.push_back({tensor.ptr(), mark, &subject});
  return subject.value;
}

void Watch::suspect(Subject& dict) {
  if (!std::exchange(dict.is_suspect, true)) suspects_.push_back(&dict);
}

void Watch::report(Subject& subject, nb::object value) {
  const nb::object old = std::exchange(subject.value, value);
  changes.append(nb::make_tuple(subject.index, old, value));
}

bool Watch::holds(bool thorough) {
  if (thorough) look_at_the_rest();
  while (!suspects_.empty()) {
    Subject& subject = *suspects_.back();
    suspects_.pop_back();
    subject.is_suspect = false;
    if (!has_same_contents(subject)) report(subject, contents_of(subject.object, subject.detail));
  }
  return changes.size() == 0;
}

// Reading runs Python, so another thread may enter meanwhile. It then finds the same changes.
void Watch::look_at_the_rest() {
  for (Marked& each : polled_dicts_) {
    if (dict_mark(each.object) == each.mark) continue;
    each.mark = dict_mark(each.object);
    suspect(*each.subject);
  }
  for (Subject* each : items_) {
    if (!has_same_contents(*each)) suspect(*each);
  }
  for (Marked& each : tensors_) {
    const std::uint64_t mark = tensor_mark(each.object);
    if (mark == each.mark) continue;
    report(*each.subject, each.subject->detail(nb::handle(each.object)));
    each.mark = mark;
  }
  for (Subject* each : readings_) {
    const nb::object value = call(each->object), before = each->value;
    const int same = PyObject_RichCompareBool(value.ptr(), before.ptr(), Py_EQ);
    if (same < 0) PyErr_Clear();  // as for a new array in place of another
    if (same != 1) report(*each, value);
  }
}

int Watch::traverse(visitproc visit, void* arg) const {
  Py_VISIT(changes.ptr());
  for (const Subject& each : subjects_) {
    Py_VISIT(each.object.ptr());
    Py_VISIT(each.value.ptr());
    Py_VISIT(each.detail.ptr());
  }
  return 0;
}

void Sentry::look(bool thorough) {
  const nb::object current = watch;  // since another thread may replace it meanwhile
  if (thorough) looked_at = now();
  if (!current.is_none() && !nb::inst_ptr<Watch>(current)->holds(thorough)) call(judge);
}

bool Sentry::holds(bool thorough) {
  constexpr Nanoseconds kLongestWithoutLook = 1000 * kMicrosecond;
  was_thorough = thorough || keeps_state || now() - looked_at > kLongestWithoutLook;
  look(was_thorough);
  return !is_stale;
}

int Sentry::traverse(visitproc visit, void* arg) const {
  Py_VISIT(judge.ptr());
  Py_VISIT(watch.ptr());
  Py_VISIT(on_outdated.ptr());
  return 0;
}

void define_guard(nb::module_& module) {
  using std::size_t;
  module.attr("ABSENT") = nb::handle(absent());
  module.def("call_profiled", call_profiled);
  nb::class_<TensorLayout>(module, "TensorLayout")
      .def(nb::init<size_t, size_t, size_t, size_t, size_t, size_t, size_t>());
  nb::class_<Sentry>(module, "Sentry", nb::type_slots(collected<Sentry>))
      .def(nb::init<nb::object>())
      .def("look", &Sentry::look)
      .def("holds", &Sentry::holds)
      .def_rw("on_outdated", &Sentry::on_outdated)
      .def_rw("keeps_state", &Sentry::keeps_state)
      .def_rw("watch", &Sentry::watch, nb::for_setter(nb::arg("value").none()))
      .def_rw("is_stale", &Sentry::is_stale)
      .def_rw("stamp", &Sentry::stamp);
  nb::class_<Watch>(module, "Watch", nb::type_slots(collected<Watch>))
      .def(nb::init<>())
      .def("add_dict", &Watch::add_dict, nb::arg(), nb::arg().none())
      .def("add_items", &Watch::add_items)
      .def("add_reading", &Watch::add_reading)
      .def("add_tensor", &Watch::add_tensor)
      .def_ro("changes", &Watch::changes);
}

}  // namespace aiogpu
