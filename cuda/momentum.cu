// m = mu·m + gain·g, and the direction d in bf16. For a whole matrix, also the block sums of d².
#include "tree_sum.cuh"

struct MomentumScalars {
  float mu, gain;
  u32 nesterov;
};
ASSERT_LAYOUT(MomentumScalars);

struct MomentumItem {
  BlockRange extent;
  SpanRef span;
  PlaceRef direction;  // Its start is NOWHERE if another replica supplies d.
  u64 sums;            // NOWHERE for a shard.
};
ASSERT_LAYOUT(MomentumItem);

extern "C" __global__ void __launch_bounds__(THREADS, 3) momentum(const Items<MomentumItem> list) {
  const BindingPointers& bindings = list.bindings;
  const MomentumItem& item = list.items[list.item_index()];
  const Elements gradient(bindings, item.extent, item.span, GRADIENT);
  const Elements state(bindings, item.extent, item.span, FIRST_STATE);
  const auto scalars = bindings.scalars[item.span.tensor].rule_as<MomentumScalars>();
  follow_previous_kernel();

  Values g, m, d;
  gradient.load(g);
  state.load(m);
  EACH_VALUE(i) {
    const float taken = scalars.gain * g[i];
    m[i] = fmaf(scalars.mu, m[i], taken);
    d[i] = scalars.nesterov ? fmaf(scalars.mu, m[i], taken) : m[i];
  }
  state.store(m);
  if (item.direction.start != NOWHERE) Elements(bindings, item.extent, item.direction).store(d);
  if (item.sums == NOWHERE) return;
  LaneSum squares;
  EACH_VALUE(i) squares.add(d[i]);
  squares.write(bindings.scratch<double>(item.sums), item.extent);
}
