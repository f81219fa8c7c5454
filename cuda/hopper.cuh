// Thin wrappers for Hopper's asynchronous units: barriers, the copy engine (TMA) and wgmma.
#pragma once
#include "product.cuh"

// Barriers

struct Barrier {
  u64 state;

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and keeps the phase open until the copy engine has delivered this many bytes.
  DEVICE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Boxes

// Describes a batch of matrices to the copy engine, which loads zeros outside them and clips stores.
struct alignas(128) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

constexpr int SIDE = 64;

// A warp's 16 rows of a box, as wgmma lays out its sums. With l the lane, pair i is at row
// l / 4 + 8·(i % 2), and columns 2·(l % 4) + 8·(i / 2) and the next.
using Fragment = u32[16];

// 64 by 64 values in shared memory, with the 128-byte swizzle.
struct alignas(1024) Box {
  u16 values[SIDE * SIDE];

  DEVICE void load(const TensorMap& map, int matrix, int row, int column, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, "
        "%4}], [%5];" ::"r"(shared_address(this)),
        "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&done))
        : "memory");
  }

  DEVICE void store(const TensorMap& map, int matrix, int row, int column) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
        "r"(column), "r"(row), "r"(matrix), "r"(shared_address(this))
        : "memory");
  }

  // Where the 8 values from this column on are. The column is a multiple of 8.
  DEVICE u32 address(int row, int column) const {
    return shared_address(this) + 128 * row + 16 * ((column / 8) ^ (row % 8));
  }

  DEVICE void read(Fragment& fragment) const {
    const u32 lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      load_matrices<false>(fragment + 4 * i, address(first_row + lane % 16, 16 * i + lane / 16 * 8));
    }
  }

  template <bool TRANSPOSE>
  DEVICE void write(const Fragment& fragment) {
    const u32 lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32* pairs = fragment + 4 * i;
      if (TRANSPOSE) {
        const u32 to = address(16 * i + lane / 16 * 8 + lane % 8, first_row + lane / 8 % 2 * 8);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                     : "memory");
      } else {
        const u32 to = address(first_row + lane % 16, 16 * i + lane / 16 * 8);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                     : "memory");
      }
    }
  }

  // wgmma's description of the slice of K from 16·slice on, across this box and those after it.
  template <bool TRANSPOSED>
  DEVICE u64 descriptor(int slice) const {
    const u64 start = (shared_address(this) & 0x3ffff) + slice * (TRANSPOSED ? 2048 : 32);
    const u64 next_box = TRANSPOSED ? sizeof(Box) : 16, next_8_rows = 1024, swizzle_128 = 1;
    return start >> 4 | next_box >> 4 << 16 | next_8_rows >> 4 << 32 | swizzle_128 << 62;
  }
};

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING groups of stores have left shared memory.
template <int PENDING>
DEVICE void wait_until_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE void wait_until_stores_land() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// wgmma

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The instruction names each accumulator register, 32 for each piece of 64 columns.
#define PIECE_0                                                              \
  "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define PIECE_1                                                                        \
  ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define PIECE_2                                                                        \
  ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define PIECE_3                                                                                      \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, " \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define SUMS_4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SUMS_16(s, i) SUMS_4(s, i), SUMS_4(s, i + 4), SUMS_4(s, i + 8), SUMS_4(s, i + 12)
#define SUMS(piece) SUMS_16(sums[piece], 0), SUMS_16(sums[piece], 16)
#define TEXT_(token) #token
#define TEXT(token) TEXT_(token)
#define TRANSPOSES TEXT(A_TRANSPOSED) ", " TEXT(B_TRANSPOSED)
#define WGMMA(columns, type, registers, ...)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" registers \
               "}, "                                                                                \
               "%0, %1, 1, 1, 1, " TRANSPOSES ";"                                                   \
               : "+l"(a), "+l"(b), __VA_ARGS__)
#define WGMMA_OF_OPERAND(columns, ...)   \
  if constexpr (OPERAND == F16) {        \
    WGMMA(columns, "f16", __VA_ARGS__);  \
  } else {                               \
    WGMMA(columns, "bf16", __VA_ARGS__); \
  }

// sums += a·b, for 64 rows, 64·PIECES columns and 16 of K.
template <int PIECES>
DEVICE void multiply(float (&sums)[PIECES][32], u64 a, u64 b) {
  if constexpr (PIECES == 1) {
    WGMMA_OF_OPERAND(64, PIECE_0, SUMS(0))
  } else if constexpr (PIECES == 2) {
    WGMMA_OF_OPERAND(128, PIECE_0 PIECE_1, SUMS(0), SUMS(1))
  } else if constexpr (PIECES == 3) {
    WGMMA_OF_OPERAND(192, PIECE_0 PIECE_1 PIECE_2, SUMS(0), SUMS(1), SUMS(2))
  } else {
    WGMMA_OF_OPERAND(256, PIECE_0 PIECE_1 PIECE_2 PIECE_3, SUMS(0), SUMS(1), SUMS(2), SUMS(3))
  }
}
