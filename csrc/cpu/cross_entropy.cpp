// The loss of each row of logits and, in their place, its gradient.
#include "../kernels.h"
#include "math.h"
#include "sums.h"

namespace fastlm::FASTLM_ISA {

void cross_entropy_rows(int threads, In logits, In labels, In losses, bool gradient) {
  const int64_t vocabulary = logits.size[1];
  with_real(logits.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_row_range(threads, logits, [&](Range rows) {
      [[maybe_unused]] FlushDenormals flush;
      Scratch scratch;
      R* spare = scratch.take<R>(vocabulary);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const Span stored = logits.at(row);
        R* values = stored.dtype == kDTypeOf<R> ? stored.as<R>() : spare;
        as_real<R>(stored, vocabulary, spare);
        const int64_t label = *labels.at(row).as<int64_t>();
        const R chosen = values[label];
        Vec<R> highest = splat(-kInfinity<R>);
        each_vector<R>(vocabulary, [&highest, values](Lanes<R> at) {
          highest = max(highest, at.only(load(values, at), -kInfinity<R>));
        });
        const R peak = max_lanes(highest);
        const R total = sum_over<R>(vocabulary, [=](Lanes<R> at) {
          const Vec<R> weight = exp_of_negative(load(values, at) - peak);
          store(values, at, weight);
          return weight;
        });
        *losses.at(row).as<R>() = std::log(total) + (peak - chosen);
        if (!gradient) continue;
        values[label] -= total;
        const R scale = 1 / total;
        each_vector<R>(vocabulary, [=](Lanes<R> at) { store(stored, at, load(values, at) * scale); });
      }
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
