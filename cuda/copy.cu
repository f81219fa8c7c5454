// Moves rectangles between matrices and exchange buffers, or to the caller's output.
#include "elementwise.cuh"

struct Item {
  Extent extent;
  Place source, target;
};

extern "C" __global__ void __launch_bounds__(THREADS, 4) copy(const Launch<Item> launch) {
  const Item item = launch.items[launch.item_index()];
  follow_previous_kernel();

  Values values;
  Elements(launch.bindings, item.extent, item.source).load(values);
  EACH_VALUE(i) values[i] = canonical(values[i]);
  Elements(launch.bindings, item.extent, item.target).store(values);
}
