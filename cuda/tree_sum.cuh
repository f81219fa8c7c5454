// The fixed order in which squares are added. Each thread is one lane of the sum.
#pragma once
#include "elementwise.cuh"
#include "norm.cuh"

// Adds neighbouring lanes in pairs until one sum is left. Thread 0 gets it.
DEVICE double tree_sum(double lane_sum) {
  constexpr u32 WARPS = THREADS / 32;
  __shared__ double warp_sums[WARPS];
  const double warp_sum = add_neighbours(lane_sum, 32);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = warp_sum;
  __syncthreads();
  return threadIdx.x < 32 ? add_neighbours(warp_sums[threadIdx.x % WARPS], WARPS) : 0.0;
}

// The same, but every thread gets it, and it may be called again.
DEVICE double shared_tree_sum(double lane_sum) {
  __shared__ double total;
  const double sum = tree_sum(lane_sum);
  if (threadIdx.x == 0) total = sum;
  __syncthreads();
  return total;
}

// One thread's share of a block's sum of squares.
struct LaneSum {
  double sum = 0.0;

  DEVICE void add(float d) {
    const double rounded = round_to(BF16, d);
    sum = fma(rounded, rounded, sum);  // The square is exact, so this is a plain addition.
  }

  // Writes the block's sum to its place among the matrix's sums.
  DEVICE void write(double* sums, BlockRange extent) const {
    const double block_sum = tree_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x - extent.first_block] = block_sum;
  }
};
