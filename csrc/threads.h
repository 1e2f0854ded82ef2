// Work shared between the threads of PyTorch's OpenMP runtime; without OpenMP, one thread does it all.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "array.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fastlm {

// Vanishing gradients and softmax tails produce denormals, which cost some processors a hundred cycles each.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(outer_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(outer_); }

 private:
  unsigned outer_ = _mm_getcsr();
#endif
};

// As many threads as have at least `grain` of the work each.
inline int threads_for(int threads, int64_t work, int64_t grain) {
  return static_cast<int>(std::clamp<int64_t>(work / grain, 1, threads));
}

// Part `index` of `count` nearly equal parts of [0, size), each starting on a multiple of `unit`.
inline Range share(int64_t size, int64_t index, int64_t count, int64_t unit = 1) {
  const int64_t units = ceil_div(size, unit);
  return {std::min(size, units * index / count * unit), std::min(size, units * (index + 1) / count * unit)};
}

// Calls body(part) for the fewest nearly equal parts of `range` that are no longer than about `limit`.
template <class Body>
void each_block(Range range, int64_t limit, int64_t unit, Body&& body) {
  if (range.size() <= limit) return body(range);
  const int64_t count = ceil_div(range.size(), limit);
  for (int64_t i = 0; i < count; ++i) {
    const Range part = share(range.size(), i, count, unit);
    body(Range{range.begin + part.begin, range.begin + part.end});
  }
}

// Runs body(index, count) on each of `count` threads; the runtime may grant fewer than were asked for.
template <class Body>
void parallel([[maybe_unused]] int threads, Body&& body) {
#ifdef _OPENMP
  if (threads > 1) {
    std::exception_ptr failure;
    // A team of another size than PyTorch's would make the runtime end and restart its threads.
#pragma omp parallel
    try {
      const int count = std::min(threads, omp_get_num_threads());
      if (omp_get_thread_num() < count) body(omp_get_thread_num(), count);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  body(0, 1);
}

// Runs body(task) for each task. Neighbouring tasks share cache lines, so each thread works through its own
// run of them before it helps the others.
template <class Body>
void each_task(int threads, int64_t tasks, Body&& body) {
  struct alignas(128) Counter {
    std::atomic<int64_t> taken = 0;
  };
  threads = threads_for(threads, tasks, 1);
  std::vector<Counter> counters(threads);
  parallel(threads, [&](int index, int count) {
    [[maybe_unused]] FlushDenormals flush;
    for (int turn = 0; turn < count; ++turn) {
      const int owner = (index + turn) % count;
      const Range run = share(tasks, owner, count);
      for (int64_t task; (task = run.begin + counters[owner].taken++) < run.end;) body(task);
    }
  });
}

// Elements of a streaming kernel that are worth waking a thread for.
constexpr int64_t kStreamGrain = 8192;

inline int threads_for_rows(int threads, const Array& matrix) {
  return threads_for(threads_for(threads, matrix.size[0], 1), matrix.elements(), kStreamGrain);
}

// Runs body(rows) on each thread's share of a matrix's rows.
template <class Body>
void each_row_range(int threads, const Array& matrix, Body&& body) {
  parallel(threads_for_rows(threads, matrix),
           [&](int index, int count) { body(share(matrix.size[0], index, count)); });
}

// A spinning barrier for some of a region's threads. A recurrent step can be shorter than a sleep and wake.
class alignas(128) Barrier {
 public:
  void wait(int members) {
    if (members == 1) return;
    const int64_t arrival = arrivals_.fetch_add(1, std::memory_order_acq_rel);
    const int64_t release = std::min((arrival / members + 1) * members, kAbandoned);
    for (int64_t spins = 0; arrivals_.load(std::memory_order_acquire) < release; ++spins) {
      if (spins > kSpinsBeforeYield) std::this_thread::yield();
    }
    if (arrivals_.load(std::memory_order_relaxed) >= kAbandoned) throw std::bad_alloc();
  }

  // Called by a member that has run out of memory, so that the others fail too instead of waiting.
  void abandon() { arrivals_.fetch_or(kAbandoned); }

 private:
  static constexpr int64_t kSpinsBeforeYield = 20000, kAbandoned = int64_t{1} << 60;
  std::atomic<int64_t> arrivals_ = 0;
};

}  // namespace fastlm
