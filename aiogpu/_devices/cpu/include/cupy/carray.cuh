// CuPy's strided array and its indexer on the CPU device. Their fields are laid out as CuPy's are,
// because the host fills them in.
#pragma once

#include "../cuda/std/type_traits"

#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif

#define CUPY_FOR(index, count)                                                              \
  for (ptrdiff_t index = ptrdiff_t(blockIdx.x) * blockDim.x + threadIdx.x; index < (count); \
       index += ptrdiff_t(gridDim.x) * blockDim.x)

namespace cupy {
namespace type_traits {
using cuda::std::conditional;
using cuda::std::enable_if;
using cuda::std::is_same;
}  // namespace type_traits
}  // namespace cupy

class float16;

template <class _Tp, int _Rank, bool _Contiguous = false, bool _Short = false>
class CArray {
 public:
  static const int ndim = _Rank;
  static const bool c_contiguous = _Contiguous;
  using index_t = cuda::std::conditional_t<_Short, int, ptrdiff_t>;

  CArray() = default;

  template <class _Size, class _Stride>
  CArray(_Tp* __data, const _Size* __shape, const _Stride* __strides) : __data(__data) {
    for (int __axis = 0; __axis < _Rank; ++__axis) {
      __size *= this->__shape[__axis] = __shape[__axis];
      this->__strides[__axis] = __strides[__axis];
    }
  }
  template <class _Size>
  CArray(_Tp* __data, const _Size* __shape) : __data(__data) {
    static_assert(_Contiguous, "an array that is not contiguous needs strides");
    for (int __axis = _Rank; __axis--;) {
      __strides[__axis] = __size * sizeof(_Tp);
      __size *= this->__shape[__axis] = __shape[__axis];
    }
  }
  template <class _Size, class _Stride>
  CArray(_Tp* __data, std::initializer_list<_Size> __shape,
         std::initializer_list<_Stride> __strides)
      : CArray(__data, __shape.begin(), __strides.begin()) {}
  template <class _Size>
  CArray(_Tp* __data, std::initializer_list<_Size> __shape) : CArray(__data, __shape.begin()) {}

  ptrdiff_t size() const { return __size; }
  const ptrdiff_t* shape() const { return __shape; }
  const ptrdiff_t* strides() const { return __strides; }

  // An element by its place in C order, or by one index for each axis.
  _Tp& operator[](ptrdiff_t __place) { return __at_place(__place); }
  const _Tp& operator[](ptrdiff_t __place) const { return __at_place(__place); }
  template <class _Index>
  _Tp& operator[](const _Index (&__index)[_Rank]) {
    return __at(__index);
  }
  template <class _Index>
  const _Tp& operator[](const _Index (&__index)[_Rank]) const {
    return __at(__index);
  }

 private:
  template <class _Index>
  _Tp& __at(const _Index* __index) const {
    ptrdiff_t __offset = 0;
    for (int __axis = 0; __axis < _Rank; ++__axis) {
      __offset += __strides[__axis] * ptrdiff_t(__index[__axis]);
    }
    return *(_Tp*)((char*)__data + __offset);
  }

  _Tp& __at_place(ptrdiff_t __place) const {
    if (_Contiguous) return __data[__place];
    ptrdiff_t __index[_Rank];
    for (int __axis = _Rank; --__axis; __place /= __shape[__axis]) {
      __index[__axis] = __place % __shape[__axis];
    }
    __index[0] = __place;
    return __at(__index);
  }

  _Tp* __data = nullptr;
  ptrdiff_t __size = 1, __shape[_Rank] = {}, __strides[_Rank] = {};
};

// Every index gives the one element.
template <class _Tp, bool _Short>
class CArray<_Tp, 0, true, _Short> {
 public:
  static const int ndim = 0;

  explicit CArray(_Tp* __data = nullptr) : __data(__data) {}

  ptrdiff_t size() const { return __size; }
  const ptrdiff_t* shape() const { return nullptr; }
  const ptrdiff_t* strides() const { return nullptr; }
  template <class _Index>
  _Tp& operator[](const _Index&) const {
    return *__data;
  }

 private:
  _Tp* __data;
  ptrdiff_t __size = 1;
};

// Turns a place in C order into one index for each axis.
template <int _Rank, bool _Short = false>
class CIndexer {
 public:
  static const int ndim = _Rank;

  CIndexer() = default;
  template <class _Size>
  explicit CIndexer(const _Size* __shape) {
    for (int __axis = 0; __axis < _Rank; ++__axis)
      __size *= this->__shape[__axis] = __shape[__axis];
  }
  template <class _Size>
  CIndexer(std::initializer_list<_Size> __shape) : CIndexer(__shape.begin()) {}

  ptrdiff_t size() const { return __size; }
  const auto& get() const { return __index; }
  void set(ptrdiff_t __place) {
    for (int __axis = _Rank; --__axis; __place /= __shape[__axis]) {
      __index[__axis] = __place % __shape[__axis];
    }
    __index[0] = __place;
  }

 private:
  ptrdiff_t __size = 1, __shape[_Rank] = {}, __index[_Rank] = {};
};
