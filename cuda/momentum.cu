// m = mu·m + gain·g, and the direction d in bf16. For a whole matrix, also the block sums of d².
#include "tree_sum.cuh"

struct Item {
  Extent extent;
  Span span;
  Place direction;  // Its start is NOWHERE if another replica supplies d.
  u64 sums;         // NOWHERE for a shard.
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) momentum(const Launch<Item> launch) {
  const Bindings& bindings = launch.bindings;
  const Item& item = launch.items[launch.item_index()];
  const Elements gradient(bindings, item.extent, item.span, GRADIENT);
  const Elements state(bindings, item.extent, item.span, MOMENTUM);
  const Rates rates = bindings.rates[item.span.tensor];
  follow_previous_kernel();

  Values g, m, d;
  gradient.load(g);
  state.load(m);
  EACH_VALUE(i) {
    const float taken = rates.gain * g[i];
    m[i] = fmaf(rates.mu, m[i], taken);
    d[i] = rates.nesterov ? fmaf(rates.mu, m[i], taken) : m[i];
  }
  state.store(m);
  if (item.direction.start != NOWHERE) Elements(bindings, item.extent, item.direction).store(d);
  if (item.sums == NOWHERE) return;
  LaneSum squares;
  EACH_VALUE(i) squares.add(d[i]);
  squares.write(bindings.scratch<double>(item.sums), item.extent);
}
