// Adds the ranks' gradients in f32, in rank order, and divides the sum.
#include "elementwise.cuh"

struct Item {
  Extent extent;
  Place source, target;  // Rank r's term is r·stride elements after the source.
  u64 stride;
  u32 terms;
  float divisor;
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) reduce(const Launch<Item> launch) {
  const Item item = launch.items[launch.item_index()];
  follow_previous_kernel();

  Values sum, term;
  Place source = item.source;
  Elements(launch.bindings, item.extent, source).load(sum);
  for (u32 rank = 1; rank < item.terms; rank++) {
    source.start += item.stride;
    Elements(launch.bindings, item.extent, source).load(term);
    EACH_VALUE(i) sum[i] += term[i];
  }
  EACH_VALUE(i) sum[i] = canonical(sum[i] / item.divisor);
  Elements(launch.bindings, item.extent, item.target).store(sum);
}
