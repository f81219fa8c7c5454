// Multiplies each row of a matrix, or each column, by a factor of its own.
#include "elementwise.cuh"

struct ScaleLinesItem {
  BlockRange extent;
  PlaceRef matrix;
  u64 factors;
  u32 columns, by_rows;
};
ASSERT_LAYOUT(ScaleLinesItem);

extern "C" __global__ void __launch_bounds__(THREADS, 4) scale_lines(const Items<ScaleLinesItem> list) {
  const ScaleLinesItem& item = list.items[list.item_index()];
  const Elements matrix(list.bindings, item.extent, item.matrix);
  const float* const factors = list.bindings.scratch<float>(item.factors);
  const u32 columns = item.columns, last = item.extent.count - 1, by_rows = item.by_rows;
  const auto line_of = [&](u32 i) {
    const u32 index = min(index_of_value(item.extent, i), last);
    return by_rows ? index / columns : index % columns;
  };
  follow_previous_kernel();

  Values u;
  matrix.load_halves(u);
  if (columns % 4 == 0) {
    // No quad leaves its row, which saves most of the divisions.
    EACH_QUAD(q) {
      const u32 line = line_of(4 * q);
      EACH(i, 4) u[4 * q + i] *= factors[by_rows ? line : line / 4 * 4 + i];
    }
  } else {
#pragma unroll 1
    for (u32 i = 0; i < PER_THREAD; i++) shift_in(u, u[0] * factors[line_of(i)]);
  }
  matrix.store(u);
}
