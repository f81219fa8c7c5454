// The parts of a norm that do not depend on how many threads work on it.
#pragma once
#include "common.cuh"

// Adds neighbouring lanes of a warp in pairs, until each `lanes` of them have one sum.
DEVICE double add_neighbours(double sum, u32 lanes) {
#pragma unroll
  for (u32 distance = 1; distance < lanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// 1 / max(√sum, eps), as two factors. One alone could leave f32's range.
DEVICE float2 factors_of_norm(double sum, double eps) {
  const double size = sqrt(sum);
  const double divisor = size > eps ? size : eps;
  const double coarse = divisor > 0x1p64 ? 0x1p-64 : divisor < 0x1p-64 ? 0x1p64 : 1.0;
  const double fine = size == 0.0 ? 0.0 : 1.0 / (divisor * coarse);
  return {float(coarse), float(fine)};
}
