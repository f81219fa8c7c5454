// The two factors with which keep·W - rate·U is a step along U, scaled back to W's norm. The norm after
// the step follows from the sums of U², W·U and W². One thread block a matrix.
#include "tree_sum.cuh"

struct HyperballItem {
  BlockRange extent;
  u64 tensor, sums, factors;
  u32 lines, copies;  // The pair is written `copies` times.
};
ASSERT_LAYOUT(HyperballItem);

DEVICE double at_least(double value, double least) { return value < least ? least : value; }

extern "C" __global__ void __launch_bounds__(THREADS, 1) hyperball(const Items<HyperballItem> list) {
  const HyperballItem item = list.items[blockIdx.x];
  const double* const sums = list.bindings.scratch<double>(item.sums);
  const double lr = list.bindings.scalars[item.tensor].lr;
  follow_previous_kernel();

  double totals[3] = {};
  for (u32 line = threadIdx.x; line < item.lines; line += THREADS)
    EACH(kind, 3) totals[kind] += sums[u64(kind) * item.lines + line];
  EACH(kind, 3) totals[kind] = shared_tree_sum(totals[kind]);
  const auto [uu, wu, ww] = totals;

  const double radius = sqrt(ww);
  const double step = lr * radius / at_least(sqrt(uu), 1e-10);
  const double moved = sqrt(at_least(ww - 2.0 * step * wu + step * step * uu, 0.0));
  const double keep = radius / at_least(moved, 1e-10);
  for (u32 copy = threadIdx.x; copy < item.copies; copy += THREADS)
    list.bindings.scratch<float2>(item.factors)[copy] = {float(keep), float(keep * step)};
}
