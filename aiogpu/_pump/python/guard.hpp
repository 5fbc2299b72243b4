// Notices changes to Python objects. _capture/guard chooses the objects, and judges the changes.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "common.hpp"

namespace aiogpu {

// Byte offsets, which `tensor_layout` in _third_party/torch_state.py finds and verifies.
struct TensorLayout {
  std::size_t impl;                      // in the Python object
  std::size_t storage, counter;          // in the TensorImpl
  std::size_t fields_begin, fields_end;  // likewise: sizes, strides, offset and dtype
  std::size_t data;                      // in the storage
  std::size_t version;                   // in the counter
};

// A fixed set of subjects, each with the value that it had when it was last looked at.
class Watch {
 public:
  struct Subject {
    Watch* watch;
    std::size_t index;
    nb::object object, value;
    nb::object detail;  // the keys of a dict, or None for all; the function that reads a tensor
    bool is_suspect = false;
  };

  Watch() = default;
  Watch(const Watch&) = delete;
  ~Watch();

  // Each returns the subject's value.
  nb::object add_dict(nb::dict dict, nb::object keys);
  nb::object add_items(nb::object list_or_cell);
  nb::object add_reading(nb::object read);
  nb::object add_tensor(nb::object tensor, nb::object read, const TensorLayout& offsets);

  // Whether there are no `changes`. A look that is not thorough takes nanoseconds, and sees only
  // what Python reports by itself: changes to dicts, from 3.12 on.
  bool holds(bool thorough);
  // For a version that we raise ourselves, since that write is ordered among the requests.
  static void overlook_write(nb::handle tensor);
  void suspect(Subject& dict);
  int traverse(visitproc visit, void* arg) const;

  nb::list changes;  // of (index of the subject, old value, new value), until Python removes them

 private:
  // A subject, and a number that changes when the subject may have.
  struct Marked {
    PyObject* object;
    std::uint64_t mark;
    Subject* subject;
  };

  Subject& add(nb::object object, nb::object detail, nb::object value);
  void report(Subject& subject, nb::object value);
  void look_at_the_rest();

  std::deque<Subject> subjects_;
  std::vector<Subject*> suspects_, items_, readings_;
  std::vector<Marked> polled_dicts_, tensors_;
};

// What the loop asks of a guard, as a request is submitted and as it is delivered.
struct Sentry {
  nb::object judge;  // takes the watch's changes, and sets the fields below
  nb::object watch = nb::none();
  bool is_stale = false;  // the recordings are
  // Counts the changes that may have spoiled a pending request, which keeps the count at its call.
  std::uint64_t stamp = 0;
  nb::object on_outdated = nb::none();  // gets a request whose stamp differs at its delivery
  bool was_thorough = true;             // the latest look for a new request
  bool keeps_state = false;             // so that no request can be repeated
  Nanoseconds looked_at = 0;            // thoroughly
  std::uint64_t round = 0;              // of deliveries, in which it last looked

  void look(bool thorough);
  // Whether the recordings may serve a request now. One that can be repeated needs no thorough
  // look, since its delivery has one. Under load, that is one look for a whole batch.
  bool holds(bool thorough);
  int traverse(visitproc visit, void* arg) const;
};

void define_guard(nb::module_& module);

}  // namespace aiogpu
