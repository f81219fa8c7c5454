// What both product kernels compute, for each matrix of a batch:
//
//   D = round(alpha·(A·B) + beta·C)
//
// The host defines:
//   OPERAND                     F16 or BF16: the type of A, B, C and D
//   A_TRANSPOSED, B_TRANSPOSED  0 where memory holds that operand with K contiguous (A as M by K,
//                               B as N by K), and 1 where it holds the transpose of that
//   SYMMETRIC                   1 to compute the lower triangle only, and mirror it
#pragma once
#include "common.cuh"

struct Problem {
  int rows, columns, depth;  // M, N and K.
  float alpha, beta;
  u32 has_c;        // Without C, beta·C is +0.
  u32 has_shifted;  // Also write round(D + shift·I). Symmetric products only.
  float shift;
};

DEVICE float finish(const Problem& problem, float sum, float c) {
  return fmaf(problem.alpha, sum, problem.beta * c);
}
