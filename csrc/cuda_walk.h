// The loop through time on a GPU: each phase of each step is one launch of a compiled Triton kernel.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <tuple>
#include <vector>

namespace fastlm {

// A kernel's leading parameters: the position, then the first token and the rows of that step and of the
// next, for directions that walk forwards and again for those that walk backwards.
using StepParameters = std::array<int64_t, 9>;
using Grid = std::array<uint32_t, 3>;  // row tiles, column tiles, directions

// All that it takes to launch a kernel again: the addresses of cuLaunchKernel, the function and the stream;
// threads; bytes of shared memory; and the parameters after StepParameters, which are all 64 bits wide.
using DirectLaunch = std::tuple<uintptr_t, uintptr_t, uintptr_t, uint32_t, uint32_t, std::vector<uint64_t>>;

// Launches a phase through Triton. Once it returns a DirectLaunch, it is not called for that phase again.
using TritonLaunch = std::function<std::optional<DirectLaunch>(size_t, Grid, StepParameters)>;

// Launches each phase, in order, at positions -1 (no active rows) to steps - 1, or the other way for BPTT.
// `batch_sizes` is the address of `steps` 64-bit counts, or 0 for `batch` rows at each step.
void cuda_walk(uintptr_t batch_sizes, int64_t steps, int64_t batch, const std::vector<bool>& reverse,
               bool backpropagate, int64_t tile_rows, const std::vector<uint32_t>& column_tiles,
               const TritonLaunch& through_triton);

}  // namespace fastlm
