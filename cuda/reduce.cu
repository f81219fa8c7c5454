// Adds the ranks' gradients in f32, in rank order, and divides the sum.
#include "elementwise.cuh"

struct ReduceItem {
  BlockRange extent;
  PlaceRef source, target;  // Rank r's term is r·stride elements after the source.
  u64 stride;
  u32 terms;
  float divisor;
};
ASSERT_LAYOUT(ReduceItem);

extern "C" __global__ void __launch_bounds__(THREADS, 2) reduce(const Items<ReduceItem> list) {
  const ReduceItem item = list.items[list.item_index()];
  follow_previous_kernel();

  Values sum, term;
  PlaceRef source = item.source;
  Elements(list.bindings, item.extent, source).load(sum);
  for (u32 rank = 1; rank < item.terms; rank++) {
    source.start += item.stride;
    Elements(list.bindings, item.extent, source).load(term);
    EACH_VALUE(i) sum[i] += term[i];
  }
  EACH_VALUE(i) sum[i] = canonical(sum[i] / item.divisor);
  Elements(list.bindings, item.extent, item.target).store(sum);
}
