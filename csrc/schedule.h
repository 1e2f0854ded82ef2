// The walk through time that every recurrent backend follows.
#pragma once

#include <cstdint>
#include <vector>

namespace fastlm {

// One time step: rows 0 to rows - 1 are active, and are the packed tokens from first_token on.
struct Step {
  int64_t first_token = 0;
  int64_t rows = 0;
};

class Schedule {
 public:
  // batch_sizes never rises and may end in zeros, which are dropped. Null means `batch` rows at each step.
  Schedule(const int64_t* batch_sizes, int64_t steps, int64_t batch) : starts_{0} {
    starts_.reserve(steps + 1);
    for (int64_t t = 0; t < steps; ++t) {
      const int64_t rows = batch_sizes ? batch_sizes[t] : batch;
      if (rows > 0) starts_.push_back(starts_.back() + rows);
    }
  }

  int64_t steps() const { return static_cast<int64_t>(starts_.size()) - 1; }
  int64_t tokens() const { return starts_.back(); }

  // The step that a direction visits at `position`; one without rows before the first and after the last.
  Step at(int64_t position, bool reverse) const {
    if (position < 0 || position >= steps()) return {};
    const int64_t t = reverse ? steps() - 1 - position : position;
    return {starts_[t], starts_[t + 1] - starts_[t]};
  }

  // Calls visit(position) in the order of a forward pass or, for BPTT, in the opposite order.
  template <class Visit>
  void walk(bool backpropagate, Visit&& visit) const {
    for (int64_t i = 0; i < steps(); ++i) visit(backpropagate ? steps() - 1 - i : i);
  }

 private:
  std::vector<int64_t> starts_;
};

}  // namespace fastlm
