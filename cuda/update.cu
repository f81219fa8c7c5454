// W = W·(1 - lr·wd) - lr·scale·U
#include "elementwise.cuh"

struct Item {
  Extent extent;
  Span span;
  Place source;
  double scale;
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) update(const Launch<Item> launch) {
  const Item& item = launch.items[launch.item_index()];
  const Weights weights(launch.bindings, item.extent, item.span);
  const Elements source(launch.bindings, item.extent, item.source);
  const Rates rates = launch.bindings.rates[item.span.tensor];
  const float rate = float(rates.lr * item.scale);
  follow_previous_kernel();

  Values w, u;
  source.load_halves(u);
  weights.load(w);
  EACH_VALUE(i) w[i] = fmaf(-rate, u[i], w[i] * rates.decay);
  weights.store(w);
}
