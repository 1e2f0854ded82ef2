// Many tensors shared between threads as though they were one.
#pragma once

#include <numeric>

#include "../kernels.h"
#include "../threads.h"

namespace fastlm::FASTLM_ISA {

// Calls body(thread, tensor, elements) until every element of every tensor has been visited once.
template <class Body>
void each_piece(int threads, const Tensors& tensors, Body&& body) {
  constexpr int64_t kUnit = 64;
  int64_t total = 0;
  for (In tensor : tensors) total += round_up(tensor.elements(), kUnit);
  parallel(threads_for(threads, total, 4 * kStreamGrain), [&](int index, int count) {
    const Range mine = share(total, index, count, kUnit);
    int64_t start = 0;
    for (size_t tensor = 0; tensor < tensors.size(); start += round_up(tensors[tensor++].elements(), kUnit)) {
      const Range piece{std::max<int64_t>(mine.begin - start, 0),
                        std::min(mine.end - start, tensors[tensor].elements())};
      if (piece.size() > 0) body(index, tensor, piece);
    }
  });
}

}  // namespace fastlm::FASTLM_ISA
