#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace edgespec {

// Zeroed memory that takes no room until it is touched, so one row does not pay for 512.
class Pages {
 public:
  explicit Pages(size_t bytes) : bytes_(bytes + kMargin) {
    data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
    ASAN_POISON_MEMORY_REGION(as<char>() + bytes, kMargin);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() {
    ASAN_UNPOISON_MEMORY_REGION(as<char>() + bytes_ - kMargin, kMargin);
    munmap(data_, bytes_);
  }

  void prefer_huge_pages() { madvise(data_, bytes_, MADV_HUGEPAGE); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  // Never touched. AddressSanitizer does not watch the end of a mapping by itself.
  static constexpr size_t kMargin = 1 << 16;

  size_t bytes_;
  void* data_;
};

}  // namespace edgespec
