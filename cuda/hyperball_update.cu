// W = keep·W - rate·U, with the factors of the piece that each element belongs to.
#include "positions.cuh"

struct HyperballUpdateItem {
  BlockRange extent;
  SpanRef span;
  PlaceRef source, factors;
  u64 matrix_start;  // In the whole tensor.
  u32 period, unit;  // Element i of the matrix takes pair number i % period / unit.
};
ASSERT_LAYOUT(HyperballUpdateItem);

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    hyperball_update(const Items<HyperballUpdateItem> list, const StepOptions* options) {
  const HyperballUpdateItem& item = list.items[list.item_index()];
  const Weights weights(list.bindings, item.extent, item.span);
  const Positions positions(list.bindings, item.extent, item.span, options[item.span.tensor]);
  follow_previous_kernel();
  if (options[item.span.tensor].is_skipped()) return;

  Values w, u;
  weights.load(w);
  Elements(list.bindings, item.extent, item.source).load_halves(u);
  const float* const factors = as_array<float>(list.bindings, item.factors);
  if (item.period == item.unit) {
    const float keep = factors[0], rate = factors[1];
    EACH_VALUE(i) w[i] = fmaf(-rate, u[i], w[i] * keep);
  } else {
#pragma unroll 1
    for (u32 i = 0; i < PER_THREAD; i++, shift_in(u, 0.0f)) {
      const u32 pair = u32(positions[i] - item.matrix_start) % item.period / item.unit;
      shift_in(w, fmaf(-factors[2 * pair + 1], u[0], w[0] * factors[2 * pair]));
    }
  }
  positions.round_if_stochastic(w, weights.dtype(), WEIGHT_BITS);
  weights.store(w);
}
