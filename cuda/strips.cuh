// A ticket of S·X may stand for a strip of tiles along the long side. Drawing a ticket and reporting
// its result take longer than a shallow tile does, and a strip pays for them once.
#pragma once
#include "chain.cuh"

constexpr int TILE_ROWS = SIDE * CONSUMERS * CLUSTER, TILE_COLUMNS = SIDE * MAX_PIECES;

// The tiles of the strip that starts with this one.
DEVICE int strip_length(const ProductArguments& product, Tile first) {
  const int left = product.form == APPLY ? (product.columns - first.column - 1) / TILE_COLUMNS
                                         : (product.rows - first.row - 1) / TILE_ROWS;
  return 1 + min(left, int(product.more_tiles));
}

DEVICE Tile next_in_strip(const ProductArguments& product, Tile tile) {
  return product.form == APPLY ? Tile{tile.row, tile.column + TILE_COLUMNS}
                               : Tile{tile.row + TILE_ROWS, tile.column};
}
