// Small batches of different shapes in one launch of product.cu. Alone, each would leave most of the card
// idle while it waits for one product after another. Here each has a share of the blocks.
#pragma once
#include "box.cuh"

constexpr int MAX_MIXED = 8;

struct Mix {
  Maps maps[MAX_MIXED];
  Chain chains[MAX_MIXED];
  u32 blocks[MAX_MIXED];  // Of each batch, in the grid's order.
  u32 padding[24];        // To the maps' alignment.

  DEVICE int batch_of_block() const {
    int batch = 0;
    for (u32 end = blocks[0]; blockIdx.x >= end; end += blocks[batch]) batch++;
    return batch;
  }
};
ASSERT_LAYOUT(Mix);
