// How threads share a recurrent layer. A job is some rows of one direction, and needs nothing from any
// other job. A team does a job: its members each own a slice of the units, and meet at every step.
#pragma once

#include <vector>

#include "../kernels.h"
#include "../schedule.h"
#include "../threads.h"
#include "product.h"

namespace fastlm::FASTLM_ISA {

struct Member {
  const Schedule& schedule;
  int direction;
  bool reverse;
  Range rows;
  int64_t tokens;  // in those rows
  int index, count;
  Barrier& barrier;

  void meet() const { barrier.wait(count); }
  template <class R>
  Range slice(int64_t size) const {
    return share(size, index, count, kPanel<R>);
  }
  // How many tokens a row's step at `next` lies from that at `position`.
  int64_t ahead(int64_t position, int64_t next) const {
    const Step step = schedule.at(next, reverse);
    return step.rows ? step.first_token - schedule.at(position, reverse).first_token : 0;
  }
  // The job's rows that are active at a step.
  Range active(const Step& step) const { return {rows.begin, std::clamp(step.rows, rows.begin, rows.end)}; }
};

inline int64_t tokens_before_row(const Schedule& schedule, int64_t row) {
  int64_t tokens = 0;
  schedule.walk(false, [&](int64_t t) { tokens += std::min(schedule.at(t, false).rows, row); });
  return tokens;
}

// The row at which `part` of `parts` of the tokens have been passed.
inline int64_t row_boundary(const Schedule& schedule, int64_t part, int64_t parts) {
  int64_t low = 0, high = schedule.at(0, false).rows;
  if (part == 0 || part == parts) return part ? high : low;
  const int64_t target = 2 * schedule.tokens() * part / parts;
  while (low < high) {
    const int64_t row = (low + high) / 2;
    const bool short_of = tokens_before_row(schedule, row) + tokens_before_row(schedule, row + 1) < target;
    short_of ? low = row + 1 : high = row;
  }
  return low;
}

// Larger teams meet more often and trade state through the shared cache, but each member reads fewer
// weights. So a team is the smallest whose weights fit its cores' own caches, or have enough rows to repay
// being streamed.
inline int team_size(int threads, int directions, int64_t rows, int64_t weights, int64_t slices) {
  constexpr int64_t kCachedWeights = 96 << 10, kStreamedWeights = 1 << 20, kStreamingRows = 12;
  constexpr int64_t kWorkPerMeeting = 1 << 15;
  int best = 1;
  for (int size = 1; size <= threads; ++size) {
    if (threads % size) continue;
    if (size > slices || (size > 1 && weights * (rows + 2) / size < kWorkPerMeeting)) break;
    best = size;
    const int64_t rows_each = rows * directions / (threads / size), weights_each = weights / size;
    if (rows_each >= 1 && weights_each <= kCachedWeights) break;
    if (rows_each >= kStreamingRows && weights_each <= kStreamedWeights) break;
  }
  return best;
}

// Calls run(member) on each member of each job's team, inside one parallel region.
template <class R, class Run>
void each_member(int threads, const Walk& walk, int64_t batch, int64_t units, Run&& run) {
  constexpr int64_t kGrain = 1 << 18;
  const Schedule schedule(walk.batch_sizes.data.as<int64_t>(), walk.steps, batch);
  const Weights& w = walk.weights[0];
  const int directions = static_cast<int>(walk.weights.size());
  const int64_t weights = w.hh.size[0] * w.hh.size[1] + w.hr.size[0] * w.hr.size[1];
  threads = threads_for(threads, (schedule.tokens() + 4) * directions * (weights + 64 * units), kGrain);
  std::vector<Barrier> barriers(threads);
  parallel(threads, [&](int thread, int count) {
    [[maybe_unused]] FlushDenormals flush;
    const int64_t mean_rows = ceil_div(schedule.tokens(), schedule.steps());
    const int size = team_size(count, directions, mean_rows, weights, ceil_div(units, kPanel<R>));
    const int teams = count / size, team = thread / size;
    const int parts = teams % directions ? teams : teams / directions;
    try {
      for (int job = team; job < directions * parts; job += teams) {
        const int direction = job / parts, part = job % parts;
        const Range rows{row_boundary(schedule, part, parts), row_boundary(schedule, part + 1, parts)};
        const int64_t tokens =
            tokens_before_row(schedule, rows.end) - tokens_before_row(schedule, rows.begin);
        if (tokens == 0) continue;
        run(Member{schedule, direction, walk.weights[direction].reverse, rows, tokens, thread % size, size,
                   barriers[team]});
      }
    } catch (...) {
      barriers[team].abandon();
      throw;
    }
  });
}

}  // namespace fastlm::FASTLM_ISA
