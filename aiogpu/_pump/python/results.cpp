#include "results.hpp"

namespace aiogpu {
namespace {

constexpr std::size_t kAlignment = 256, kResultsPerBlock = 16, kMostSharedBytes = 64 * 1024;

Address address_of(nb::handle block) {
  static PyObject* const kPointer = intern("ptr");
  return nb::cast<Address>(nb::getattr(block, kPointer));
}

}  // namespace

nb::object new_host_array(nb::handle dtype, const std::vector<Py_ssize_t>& shape) {
  // The place of PyArray_Empty in NumPy's table of C functions, which no version may move.
  constexpr int kEmpty = 184;
  using Empty = PyObject* (*)(int rank, const Py_ssize_t* shape, PyObject* dtype, int is_fortran);
  static const Empty empty = [] {
    const nb::object table =
        nb::module_::import_("numpy._core._multiarray_umath").attr("_ARRAY_API");
    return static_cast<Empty*>(PyCapsule_GetPointer(table.ptr(), nullptr))[kEmpty];
  }();
  PyObject* array = empty(shape.size(), shape.data(), dtype.inc_ref().ptr(), 0);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

nb::object ResultBlocks::take(std::size_t bytes, Address& address) {
  bytes = (bytes / kAlignment + (bytes % kAlignment > 0 || bytes == 0)) * kAlignment;
  nb::object stream = call(current_stream_);
  if (bytes <= kMostSharedBytes && (next_ + bytes > end_ || !stream.is(stream_))) {
    block_ = allocate_(bytes * kResultsPerBlock, true);
    stream_ = std::move(stream);
    next_ = block_.is_none() ? 0 : address_of(block_);
    end_ = next_ ? next_ + bytes * kResultsPerBlock : 0;
  }
  if (bytes <= kMostSharedBytes && next_) {
    address = std::exchange(next_, next_ + bytes);
    return block_;
  }
  nb::object own = allocate_(bytes, false);
  if (own.is_none()) return {};
  address = address_of(own);
  return own;
}

}  // namespace aiogpu
