#include "dropout.h"

#include "../threads.h"
#include "lanes.h"

namespace fastlm::FASTLM_ISA {

void dropout_forward(int threads, In x, Out out, const DropoutTerms& dropout) {
  with_real(x.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_row_range(threads, x, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const RowDropout<R> drop(dropout, row);
        const Span from = x.at(row), to = out.at(row);
        each_vector<R>(x.size[1], [=](Lanes<R> at) { store(to, at, drop(load(from, at), at.index)); });
      }
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
