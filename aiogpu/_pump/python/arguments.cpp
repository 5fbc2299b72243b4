#include "arguments.hpp"

#include <cstdlib>
#include <string_view>
#include <utility>

namespace aiogpu {
namespace {

// As in dlpack.h, version 1.
constexpr std::int32_t kDlCpu = 1, kDlCuda = 2;
constexpr std::uint8_t kDlComplex = 5;

struct DlTensor {
  void* data;
  std::int32_t device_type, device_id, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct DlExchange {
  std::uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, DlTensor* tensor);  // borrows, and touches no stream
};

// The starts of PyArrayObject and PyArray_Descr, which are part of NumPy's binary interface. The
// buffer protocol gives most of this, but takes several times as long.
struct NumpyArray {
  static constexpr unsigned kWriteable = 0x400, kWarnsOnWrite = 1u << 31;

  PyObject head;
  std::byte* data;
  int rank;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
  unsigned flags;
};

struct NumpyDtype {
  PyObject head, *scalar_type;
  char kind, letter, byte_order;
};

struct Torch {
  PyObject *tensor = nullptr, *parameter = nullptr;
  const DlExchange* exchange = nullptr;  // null before PyTorch 2.10
};

const Torch& find_torch() {
  static PyObject *const kTorch = intern("torch"), *const kParameters =
                                                       intern("torch.nn.parameter");
  static Torch torch;
  if (torch.tensor) return torch;
  const auto class_in = [](PyObject* module_name, const char* name) {
    const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
    return module ? nb::getattr(module, name, nb::handle()) : nb::object();
  };
  nb::object tensor = class_in(kTorch, "Tensor"), parameter = class_in(kParameters, "Parameter");
  if (!tensor || !parameter) return torch;
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    const auto* exchange =
        static_cast<DlExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (exchange->major == 1 && exchange->describe) torch.exchange = exchange;
  }
  torch.tensor = tensor.release().ptr();
  torch.parameter = parameter.release().ptr();
  return torch;
}

nb::object call_method(nb::handle object, PyObject* name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name);
  if (!result) PyErr_Clear();
  return nb::steal(result);
}

// `axis(i)` gives a count and a step in bytes.
template <class Axis>
bool measure(ArrayView& view, std::size_t item_size, int rank, Axis axis) {
  if (rank > ArrayView::kMaxRank) return false;
  view.rank = rank;
  view.extent = {view.address, item_size};
  view.count = 1;
  for (int i = rank - 1; i >= 0; --i) {
    const auto [count, step] = axis(i);
    if (count > 1 && step != static_cast<std::int64_t>(view.count * item_size)) view.packed = false;
    if (step < 0) view.extent.begin += (count - 1) * step;
    view.extent.bytes += (count - 1) * std::abs(step);
    view.count *= count;
    view.shape[i] = count;
    view.strides[i] = step;
  }
  view.bytes = view.count * item_size;
  return true;
}

// Reads an extension type's attribute without looking it up each time, which takes far longer.
class Getter {
 public:
  explicit Getter(const char* name) : name_(intern(name)) {}

  // Null if there is no such attribute.
  nb::object operator()(nb::handle object) {
    if (!object.type().is(type_)) learn(object.type());
    if (!definition_) return attribute(object, name_);
    PyObject* const value = definition_->get(object.ptr(), definition_->closure);
    if (!value) PyErr_Clear();
    return nb::steal(value);
  }

 private:
  void learn(nb::handle type) {
    const nb::object found = attribute(type, name_);
    const bool is_native = found && Py_IS_TYPE(found.ptr(), &PyGetSetDescr_Type);
    definition_ =
        is_native ? reinterpret_cast<PyGetSetDescrObject*>(found.ptr())->d_getset : nullptr;
    std::exchange(type_, type.inc_ref()).dec_ref();
  }

  PyObject* const name_;
  nb::handle type_;  // owned, but never released at exit
  const PyGetSetDef* definition_ = nullptr;
};

using CountAndStep = std::pair<std::int64_t, std::int64_t>;

// An unpickled array's dtype is a copy of the usual object.
bool holds(nb::handle dtype, const ElementType& element) {
  if (!element.size || dtype.is(element.dtype)) return true;
  return dtype && dtype.type().is(element.dtype.type()) && dtype.equal(element.dtype);
}

bool read_cupy(nb::handle array, int ordinal, const ElementType& element, bool with_shape,
               ArrayView& view) {
  static Getter is_contiguous("_c_contiguous"), data_of("data"), pointer_of("ptr"),
      device_of("device_id"), size_of("size"), item_size_of("itemsize"), shape_of("shape"),
      strides_of("strides"), dtype_of("dtype");
  if (!holds(dtype_of(array), element)) return false;
  std::size_t item_size = element.size;
  const nb::object data = data_of(array);
  std::uint64_t device;
  if (!data || !read_count(device_of(data), device) || static_cast<int>(device) != ordinal ||
      !read_count(pointer_of(data), view.address) ||
      (!item_size && !read_count(item_size_of(array), item_size))) {
    return false;
  }
  if (!with_shape && is_contiguous(array).ptr() == Py_True) {
    if (!read_count(size_of(array), view.count)) return false;
    view.bytes = view.count * item_size;
    view.extent = {view.address, view.bytes};
    return true;
  }
  const nb::object shape = shape_of(array), strides = strides_of(array);
  if (!shape || !strides) return false;
  return measure(view, item_size, PyTuple_GET_SIZE(shape.ptr()), [&](int i) {
    return CountAndStep{PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), i)),
                        PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), i))};
  });
}

// An unpickled array is a view of `bytes` too, but one that NumPy lets write them.
bool views_bytes(PyObject* owner, PyTypeObject* array_type) {
  while (owner && PyObject_TypeCheck(owner, array_type)) {
    const auto& array = *reinterpret_cast<const NumpyArray*>(owner);
    if (array.flags & NumpyArray::kWriteable) return false;
    owner = array.base;
  }
  if (owner && PyMemoryView_Check(owner)) owner = PyMemoryView_GET_BASE(owner);
  return owner && PyBytes_Check(owner);
}

bool read_numpy(nb::handle value, const ArrayTypes& types, const ElementType& element,
                ArrayView& view) {
  static PyObject* const kItemSize = intern("itemsize");
  auto* const array_type = reinterpret_cast<PyTypeObject*>(types.host.ptr());
  if (!value || !PyObject_TypeCheck(value.ptr(), array_type)) return false;
  const auto& array = *reinterpret_cast<const NumpyArray*>(value.ptr());
  if (!holds(array.dtype, element)) return false;
  std::size_t item_size = element.size;
  if (!item_size) {
    const auto& dtype = *reinterpret_cast<const NumpyDtype*>(array.dtype);
    const bool is_number = std::string_view("biufc").find(dtype.kind) != std::string_view::npos;
    if (!is_number || dtype.byte_order == '>') return false;
    if (!read_count(attribute(array.dtype, kItemSize), item_size)) return false;
  }
  view.address = reinterpret_cast<Address>(array.data);
  view.read_only =
      !(array.flags & NumpyArray::kWriteable) || array.flags & NumpyArray::kWarnsOnWrite;
  view.immutable = view.read_only && views_bytes(value.ptr(), array_type);
  return measure(view, item_size, array.rank,
                 [&](int i) { return CountAndStep{array.shape[i], array.strides[i]}; });
}

// The caller's PyTorch stream is waited for by every launch, so the tensor needs no export.
bool read_tensor(nb::handle value, int ordinal, const ElementType& element, ArrayView& view) {
  static PyObject *const kIsNegated = intern("is_neg"), *const kIsConjugated = intern("is_conj"),
                         *const kStorage = intern("untyped_storage");
  const Torch& torch = find_torch();
  const PyObject* type = value.type().ptr();
  if (!torch.exchange || (type != torch.tensor && type != torch.parameter)) return false;
  DlTensor tensor;
  if (torch.exchange->describe(value.ptr(), &tensor)) {  // a sparse or a nested one, for example
    PyErr_Clear();
    return false;
  }
  view.is_tensor = true;
  view.on_device = tensor.device_type != kDlCpu;
  if (view.on_device && (tensor.device_type != kDlCuda || tensor.device_id != ordinal))
    return false;
  if (tensor.lanes != 1 || tensor.bits % 8 || (tensor.rank > 0 && !tensor.strides)) return false;
  if (element.size && element.dlpack != tensor.code * 256u + tensor.bits) return false;
  const std::int64_t item_size = tensor.bits / 8;
  view.address = reinterpret_cast<Address>(tensor.data) + tensor.byte_offset;
  const auto axis = [&](int i) {
    return CountAndStep{tensor.shape[i], tensor.strides[i] * item_size};
  };
  if (!measure(view, item_size, tensor.rank, axis)) return false;

  if (call_method(value, kIsNegated).ptr() != Py_False) return false;
  if (tensor.code == kDlComplex && call_method(value, kIsConjugated).ptr() != Py_False)
    return false;
  // Holding the storage keeps the memory if the tensor is pointed elsewhere meanwhile.
  view.owner = call_method(value, kStorage);
  return view.owner.is_valid();
}

}  // namespace

bool read_array(nb::handle value, const ArrayTypes& types, const ElementType& element,
                bool with_shape, ArrayView& view) {
  static PyObject* const kValues = intern("_values");
  view.on_device = value.type().is(types.device);
  bool read;
  if (view.on_device || value.type().is(types.host)) {
    view.owner = nb::borrow(value);
    if (view.on_device && types.ordinal >= 0) {
      read = read_cupy(value, types.ordinal, element, with_shape, view);
    } else {
      read =
          read_numpy(view.on_device ? attribute(value, kValues) : view.owner, types, element, view);
    }
  } else {
    read = read_tensor(value, types.ordinal, element, view);
  }
  return read && view.address != 0 && view.bytes != 0;
}

Address numpy_address(nb::handle array) {
  return reinterpret_cast<Address>(reinterpret_cast<const NumpyArray*>(array.ptr())->data);
}

bool read_bytes(nb::handle value, Span& span) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(value.ptr(), &buffer, PyBUF_C_CONTIGUOUS)) {
    PyErr_Clear();
    return false;
  }
  span = {reinterpret_cast<Address>(buffer.buf), static_cast<std::size_t>(buffer.len)};
  PyBuffer_Release(&buffer);
  return true;
}

bool read_count(nb::handle value, std::uint64_t& count) {
  if (!value || !PyLong_CheckExact(value.ptr())) return false;
  int overflow;
  const long long number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  count = number;
  return number >= 0;
}

bool read_dimensions(nb::handle value, Dimensions& dimensions) {
  dimensions = {1, 1, 1};
  if (!PyTuple_CheckExact(value.ptr())) return read_count(value, dimensions[0]) && dimensions[0];
  const Py_ssize_t rank = PyTuple_GET_SIZE(value.ptr());
  if (rank < 1 || rank > 3) return false;
  for (Py_ssize_t i = 0; i < rank; ++i) {
    if (!read_count(PyTuple_GET_ITEM(value.ptr(), i), dimensions[i]) || !dimensions[i])
      return false;
  }
  return true;
}

}  // namespace aiogpu
