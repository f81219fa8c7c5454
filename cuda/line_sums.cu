// The sum of U² over each row of a matrix, or each column. With weights, those of W·U and W² too.
//
// A block takes 16 such lines. Element k of a line goes to lane k mod 16, each lane adds its own in
// order, and then neighbours are added in pairs. Rows and columns are added alike.
#include "elementwise.cuh"
#include "norm.cuh"

struct LineSumsItem {
  BlockRange extent;
  PlaceRef u, weights;  // The start of the weights is NOWHERE if there are none.
  u64 sums;             // One list for each kind of sum.
  u32 lines, length;
  u32 line_step, step;  // The elements from one line to the next, and within a line.
};
ASSERT_LAYOUT(LineSumsItem);

constexpr u32 SIDE = 16, KINDS = 3;
static_assert(SIDE * SIDE == THREADS);

struct LaneSums {
  double of[KINDS] = {};

  // `load` gives an element of U and of W. The products are exact, so these are plain additions.
  template <bool HAS_WEIGHTS, u32 AT_ONCE, class Load>
  DEVICE void add(const LineSumsItem& item, u32 line, u32 lane, Load load) {
    const u32 first = line * item.line_step, length = item.length, step = item.step;
#pragma unroll 1
    for (u32 k = lane; k < length; k += SIDE * AT_ONCE) {
      float2 pairs[AT_ONCE];
      EACH(i, AT_ONCE) pairs[i] = load(first + min(k + i * SIDE, length - 1) * step);
      EACH(i, AT_ONCE) {
        const bool is_inside = k + i * SIDE < length;
        const double u = is_inside ? pairs[i].x : 0.0f, w = is_inside ? pairs[i].y : 0.0f;
        of[0] = fma(u, u, of[0]);
        if (HAS_WEIGHTS) of[1] = fma(w, u, of[1]), of[2] = fma(w, w, of[2]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_FEWER_ON_BLACKWELL(4))
    line_sums(const Items<LineSumsItem> list) {
  const LineSumsItem& item = list.items[list.item_index()];
  const bool has_weights = item.weights.start != NOWHERE;
  const Elements u(list.bindings, item.extent, item.u);
  const Elements w(list.bindings, item.extent, has_weights ? item.weights : item.u);
  // Neighbouring threads take elements that are neighbours in memory.
  const u32 near = threadIdx.x % SIDE, far = threadIdx.x / SIDE;
  const u32 line = item.step == 1 ? far : near, lane = item.step == 1 ? near : far;
  const u32 first_line = (blockIdx.x - item.extent.first_block) * SIDE;
  const u32 own_line = min(first_line + line, item.lines - 1);
  follow_previous_kernel();

  LaneSums own;
  const u16 *halves = u.array<u16>(), *narrow_w = w.array<u16>();
  const float* wide_w = w.array<float>();
  const auto plain_u = [&](u32 at) { return widen(u.dtype(), halves[at]); };
  if (!halves || !wide_w) {
    own.add<true, 1>(item, own_line, lane, [&](u32 at) { return float2{u.at(at), w.at(at)}; });
  } else if (!has_weights) {
    own.add<false, 16>(item, own_line, lane, [&](u32 at) { return float2{plain_u(at), 0.0f}; });
  } else if (w.dtype() == F32) {
    own.add<true, 8>(item, own_line, lane, [&](u32 at) { return float2{plain_u(at), wide_w[at]}; });
  } else {
    own.add<true, 8>(item, own_line, lane,
                     [&](u32 at) { return float2{plain_u(at), widen(BF16, narrow_w[at])}; });
  }

  __shared__ double lane_sums[KINDS][SIDE][SIDE + 1];
  EACH(kind, KINDS) lane_sums[kind][line][lane] = own.of[kind];
  __syncthreads();
  double* const sums = list.bindings.scratch<double>(item.sums) + first_line + far;
  for (u32 kind = 0; kind < (has_weights ? KINDS : 1); kind++) {
    const double sum = add_neighbours(lane_sums[kind][far][near], SIDE);
    if (near == 0 && first_line + far < item.lines) sums[u64(kind) * item.lines] = sum;
  }
}
