// Moves rectangles between matrices and exchange buffers, or to the caller's output.
#include "elementwise.cuh"

struct MoveItem {
  BlockRange extent;
  PlaceRef source, target;
};
ASSERT_LAYOUT(MoveItem);

extern "C" __global__ void __launch_bounds__(THREADS, 4) copy(const Items<MoveItem> list) {
  const MoveItem item = list.items[list.item_index()];
  follow_previous_kernel();

  Values values;
  Elements(list.bindings, item.extent, item.source).load(values);
  EACH_VALUE(i) values[i] = canonical(values[i]);
  Elements(list.bindings, item.extent, item.target).store(values);
}
