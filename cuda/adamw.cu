// AdamW by PyTorch's formula. The bias corrections come with the scalars.
#include "positions.cuh"

struct AdamWScalars {
  float beta1, gain1;
  u32 unused;
  float beta2, gain2, correction, eps;
};
ASSERT_LAYOUT(AdamWScalars);

extern "C" __global__ void __launch_bounds__(THREADS, ONE_FEWER_ON_BLACKWELL(2))
    adamw(const Items<SpanItem> list, const StepOptions* all_options) {
  const SpanItem item = list.items[list.item_index()];
  const Weights weights(list.bindings, item.extent, item.span);
  const Elements gradient(list.bindings, item.extent, item.span, GRADIENT);
  const Elements first(list.bindings, item.extent, item.span, FIRST_STATE);
  const Elements second(list.bindings, item.extent, item.span, SECOND_STATE);
  const StepScalars scalars = list.bindings.scalars[item.span.tensor];
  const auto own = list.bindings.scalars[item.span.tensor].rule_as<AdamWScalars>();
  const StepOptions& options = all_options[item.span.tensor];
  follow_previous_kernel();
  if (options.is_skipped()) return;

  Values w, g, m, v;
  weights.load(w);
  gradient.load(g);
  first.load(m);
  second.load(v);
  EACH_VALUE(i) {
    g[i] *= options.gradient_factor;
    m[i] = fmaf(own.gain1, g[i] - m[i], m[i]);
    v[i] = fmaf(own.gain2 * g[i], g[i], own.beta2 * v[i]);
    const float u = m[i] / (sqrtf(v[i]) / own.correction + own.eps);
    w[i] = fmaf(-float(scalars.lr), u, options.spares(w[i], m[i]) ? w[i] : w[i] * scalars.decay);
  }
  first.store(m);
  second.store(v);
  Positions(list.bindings, item.extent, item.span, options)
      .round_if_stochastic(w, weights.dtype(), WEIGHT_BITS);
  weights.store(w);
}
