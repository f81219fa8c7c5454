// Pieces of 64 by 64: in shared memory, in registers, and on their way through the copy engine (TMA).
#pragma once
#include "barrier.cuh"
#include "chain.cuh"

// Describes a batch of matrices to the copy engine, which loads zeros outside them and clips stores.
struct alignas(128) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

struct Maps {
  TensorMap of[MAX_BUFFERS];
};
ASSERT_LAYOUT(Maps);

// A warp's 16 rows of a piece, as wgmma lays out its sums. With l the lane, pair i is at row
// l / 4 + 8·(i % 2), and columns 2·(l % 4) + 8·(i / 2) and the next.
using Fragment = u32[16];

// Where registers are short it is read anew at each use, or the compiler would keep every address that
// follows from it in one.
DEVICE u32 thread_in_warpgroup() {
  u32 index = threadIdx.x;
#if MOVES_REGISTERS || PASSES
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index % 128;
}

DEVICE int lane() { return thread_in_warpgroup() % 32; }

// A piece in shared memory, with the 128-byte swizzle.
struct alignas(1024) Box {
  u16 values[SIDE * SIDE];

  DEVICE void load(const TensorMap& map, int matrix, int row, int column, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(this)),
        "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&done))
        : "memory");
  }

  // One read fills this box, and counts on this barrier, in both blocks of a cluster.
  DEVICE void load_for_both(const TensorMap& map, int matrix, int row, int column, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(this)),
        "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&done)), "h"(u16(0b11))
        : "memory");
  }

  DEVICE void store(const TensorMap& map, int matrix, int row, int column) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
        "r"(column), "r"(row), "r"(matrix), "r"(shared_address(this))
        : "memory");
  }

  template <bool TRANSPOSE>
  DEVICE void read(Fragment& fragment) const {
    const u32 thread = thread_in_warpgroup();
#pragma unroll
    for (int i = 0; i < 4; i++) load_matrices<TRANSPOSE>(fragment + 4 * i, address<TRANSPOSE>(thread, i));
  }

  template <bool TRANSPOSE>
  DEVICE void write(const Fragment& fragment) {
    const u32 thread = thread_in_warpgroup();
#pragma unroll
    for (int i = 0; i < 4; i++) write_quarter<TRANSPOSE>(fragment + 4 * i, thread, i);
  }

  // A·B need not be symmetric to the bit, so a piece on the diagonal takes its upper half from its
  // lower. The shift is added to that diagonal's first rows. One of -0 changes nothing.
  DEVICE void write_symmetric(const Fragment& fragment, float shift = -0.0f, int rows = SIDE) {
    const int thread = thread_in_warpgroup(), lane = thread % 32, own = uniform(thread / 32);
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (i < own)
        write_quarter<false>(fragment + 4 * i, thread, i), write_quarter<true>(fragment + 4 * i, thread, i);
#pragma unroll
      for (int j = 0; j < 4; j++) pairs[j] = i == 0 || i == own ? fragment[4 * i + j] : pairs[j];
    }
    pairs[2] = transposed(pairs[1]);
    const int below = lane / 4 - 2 * (lane % 4);
    const u32 kept = below > 0 ? ~0u : below == 0 ? 0xffffu : 0u;
#pragma unroll
    for (int j = 0; j < 4; j += 3) {
      const float2 pair = widen_pair(OPERAND, (pairs[j] & kept) | (transposed(pairs[j]) & ~kept));
      const float added = 16 * own + lane / 4 + 8 * (j % 2) < rows ? shift : -0.0f;
      pairs[j] =
          narrow_pair(OPERAND, pair.x + (below == 0 ? added : -0.0f), pair.y + (below == 1 ? added : -0.0f));
    }
    write_quarter<false>(pairs, thread, own);
  }

  // Its address as wgmma takes it: within the block, in units of 16 bytes.
  DEVICE u32 start() const { return (shared_address(this) & 0x3ffff) / 16; }

 private:
  // This thread's 8 values, when its warp moves the 16 columns of its fragment from 16·quarter on.
  template <bool TRANSPOSE>
  DEVICE u32 address(u32 thread, int quarter) const {
    const int down = thread / 32 * 16 + thread / 8 % 2 * 8, across = 16 * quarter + thread / 16 % 2 * 8;
    const int row = (TRANSPOSE ? across : down) + thread % 8, column = TRANSPOSE ? down : across;
    return shared_address(this) + 128 * row + 16 * ((column / 8) ^ (thread % 8));
  }

  template <bool TRANSPOSE>
  DEVICE void write_quarter(const u32* pairs, u32 thread, int quarter) {
    if (TRANSPOSE) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address<true>(thread, quarter)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address<false>(thread, quarter)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }
};

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's stores have left shared memory.
DEVICE void wait_until_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

DEVICE void wait_until_stores_land() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// d = round(alpha·sums + beta·C)
template <bool C_TRANSPOSED = false>
DEVICE void round_piece(Fragment& d, const ProductArguments& product, const float (&sums)[32], const Box& c) {
  c.read<C_TRANSPOSED>(d);
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const float2 addend = widen_pair(OPERAND, d[i]);
    d[i] = narrow_pair(OPERAND, product.finish(sums[2 * i], addend.x),
                       product.finish(sums[2 * i + 1], addend.y));
  }
}

// The same without C.
DEVICE void round_piece(Fragment& d, const ProductArguments& product, const float (&sums)[32]) {
#pragma unroll
  for (int i = 0; i < 16; i++) {
    d[i] = narrow_pair(OPERAND, fmaf(product.alpha, sums[2 * i], 0.0f),
                       fmaf(product.alpha, sums[2 * i + 1], 0.0f));
  }
}
