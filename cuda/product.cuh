// What every product computes, for each matrix of a batch:
//
//   D = round(alpha·(A·B) + beta·C)
//
// Without C, beta·C is +0. A symmetric product computes the lower triangle and mirrors it, and may
// also write round(D + shift·I). The host defines OPERAND, F16 or BF16: the type of A, B, C and D.
#pragma once
#include "common.cuh"

constexpr int SIDE = 64;

enum Form : u8 {
  GRAM,        // X·Xᵀ of a wide X.
  GRAM_TALL,   // Xᵀ·X of a tall one.
  SQUARE,      // S·S', of two symmetric matrices.
  APPLY,       // S·X
  APPLY_TALL,  // X·S
};

constexpr u8 NONE = 0xff;

struct ProductArguments {
  int rows, columns, depth;  // M, N and K.
  float alpha, beta, shift;
  u8 a, b, c, d, shifted;  // Indices of buffers. C and the shifted D may be NONE.
  Form form;
  u16 more_tiles;  // How many follow each listed tile, in a strip (strips.cuh).
  // For one matrix: the earlier products' listed tiles, its own, and where those are. Each is one ticket.
  u32 tiles_before, tiles, first_tile;

  DEVICE bool is_symmetric() const { return form <= SQUARE; }

  DEVICE float finish(float sum, float c) const { return fmaf(alpha, sum, beta * c); }
};
ASSERT_LAYOUT(ProductArguments);
