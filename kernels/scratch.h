// Uninitialized memory, on the stack if it is small: a small layer takes only microseconds.
#pragma once

#include <cstdint>
#include <memory>

namespace stow {

template <class T, int Small>
class Scratch {
 public:
  explicit Scratch(int64_t count) : large_(count > Small ? new T[count] : nullptr) {}
  T* get() { return large_ ? large_.get() : small_; }

 private:
  std::unique_ptr<T[]> large_;
  alignas(64) T small_[Small];
};

}  // namespace stow
