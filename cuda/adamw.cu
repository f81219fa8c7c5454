// AdamW by PyTorch's formula. The host works out the bias corrections.
#include "elementwise.cuh"

struct Item {
  Extent extent;
  Span span;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) adamw(const Launch<Item> launch) {
  const Item item = launch.items[launch.item_index()];
  const Weights weights(launch.bindings, item.extent, item.span);
  const Elements gradient(launch.bindings, item.extent, item.span, GRADIENT);
  const Elements momentum(launch.bindings, item.extent, item.span, MOMENTUM);
  const Elements variance(launch.bindings, item.extent, item.span, VARIANCE);
  const Rates rates = launch.bindings.rates[item.span.tensor];
  follow_previous_kernel();

  Values w, g, m, v;
  weights.load(w);
  gradient.load(g);
  momentum.load(m);
  variance.load(v);
  EACH_VALUE(i) {
    m[i] = fmaf(rates.gain, g[i] - m[i], m[i]);
    v[i] = fmaf(rates.gain2 * g[i], g[i], rates.beta2 * v[i]);
    const float u = m[i] / (sqrtf(v[i]) / rates.correction + rates.eps);
    w[i] = fmaf(-float(rates.lr), u, w[i] * rates.decay);
  }
  momentum.store(m);
  variance.store(v);
  weights.store(w);
}
