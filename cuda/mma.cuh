// mma.sync and cp.async, which every card from Ampere on has. A warp works in blocks of 16 by 16.
#pragma once
#include "chain.cuh"

struct MatricesRef {
  u16* address;
  u64 stride, batch_stride;  // Both are multiples of 8 values.

  DEVICE u16* at(u64 matrix, int row, int column) const {
    return address + matrix * batch_stride + row * stride + column;
  }
};
ASSERT_LAYOUT(MatricesRef);

struct Buffers {
  MatricesRef of[MAX_BUFFERS];
};
ASSERT_LAYOUT(Buffers);

// A warp's block, as four quarters of 8 by 8: upper left, lower left, upper right, lower right.
// Lane l has the pair at row l / 4 of each, from column 2·(l % 4) on.
using Block = u32[4];
using Sums = float[8];

DEVICE int pair_row(int quarter) { return quarter % 2 * 8 + threadIdx.x % 32 / 4; }

DEVICE int pair_column(int quarter) { return quarter / 2 * 8 + threadIdx.x % 4 * 2; }

// The tensor core takes B's quarters in another order than A's, which is a `Block`'s.
enum Side { LEFT, RIGHT };

struct Position {
  u32 row, column;
};

// What this lane gives `load_matrices`, to read an operand's block at (outer, k). If TRANSPOSED, K runs
// down the rows.
template <Side SIDE_OF_PRODUCT, bool TRANSPOSED>
DEVICE Position lane_position(u32 outer, u32 k) {
  const u32 row = threadIdx.x % 8, odd = threadIdx.x & 8, late = threadIdx.x / 2 & 8;
  outer += SIDE_OF_PRODUCT == LEFT ? odd : late, k += SIDE_OF_PRODUCT == LEFT ? late : odd;
  return TRANSPOSED ? Position{k + row, outer} : Position{outer + row, k};
}

#define MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "                  \
      "{%8, %9}, {%0, %1, %2, %3};"                                \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// Eight columns of a block's sums.
DEVICE void multiply_half(float* sums, const Block& a, u32 b0, u32 b1) {
  if (OPERAND == F16) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
}

// sums += a·bᵀ
DEVICE void multiply(Sums& sums, const Block& a, const Block& b) {
  multiply_half(sums, a, b[0], b[1]);
  multiply_half(sums + 4, a, b[2], b[3]);
}

DEVICE uint4 load_shared(u32 address) {
  uint4 values;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(values.x), "=r"(values.y), "=r"(values.z), "=r"(values.w)
               : "r"(address)
               : "memory");
  return values;
}

DEVICE void store_shared(u32 address, uint4 values) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(values.x), "r"(values.y),
               "r"(values.z), "r"(values.w)
               : "memory");
}

DEVICE void store_shared(u32 address, u32 pair) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(pair) : "memory");
}

// Starts copying eight values to shared memory. Those past the first `present` become zeros.
DEVICE void copy_async(u32 address, const u16* source, int present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(2 * present)
               : "memory");
}

DEVICE void copy_async(u32 address, const u16* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for the last PENDING commits.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// c = round(alpha·sums + beta·c)
DEVICE void round_block(Block& c, const ProductArguments& product, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 addend = widen_pair(OPERAND, c[i]);
    c[i] = narrow_pair(OPERAND, product.finish(sums[2 * i], addend.x),
                       product.finish(sums[2 * i + 1], addend.y));
  }
}

// The same without C.
DEVICE void round_block(Block& d, float alpha, const Sums& sums) {
  EACH(i, 4) d[i] = narrow_pair(OPERAND, fmaf(alpha, sums[2 * i], 0.0f), fmaf(alpha, sums[2 * i + 1], 0.0f));
}

// A·B need not be symmetric to the bit, so what lies above the diagonal is taken from its mirror image.
// `below` is the pair's row less its first column.
DEVICE u32 from_below(u32 pair, u32 mirrored, int below) {
  const u32 kept = below > 0 ? ~0u : below == 0 ? 0xffffu : 0u;
  return (pair & kept) | (mirrored & ~kept);
}

// Adds to the half of a pair that is on the diagonal, if one is.
DEVICE u32 shifted_by(float shift, u32 pair, int below) {
  const float2 d = widen_pair(OPERAND, pair);
  return narrow_pair(OPERAND, d.x + (below == 0 ? shift : -0.0f), d.y + (below == 1 ? shift : -0.0f));
}
