// The arguments of the kernels that run many products, one after another, on each matrix of a batch.
// src/product/chain.rs writes them.
#pragma once
#include "product.cuh"

constexpr int MAX_BUFFERS = 12, MAX_PRODUCTS = 48;

struct alignas(8) Tile {
  int row, column;
};
ASSERT_LAYOUT(Tile);

struct Chain {
  ProductArguments products[MAX_PRODUCTS];
  u16 count;
  u16 fold_bits;  // Tiled: see `fold_end`.
  u32 batch;
  u32 window;             // Tiled: the matrices that go through the products together.
  u32 kept;               // Resident: NONE, or the buffer that a last symmetric result is stored to.
  const Tile* tiles;      // Tiled: each product's, for one matrix.
  u32* counters;          // Tiled: tickets drawn, then each matrix's results. Zero between launches.
  const float2* factors;  // Resident: null, or each matrix's. The first X is then still d, in bf16.
  char* spare;            // The `scratch_bytes` of launch.json, for experiments.

  // A symmetric matrix is mirrored only within blocks on its diagonal, of 256 or of the whole matrix.
  // What lies above those is never written: it is read as the transpose of what lies below.
  // This is where the block that holds a row or a column ends.
  DEVICE int fold_end(int index) const { return ((index >> fold_bits) + 1) << fold_bits; }
};
ASSERT_LAYOUT(Chain);
