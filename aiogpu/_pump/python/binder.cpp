// `Plan::bind`: the rules of _work/binding.py, for the values that are plainly right.
#include <cmath>
#include <limits>

#include "autograd.hpp"
#include "plan.hpp"

namespace aiogpu {
namespace {

template <class T>
bool store(std::byte* target, T value) {
  std::memcpy(target, &value, sizeof value);
  return true;
}

bool pack_scalar(const ParameterLayout& layout, PyObject* value, std::byte* target) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(value)) == layout.element.dtype.ptr()) {
    Span span;
    if (!read_bytes(value, span) || span.bytes != layout.size) return false;
    std::memcpy(target, reinterpret_cast<void*>(span.begin), layout.size);
    return true;
  }
  if (layout.kind == ParameterKind::kBool)
    return PyBool_Check(value) && store(target, value == Py_True);

  int overflow = 0;
  const bool is_int = PyLong_CheckExact(value);
  const long long integer = is_int ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
  if (overflow) return false;
  if (layout.kind == ParameterKind::kFloat && (is_int || PyFloat_CheckExact(value))) {
    const double number = is_int ? static_cast<double>(integer) : PyFloat_AS_DOUBLE(value);
    if (layout.size == sizeof(double)) return store(target, number);
    return layout.size == sizeof(float) && std::abs(number) <= std::numeric_limits<float>::max() &&
           store(target, static_cast<float>(number));
  }
  const bool is_signed = layout.kind == ParameterKind::kSigned;
  if (!is_int || layout.size > 8 || !(is_signed || layout.kind == ParameterKind::kUnsigned))
    return false;
  const long long excess = integer >> std::min(8 * layout.size - is_signed, 63u);
  if (excess != 0 && !(is_signed && excess == -1)) return false;
  std::memcpy(target, &integer, layout.size);  // little-endian, like every CUDA host
  return true;
}

// Returns the array's address in scratch memory, or 0 if it is large or overlaps another.
Address stage(Work& work, Span span, bool writes) {
  for (const Transfer& other : work.uploads) {
    const auto begin = reinterpret_cast<Address>(other.host.data);
    if (span.begin < begin + other.host.bytes && begin < span.begin + span.bytes) return 0;
  }
  const std::size_t offset = work.reserve(span.bytes);
  if (!work.fits_staging()) return 0;
  const HostView view{reinterpret_cast<std::byte*>(span.begin), span.bytes, span.bytes, {}, 0};
  work.uses_scratch = true;
  work.uploads.push_back({view, kScratch | offset, offset, false});
  if (writes) work.downloads.push_back(work.uploads.back());
  return kScratch | offset;
}

// What `_work/sizes.py` may refuse: more threads than any array has elements, or a size whose
// axes are in an array's order although x is the fastest.
class SizeCheck {
 public:
  SizeCheck(nb::handle size, std::uint64_t threads) : threads_(threads) {
    if (threads == 0 || !PyTuple_CheckExact(size.ptr())) return;
    read_dimensions(size, size_);
    const auto end = size_.begin() + PyTuple_GET_SIZE(size.ptr());
    if (!std::equal(size_.begin(), end, std::make_reverse_iterator(end)))
      rank_ = end - size_.begin();
  }

  bool needs_shapes() const { return rank_ > 0; }

  void add(const ArrayView& array) {
    longest_ = std::max<std::uint64_t>(longest_, array.count);
    if (rank_ == 0) return;
    const auto end = size_.begin() + rank_;
    same_order_ |= array.packed && std::equal(size_.begin(), end, array.shape.begin());
    reversed_ |= std::equal(std::make_reverse_iterator(end), size_.rend(), array.shape.begin());
  }

  bool is_suspect() const {
    return (longest_ > 0 && threads_ > longest_) || (same_order_ && !reversed_);
  }

 private:
  const std::uint64_t threads_;
  Dimensions size_{};
  std::ptrdiff_t rank_ = 0;
  std::uint64_t longest_ = 0;
  bool same_order_ = false, reversed_ = false;
};

// Binds the values of one launch.
struct Binder {
  const ArrayTypes& types;
  Work& work;
  const std::size_t base;
  const bool allow_host_arrays;
  SizeCheck sizes;
  // Null while the arguments are their own owners. An `Arg` or a tensor is not kept, since dropping
  // an object of which aiogpu knows nothing takes a worker thread.
  nb::object owners;
  bool has_declared = false;  // some arrays behind pointers

  bool bind(const ParameterLayout& layout, nb::handle value) {
    ArgView arg;
    if (owners && read_arg(value, arg)) {
      if (!declare(arg.reads, Mode::kRead) || !declare(arg.writes, Mode::kUpdate)) return false;
      value = arg.value;
    }
    const bool declares =
        arg.reads && PyTuple_GET_SIZE(arg.reads.ptr()) + PyTuple_GET_SIZE(arg.writes.ptr()) > 0;
    if (layout.holds_pointers && !declares) return false;
    has_declared |= declares;
    if (layout.kind != ParameterKind::kArray)
      return pack_scalar(layout, value.ptr(), &work.parameters[base + layout.offset]);
    return value.is_none() || bind_array(layout, value, arg);
  }

  bool bind_array(const ParameterLayout& layout, nb::handle value, const ArgView& arg) {
    ArrayView array;
    if (!read_array(value, types, layout.element, sizes.needs_shapes(), array)) return false;
    Mode mode = arg.mode.value_or(layout.mode);
    const bool writes = mode != Mode::kRead;
    if ((writes && array.read_only) || array.bytes % layout.whole_size != 0) return false;
    if (!array.packed && !(arg.strided && array.on_device)) return false;
    if (!array.on_device && !allow_host_arrays) return false;

    const Address address = array.on_device ? array.address : stage(work, array.extent, writes);
    if (address == 0 || address % layout.alignment != 0) return false;
    work.set_pointer(base + layout.offset, address);
    // Each launch has its own copy of a host array, so no two can update one side by side.
    const bool writes_copy = writes && !array.on_device;
    if (writes_copy) mode = Mode::kUpdate;
    if (arg.ordered || writes_copy) work.access(array.extent.begin, array.extent.bytes, mode);
    sizes.add(array);
    keep(value, array, writes);
    return true;
  }

  bool declare(nb::handle arrays, Mode mode) {
    for (nb::handle each : nb::borrow<nb::tuple>(arrays)) {
      ArrayView array;
      if (!read_array(each, types, {}, false, array) || !array.on_device) return false;
      work.access(array.extent.begin, array.extent.bytes, mode);
      keep(each, array, mode != Mode::kRead);
    }
    return true;
  }

  void keep(nb::handle value, const ArrayView& array, bool writes) {
    if (array.is_tensor && writes) add_written_tensor(work, value);
    work.follows_calls |= array.is_tensor && array.on_device;
    if (owners) nb::borrow<nb::list>(owners).append(array.owner);
  }
};

bool owns_its_memory(const ParameterLayout& layout, nb::handle value, const ArrayTypes& types) {
  if (layout.kind != ParameterKind::kArray) return !is_arg(value);
  return value.type().is(types.device) || value.type().is(types.host) || value.is_none();
}

}  // namespace

nb::object Plan::bind(Work& work, nb::handle args, const LaunchShape& shape,
                      bool allow_host_arrays) {
  if (!PyTuple_CheckExact(args.ptr()) ||
      static_cast<std::size_t>(PyTuple_GET_SIZE(args.ptr())) != layouts.size()) {
    return {};
  }
  std::uint64_t threads;
  const auto chosen = geometry(shape, threads);
  if (!chosen) return {};

  const SizeCheck sizes(shape.size, threads);
  Binder binder{array_types, work, work.add_launch(kernel, *chosen), allow_host_arrays, sizes, {}};
  PyObject* const* const values = &PyTuple_GET_ITEM(args.ptr(), 0);
  for (std::size_t i = 0; i < layouts.size() && !binder.owners; ++i) {
    if (!owns_its_memory(layouts[i], values[i], array_types)) binder.owners = nb::list();
  }
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    if (!binder.bind(layouts[i], values[i])) return {};
  }
  if (!binder.has_declared && (casts_addresses || binder.sizes.is_suspect())) return {};
  return binder.owners ? binder.owners : nb::borrow(args);
}

}  // namespace aiogpu
