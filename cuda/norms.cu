// Adds a matrix's block sums, and gives 1 / max(‖d‖, eps) as two factors. One thread block a matrix.
#include "tree_sum.cuh"

struct NormsArguments {
  const double* sums;
  float2* factors;
  u64 blocks;  // The sums that each matrix has.
  double eps;
};
ASSERT_LAYOUT(NormsArguments);

extern "C" __global__ void __launch_bounds__(THREADS) norms(const NormsArguments arguments) {
  const auto [sums, factors, blocks, eps] = arguments;
  follow_previous_kernel();

  double lane_sum = 0.0;
  for (u64 block = threadIdx.x; block < blocks; block += THREADS)
    lane_sum += sums[blockIdx.x * blocks + block];
  const double sum = tree_sum(lane_sum);
  if (threadIdx.x == 0) factors[blockIdx.x] = factors_of_norm(sum, eps);
}
