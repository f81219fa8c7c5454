// The guard, and in the same pass the gradient's sum of squares, in a form that has no order.
//
// Each square is cut into digits of 22 bits at fixed exponents, and the digits of one place are added
// as integers (after Demmel and Nguyen). Only the four places from the highest digit on count in the
// end, so a warp adds the four from its own highest on, which include all of its share of those.
#include "elementwise.cuh"
#include "square_sum.cuh"

struct GradNormItem {
  BlockRange extent;
  SpanRef span;
  u64 guards;  // 0 if the guard is off.
};
ASSERT_LAYOUT(GradNormItem);

constexpr u32 INFINITY_BITS = 0x7f800000, WARPS = THREADS / 32;

DEVICE float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    grad_norm(const Items<GradNormItem> list, u32* first_bad) {
  const GradNormItem& item = list.items[list.item_index()];
  const Elements gradient(list.bindings, item.extent, item.span, GRADIENT);
  const u32 limit = item.guards ? __float_as_uint(list.bindings.scalars[item.span.tensor].guard_limit) : ~0u;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  u64* const sums = list.bindings.scratch<u64>(0);
  follow_previous_kernel();

  Values g;
  gradient.load(g);
  // Without their signs, floats are ordered as their bits are, with NaNs above infinity.
  u32 largest = 0;
  EACH_VALUE(i) largest = max(largest, __float_as_uint(g[i]) & 0x7fffffff);
  largest = __reduce_max_sync(~0u, largest);
  if (lane == 0 && largest > limit) atomicMin(first_bad, u32(item.span.tensor));
  if (lane == 0 && largest >= INFINITY_BITS) sums[largest == INFINITY_BITS ? INFINITIES : NANS] = 1;

  // With this scale, a square's whole part is its digit at the warp's highest place.
  const u32 lowest_place = (largest >> 23) / (DIGIT_BITS / 2);
  const float scale = power_of_two(127 - lowest_place * (DIGIT_BITS / 2));
  EACH_VALUE(i) g[i] = (g[i] * scale) * (g[i] * scale);

  __shared__ u32 warp_digits[WARPS][KEPT], warp_places[WARPS];
  EACH(k, KEPT) {
    // The last bit of `offset` is this place's unit, so adding to it cuts the square there.
    const float offset = power_of_two(23 - k * DIGIT_BITS);
    u32 digits = 0;
    EACH_VALUE(i) {
      const float cut = __fadd_rz(g[i], offset);
      digits += __float_as_uint(cut) - __float_as_uint(offset);
      g[i] -= cut - offset;
    }
    digits = __reduce_add_sync(~0u, digits);
    if (lane == 0) warp_digits[warp][KEPT - 1 - k] = digits;
  }
  if (lane == 0) warp_places[warp] = lowest_place;
  __syncthreads();

  if (threadIdx.x >= PLACES) return;
  u64 sum = 0;
  EACH(other, WARPS) {
    const u32 k = threadIdx.x - warp_places[other];
    if (k < KEPT) sum += warp_digits[other][k];
  }
  if (sum != 0) atomicAdd(sums + threadIdx.x, sum);
}
