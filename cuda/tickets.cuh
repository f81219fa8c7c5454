// The order in which the blocks of one launch share out a chain's tiles.
//
// Tiles are numbered: window by window, then product by product, then matrix by matrix. A block that
// is nearly free draws the next number. A tile depends only on lower numbers, and those have all been
// drawn by blocks that are running, so no launch can wait for ever, however few of its blocks fit.
// A strip of tiles (strips.cuh) counts as one tile here.
#pragma once
#include "chain.cuh"

struct Job {
  int product, matrix;
  Tile tile;  // Of the whole cluster. The product is -1 when there are no more.
};

DEVICE u32 tiles_of_a_matrix(const Chain& chain) {
  const ProductArguments& last = chain.products[chain.count - 1];
  return last.tiles_before + last.tiles;
}

// `product` is that of the last job, which saves searching from the start.
DEVICE Job job_of(const Chain& chain, u32 ticket, u32 tiles_a_matrix, int product) {
  const u32 first_matrix = ticket / (chain.window * tiles_a_matrix) * chain.window;
  const u32 matrices = min(chain.window, chain.batch - first_matrix);
  ticket -= first_matrix * tiles_a_matrix;
  if (ticket < chain.products[product].tiles_before * matrices) product = 0;
  while (product + 1 < chain.count && ticket >= chain.products[product + 1].tiles_before * matrices)
    product++;

  const ProductArguments& found = chain.products[product];
  ticket -= found.tiles_before * matrices;
  return {product, int(first_matrix + ticket / found.tiles),
          chain.tiles[found.first_tile + ticket % found.tiles]};
}

// Says that a part of a tile is written. Nothing waits for the last product.
DEVICE void count_result(const Chain& chain, int matrix) { add_to_counter(chain.counters + 1 + matrix, 1); }

// Whether the matrix's earlier products are done, whose tiles are each counted in this many parts.
DEVICE bool has_operands(const Chain& chain, const Job& job, u32 parts) {
  const u32 needed = chain.products[job.product].tiles_before * parts;
  return needed == 0 || load_counter(chain.counters + 1 + job.matrix) >= needed;
}

DEVICE void wait_for_operands(const Chain& chain, const Job& job, u32 parts) {
  while (!has_operands(chain, job, parts)) continue;
}
