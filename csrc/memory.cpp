#include "memory.h"

#include <sys/mman.h>

#include <new>

#include "array.h"

namespace fastlm {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kStackBytes = 0;  // so that every buffer has guard bytes of its own
#else
constexpr int64_t kStackBytes = 64 << 20;  // only the part that a thread has used is resident
#endif

Allocation allocate(int64_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, bytes >= kHugePage ? kHugePage : kCacheLine, bytes)) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return Allocation(static_cast<char*>(data));
}

thread_local Allocation stack;
thread_local int64_t stack_used = 0;

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const int64_t address = reinterpret_cast<intptr_t>(data);
  const int64_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch() : stack_mark_(stack_used) {}

Scratch::~Scratch() { stack_used = stack_mark_; }

void* Scratch::take_bytes(int64_t bytes) {
  if (stack_used + bytes >= kStackBytes) return overflow_.emplace_back(allocate(bytes)).get();
  if (!stack) stack = allocate(kStackBytes);
  char* data = stack.get() + stack_used;
  stack_used += round_up(bytes, kCacheLine);
  return data;
}

}  // namespace fastlm
