// Many tensors shared between threads as though they were one.
#pragma once

#include <numeric>

#include "../kernels.h"
#include "../threads.h"

namespace fastlm::FASTLM_ISA {

inline Span span_at(uintptr_t address, DType dtype) { return {reinterpret_cast<void*>(address), dtype}; }

// Calls body(thread, tensor, elements) until every element of every tensor has been visited once.
template <class Body>
void each_piece(int threads, const Sizes& sizes, Body&& body) {
  constexpr int64_t kUnit = 64;
  int64_t total = 0;
  for (int64_t size : sizes) total += round_up(size, kUnit);
  parallel(threads_for(threads, total, 4 * kStreamGrain), [&](int index, int count) {
    const Range mine = share(total, index, count, kUnit);
    int64_t start = 0;
    for (size_t tensor = 0; tensor < sizes.size(); start += round_up(sizes[tensor++], kUnit)) {
      const Range piece{std::max<int64_t>(mine.begin - start, 0), std::min(mine.end - start, sizes[tensor])};
      if (piece.size() > 0) body(index, tensor, piece);
    }
  });
}

}  // namespace fastlm::FASTLM_ISA
