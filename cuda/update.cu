// W = W·(1 - lr·wd) - lr·scale·U
#include "elementwise.cuh"

struct UpdateItem {
  BlockRange extent;
  SpanRef span;
  PlaceRef source;
  double scale;
};
ASSERT_LAYOUT(UpdateItem);

extern "C" __global__ void __launch_bounds__(THREADS, 3) update(const Items<UpdateItem> list) {
  const UpdateItem& item = list.items[list.item_index()];
  const Weights weights(list.bindings, item.extent, item.span);
  const Elements source(list.bindings, item.extent, item.source);
  const StepScalars rates = list.bindings.scalars[item.span.tensor];
  const float rate = float(rates.lr * item.scale);
  follow_previous_kernel();

  Values w, u;
  weights.load(w);
  source.load_halves(u);
  EACH_VALUE(i) w[i] = fmaf(-rate, u[i], w[i] * rates.decay);
  weights.store(w);
}
