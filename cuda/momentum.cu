// m = mu·m + gain·g, and the direction d in bf16. If asked, also the block sums of d².
#include "positions.cuh"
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
  u64 sums;            // NOWHERE if `sum_squares` makes them.
};
ASSERT_LAYOUT(MomentumItem);

extern "C" __global__ void __launch_bounds__(THREADS, ONE_FEWER_ON_BLACKWELL(3))
    momentum(const Items<MomentumItem> list, const StepOptions* all_options) {
  const BindingPointers& bindings = list.bindings;
  const MomentumItem& item = list.items[list.item_index()];
  const Elements gradient(bindings, item.extent, item.span, GRADIENT);
  const Elements state(bindings, item.extent, item.span, FIRST_STATE);
  const auto scalars = bindings.scalars[item.span.tensor].rule_as<MomentumScalars>();
  const StepOptions& options = all_options[item.span.tensor];
  const float factor = options.gradient_factor;
  follow_previous_kernel();
  if (options.is_skipped()) return;

  Values g, m, d;
  gradient.load(g);
  state.load(m);
  EACH_VALUE(i) {
    const float taken = scalars.gain * (g[i] * factor);
    m[i] = fmaf(scalars.mu, m[i], taken);
    d[i] = scalars.nesterov ? fmaf(scalars.mu, m[i], taken) : m[i];
  }
  if (item.direction.start != NOWHERE) Elements(bindings, item.extent, item.direction).store(d);
  LaneSum squares;
  if (item.sums != NOWHERE) EACH_VALUE(i) squares.add(d[i]);
  Positions(bindings, item.extent, item.span, options).round_if_stochastic(m, state.dtype(), MOMENTUM_BITS);
  state.store(m);
  if (item.sums != NOWHERE) squares.write(bindings.scratch<double>(item.sums), item.extent);
}
