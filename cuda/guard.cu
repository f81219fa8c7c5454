// Finds the first tensor whose gradient has a NaN or a value above its limit.
#include "elementwise.cuh"

struct Item {
  Extent extent;
  Span span;
};

extern "C" __global__ void __launch_bounds__(THREADS, 4) guard(const Launch<Item> launch, u32* first_bad) {
  const Item item = launch.items[launch.item_index()];
  const Elements gradient(launch.bindings, item.extent, item.span, GRADIENT);
  const float limit = launch.bindings.rates[item.span.tensor].guard_limit;
  follow_previous_kernel();

  Values g;
  gradient.load(g);
  bool good = true;
  EACH_VALUE(i) good &= fabsf(g[i]) <= limit;
  if (__any_sync(~0u, !good) && threadIdx.x % 32 == 0) atomicMin(first_bad, u32(item.span.tensor));
}
