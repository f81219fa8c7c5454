// The block sums of d², for a matrix or a shard that the momentum kernel did not add up.
#include "tree_sum.cuh"

struct SumSquaresItem {
  BlockRange extent;
  PlaceRef source;
  u64 sums;
};
ASSERT_LAYOUT(SumSquaresItem);

extern "C" __global__ void __launch_bounds__(THREADS, 8) sum_squares(const Items<SumSquaresItem> list) {
  const SumSquaresItem& item = list.items[list.item_index()];
  const Elements source(list.bindings, item.extent, item.source);
  follow_previous_kernel();

  LaneSum squares;
  source.for_each([&](float d) { squares.add(d); });
  squares.write(list.bindings.scratch<double>(item.sums), item.extent);
}
