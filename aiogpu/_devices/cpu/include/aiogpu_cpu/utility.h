// The three parts of the C++ library that NVRTC has built in.
#pragma once

namespace __aiogpu {

template <class T>
struct Referent : Identity<T> {};
template <class T>
struct Referent<T&> : Identity<T> {};
template <class T>
struct Referent<T&&> : Identity<T> {};

}  // namespace __aiogpu

namespace std {

template <class T>
constexpr typename __aiogpu::Referent<T>::type&& move(T&& value) noexcept {
  return static_cast<typename __aiogpu::Referent<T>::type&&>(value);
}

template <class T>
constexpr T&& forward(typename __aiogpu::Referent<T>::type& value) noexcept {
  return static_cast<T&&>(value);
}

// The compiler fills in these two members itself.
template <class T>
class initializer_list {
  const T* begin_;
  size_t size_;
  constexpr initializer_list(const T* begin, size_t size) : begin_(begin), size_(size) {}

 public:
  constexpr initializer_list() : begin_(nullptr), size_(0) {}
  constexpr const T* begin() const { return begin_; }
  constexpr const T* end() const { return begin_ + size_; }
  constexpr size_t size() const { return size_; }
};

}  // namespace std
