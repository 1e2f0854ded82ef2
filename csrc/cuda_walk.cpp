#include "cuda_walk.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "schedule.h"

namespace fastlm {
namespace {

// cuLaunchKernel, declared here so that the build needs no CUDA toolkit.
using LaunchKernel = int (*)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                             void* stream, void** parameters, void** extra);

void launch_directly(DirectLaunch& direct, Grid grid, StepParameters step, std::vector<void*>& addresses) {
  auto& [launch_kernel, function, stream, threads, shared_bytes, parameters] = direct;
  addresses.clear();
  for (int64_t& value : step) addresses.push_back(&value);
  for (uint64_t& value : parameters) addresses.push_back(&value);
  const int status = reinterpret_cast<LaunchKernel>(launch_kernel)(
      reinterpret_cast<void*>(function), grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes,
      reinterpret_cast<void*>(stream), addresses.data(), nullptr);
  if (status != 0) {
    throw std::runtime_error("a recurrent step failed to launch: CUDA error " + std::to_string(status));
  }
}

// Also returns the most rows that any direction touches.
std::pair<StepParameters, int64_t> describe(const Schedule& schedule, int64_t position,
                                            const std::vector<bool>& reverse) {
  StepParameters parameters{position};
  int64_t rows = 0;
  for (const bool backwards : reverse) {
    const Step step = schedule.at(position, backwards), next = schedule.at(position + 1, backwards);
    const std::array values{step.first_token, step.rows, next.first_token, next.rows};
    std::copy(values.begin(), values.end(), parameters.begin() + (backwards ? 5 : 1));
    rows = std::max({rows, step.rows, next.rows});
  }
  return {parameters, rows};
}

}  // namespace

void cuda_walk(uintptr_t batch_sizes, int64_t steps, int64_t batch, const std::vector<bool>& reverse,
               bool backpropagate, int64_t tile_rows, const std::vector<uint32_t>& column_tiles,
               const TritonLaunch& through_triton) {
  const Schedule schedule(reinterpret_cast<const int64_t*>(batch_sizes), steps, batch);
  std::vector<std::optional<DirectLaunch>> direct(column_tiles.size());
  std::vector<void*> addresses;
  const auto visit = [&](int64_t position) {
    const auto [step, rows] = describe(schedule, position, reverse);
    const auto row_tiles = static_cast<uint32_t>((rows + tile_rows - 1) / tile_rows);
    for (size_t phase = 0; phase < direct.size(); ++phase) {
      const Grid grid{row_tiles, column_tiles[phase], static_cast<uint32_t>(reverse.size())};
      if (direct[phase]) {
        launch_directly(*direct[phase], grid, step, addresses);
      } else {
        direct[phase] = through_triton(phase, grid, step);
      }
    }
  };
  if (!backpropagate) visit(-1);
  schedule.walk(backpropagate, visit);
  if (backpropagate) visit(-1);
}

}  // namespace fastlm
