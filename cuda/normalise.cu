// X = d / max(‖d‖, eps), rounded to the operand type. Item i is matrix i of the batch, or a shard of it.
#include "elementwise.cuh"

struct MoveItem {
  BlockRange extent;
  PlaceRef source, target;
};
ASSERT_LAYOUT(MoveItem);

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    normalise(const Items<MoveItem> list, const float2* factors) {
  const u32 matrix = list.item_index();
  const MoveItem& item = list.items[matrix];
  const Elements source(list.bindings, item.extent, item.source);
  follow_previous_kernel();

  const float2 factor = factors[matrix];
  Values x;
  source.load(x);
  EACH_VALUE(i) x[i] = round_to(BF16, x[i]) * factor.x * factor.y;
  Elements(list.bindings, item.extent, item.target).store(x);
}
