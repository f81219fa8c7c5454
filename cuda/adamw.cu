// AdamW by PyTorch's formula. The host works out the bias corrections.
#include "elementwise.cuh"

struct AdamWScalars {
  float beta1, gain1;
  u32 unused;
  float beta2, gain2, correction, eps;
};
ASSERT_LAYOUT(AdamWScalars);

extern "C" __global__ void __launch_bounds__(THREADS, 1) adamw(const Items<SpanItem> list) {
  const SpanItem item = list.items[list.item_index()];
  const Weights weights(list.bindings, item.extent, item.span);
  const Elements gradient(list.bindings, item.extent, item.span, GRADIENT);
  const Elements first(list.bindings, item.extent, item.span, FIRST_STATE);
  const Elements second(list.bindings, item.extent, item.span, SECOND_STATE);
  const StepScalars scalars = list.bindings.scalars[item.span.tensor];
  const auto own = list.bindings.scalars[item.span.tensor].rule_as<AdamWScalars>();
  follow_previous_kernel();

  Values w, g, m, v;
  weights.load(w);
  gradient.load(g);
  first.load(m);
  second.load(v);
  EACH_VALUE(i) {
    m[i] = fmaf(own.gain1, g[i] - m[i], m[i]);
    v[i] = fmaf(own.gain2 * g[i], g[i], own.beta2 * v[i]);
    const float u = m[i] / (sqrtf(v[i]) / own.correction + own.eps);
    w[i] = fmaf(-float(scalars.lr), u, w[i] * scalars.decay);
  }
  first.store(m);
  second.store(v);
  weights.store(w);
}
