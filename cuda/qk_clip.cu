// Multiplies a head's rows by its clip factor.
#include "elementwise.cuh"

struct QkClipItem {
  BlockRange extent;
  SpanRef span;
  u64 factor;
};
ASSERT_LAYOUT(QkClipItem);

extern "C" __global__ void __launch_bounds__(THREADS, 3) qk_clip(const Items<QkClipItem> list) {
  const QkClipItem item = list.items[list.item_index()];
  const float factor = list.bindings.clip_factors[item.factor];
  follow_previous_kernel();
  if (factor == 1.0f) return;

  const Weights weights(list.bindings, item.extent, item.span);
  Values w;
  weights.load(w);
  EACH_VALUE(i) w[i] *= factor;
  weights.store(w);
}
