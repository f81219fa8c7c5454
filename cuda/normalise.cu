// X = d / max(‖d‖, eps), rounded to the operand type. Item i is matrix i of the batch.
#include "elementwise.cuh"

struct Item {
  Extent extent;
  Place source, target;
};

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    normalise(const Launch<Item> launch, const float2* factors) {
  const u32 matrix = launch.item_index();
  const Item& item = launch.items[matrix];
  const Elements source(launch.bindings, item.extent, item.source);
  follow_previous_kernel();

  const float2 factor = factors[matrix];
  Values x;
  source.load(x);
  EACH_VALUE(i) x[i] = round_to(BF16, x[i]) * factor.x * factor.y;
  Elements(launch.bindings, item.extent, item.target).store(x);
}
