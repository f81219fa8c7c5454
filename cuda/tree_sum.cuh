// The fixed order in which squares are added. Each thread is one lane of the sum.
#pragma once
#include "elementwise.cuh"

DEVICE double add_neighbours(double sum, u32 lanes) {
#pragma unroll
  for (u32 distance = 1; distance < lanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// Adds neighbouring lanes in pairs until one sum is left. Thread 0 gets it.
DEVICE double tree_sum(double lane_sum) {
  constexpr u32 WARPS = THREADS / 32;
  __shared__ double warp_sums[WARPS];
  const double warp_sum = add_neighbours(lane_sum, 32);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = warp_sum;
  __syncthreads();
  return threadIdx.x < 32 ? add_neighbours(warp_sums[threadIdx.x % WARPS], WARPS) : 0.0;
}

// Writes this block's sum of squares of d, rounded to bf16, to its place among the matrix's sums.
DEVICE void write_block_sum(const Values& d, double* sums, Extent extent) {
  double lane_sum = 0.0;
  EACH_VALUE(i) {
    const double rounded = round_to(BF16, d[i]);
    lane_sum = fma(rounded, rounded, lane_sum);  // The square is exact, so this is a plain addition.
  }
  const double sum = tree_sum(lane_sum);
  if (threadIdx.x == 0) sums[blockIdx.x - extent.first_block] = sum;
}
