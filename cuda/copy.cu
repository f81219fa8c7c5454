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
  // Every NaN that a kernel stores is the same one, whatever type it came from.
  EACH_VALUE(i) values[i] = values[i] == values[i] ? values[i] : __uint_as_float(0x7fffffff);
  Elements(launch.bindings, item.extent, item.target).store(values);
}
