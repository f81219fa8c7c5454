// Multiplies a head's rows by its clip factor.
#include "elementwise.cuh"

struct Item {
  Extent extent;
  Span span;
  u64 factor;
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) qk_clip(const Launch<Item> launch) {
  const Item item = launch.items[launch.item_index()];
  const float factor = launch.bindings.clip_factors[item.factor];
  follow_previous_kernel();
  if (factor == 1.0f) return;

  const Weights weights(launch.bindings, item.extent, item.span);
  Values w;
  weights.load(w);
  EACH_VALUE(i) w[i] *= factor;
  weights.store(w);
}
