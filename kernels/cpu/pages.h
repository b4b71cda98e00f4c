#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace edgespec {

// Zeroed memory that takes no room until it is touched, so one row does not pay for 512.
class Pages {
 public:
  explicit Pages(size_t bytes) : bytes_(bytes + 1) {
    data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { munmap(data_, bytes_); }

  void prefer_huge_pages() { madvise(data_, bytes_, MADV_HUGEPAGE); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  size_t bytes_;
  void* data_;
};

}  // namespace edgespec
