// Transposes matrices of 16-bit values. A thread block takes one tile of 64 by 64 through shared
// memory, so that both its loads and its stores run along rows.
#include "elementwise.cuh"

constexpr u32 SIDE = 64;
static_assert(SIDE * SIDE == BLOCK);

struct TransposeItem {
  BlockRange extent;
  PlaceRef source, target;
  u32 rows, columns;  // Of the source.
};
ASSERT_LAYOUT(TransposeItem);

extern "C" __global__ void __launch_bounds__(THREADS, 4) transpose(const Items<TransposeItem> list) {
  __shared__ u16 tile[SIDE][SIDE + 2];  // The padding spreads a column over the banks.
  const TransposeItem item = list.items[list.item_index()];
  const Elements source(list.bindings, item.extent, item.source);
  const Elements target(list.bindings, item.extent, item.target);
  const u32 index = blockIdx.x - item.extent.first_block, across = (item.columns + SIDE - 1) / SIDE;
  const u32 top = index / across * SIDE, left = index % across * SIDE;
  follow_previous_kernel();

  EACH_VALUE(i) {
    const u32 row = threadIdx.x / SIDE + i * (THREADS / SIDE), column = threadIdx.x % SIDE;
    if (top + row < item.rows && left + column < item.columns)
      tile[row][column] = source.workspace<u16>((top + row) * item.columns + left + column);
  }
  __syncthreads();
  EACH_VALUE(i) {
    const u32 column = threadIdx.x / SIDE + i * (THREADS / SIDE), row = threadIdx.x % SIDE;
    if (top + row < item.rows && left + column < item.columns)
      target.workspace<u16>((left + column) * item.rows + top + row) = tile[row][column];
  }
}
