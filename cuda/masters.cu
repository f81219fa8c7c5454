// Takes into a master copy each weight that is no longer that copy rounded. `Weights` does the work.
#include "elementwise.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2) masters(const Items<SpanItem> list) {
  const SpanItem item = list.items[list.item_index()];
  const Weights weights(list.bindings, item.extent, item.span);
  follow_previous_kernel();

  Values w;
  weights.load(w);
  weights.store(w);
}
