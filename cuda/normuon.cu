// NorMuon's v, and the factor that takes each line of U to N·‖U‖/‖N‖. One thread block a matrix.
#include "options.cuh"
#include "tree_sum.cuh"

struct NorMuonItem {
  BlockRange extent;
  PlaceRef variance;
  u64 tensor, sums, factors;
  u32 lines, length;
};
ASSERT_LAYOUT(NorMuonItem);

DEVICE double inverse_size(float v) { return 1.0 / (sqrt(double(v)) + 1e-10); }

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    normuon(const Items<NorMuonItem> list, const StepOptions* options) {
  const NorMuonItem item = list.items[blockIdx.x];
  float* const v = as_array<float>(list.bindings, item.variance);
  const double* const sums = list.bindings.scratch<double>(item.sums);
  float* const factors = list.bindings.scratch<float>(item.factors);
  const auto [beta2, gain] = options[item.tensor].stage;
  follow_previous_kernel();
  if (options[item.tensor].is_skipped()) return;

  double before = 0.0, after = 0.0;
  for (u32 line = threadIdx.x; line < item.lines; line += THREADS) {
    const double sum = sums[line];
    const float variance = v[line] = fmaf(gain, float(sum / item.length), beta2 * v[line]);
    const double inverse = inverse_size(variance);
    before += sum, after += sum * (inverse * inverse);
  }
  before = shared_tree_sum(before), after = shared_tree_sum(after);
  const double ratio = after == 0.0 ? 0.0 : sqrt(before / after);
  for (u32 line = threadIdx.x; line < item.lines; line += THREADS)
    factors[line] = float(inverse_size(v[line]) * ratio);
}
