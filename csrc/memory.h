// Working memory for kernels.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

namespace fastlm {

// Asks for huge pages under a large buffer that is about to be filled: faulting in fresh 4 KB pages can
// take longer than the arithmetic that fills them.
void prefer_huge_pages(void* data, int64_t bytes);

struct FreeMemory {
  void operator()(void* data) const { std::free(data); }
};
using Allocation = std::unique_ptr<char, FreeMemory>;

// Uninitialised, cache-line-aligned memory that lasts until this object dies. It comes from a stack that
// each thread keeps, so only the youngest Scratch of a thread may take more.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  void* take_bytes(int64_t bytes);

  int64_t stack_mark_;
  std::vector<Allocation> overflow_;
};

}  // namespace fastlm
