// W = W·(1 - lr·wd) - lr·scale·U
#include "positions.cuh"

struct UpdateItem {
  BlockRange extent;
  SpanRef span;
  PlaceRef source;
  double scale;
};
ASSERT_LAYOUT(UpdateItem);

extern "C" __global__ void __launch_bounds__(THREADS, ONE_FEWER_ON_BLACKWELL(3))
    update(const Items<UpdateItem> list, const StepOptions* all_options) {
  const UpdateItem& item = list.items[list.item_index()];
  const Weights weights(list.bindings, item.extent, item.span);
  const Elements source(list.bindings, item.extent, item.source);
  const StepScalars rates = list.bindings.scalars[item.span.tensor];
  const StepOptions& options = all_options[item.span.tensor];
  const float rate = float(rates.lr * item.scale);
  follow_previous_kernel();
  if (options.is_skipped()) return;

  Values w, u;
  weights.load(w);
  source.load_halves(u);
  EACH_VALUE(i) w[i] = fmaf(-rate, u[i], options.spares(w[i], u[i]) ? w[i] : w[i] * rates.decay);
  Positions(list.bindings, item.extent, item.span, options)
      .round_if_stochastic(w, weights.dtype(), WEIGHT_BITS);
  weights.store(w);
}
