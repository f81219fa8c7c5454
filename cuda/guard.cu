// Finds the first tensor whose gradient has a NaN or a value above its limit.
#include "elementwise.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 4) guard(const Items<SpanItem> list, u32* first_bad) {
  const SpanItem item = list.items[list.item_index()];
  const Elements gradient(list.bindings, item.extent, item.span, GRADIENT);
  const float limit = list.bindings.scalars[item.span.tensor].guard_limit;
  follow_previous_kernel();

  Values g;
  gradient.load(g);
  bool good = true;
  EACH_VALUE(i) good &= fabsf(g[i]) <= limit;
  if (__any_sync(~0u, !good) && threadIdx.x % 32 == 0) atomicMin(first_bad, u32(item.span.tensor));
}
