// The block sums of d², for a matrix that the momentum kernel did not see whole.
#include "tree_sum.cuh"

struct Item {
  Extent extent;
  Place source;
  u64 sums;
};

extern "C" __global__ void __launch_bounds__(THREADS, 8) sum_squares(const Launch<Item> launch) {
  const Item& item = launch.items[launch.item_index()];
  const Elements source(launch.bindings, item.extent, item.source);
  follow_previous_kernel();

  LaneSum squares;
  source.for_each([&](float d) { squares.add(d); });
  squares.write(launch.bindings.scratch<double>(item.sums), item.extent);
}
