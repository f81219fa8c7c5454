// Hopper's asynchronous tensor cores.
#pragma once
#include "box.cuh"

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that the wait changes the sums, and must not read them before it.
template <int PIECES>
DEVICE void wait_for_sums(float (&sums)[PIECES][32]) {
  wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < PIECES * 32; i++) asm volatile("" : "+f"(sums[i / 32][i % 32])::"memory");
}

// The instruction names each accumulator register, 32 for each piece of 64 columns.
#define PIECE_0                                                            \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PIECE_1                                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PIECE_2                                                                        \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PIECE_3                                                                                    \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SUMS_16(s, i) SUMS_4(s, i), SUMS_4(s, i + 4), SUMS_4(s, i + 8), SUMS_4(s, i + 12)
#define SUMS(piece) SUMS_16(sums[piece], 0), SUMS_16(sums[piece], 16)
#define WGMMA(type, columns, registers, a_and_b, transposes, ...)                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" registers \
               "}, " a_and_b ", 1, 1, 1, " transposes ";"                                           \
               : __VA_ARGS__                                                                        \
               : "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)))
#define WGMMA_OF_OPERAND(...)     \
  if constexpr (OPERAND == F16) { \
    WGMMA("f16", __VA_ARGS__);    \
  } else {                        \
    WGMMA("bf16", __VA_ARGS__);   \
  }

// Describes the slice of K from 16·slice on, across the box at `start` and those after it. In a
// transposed box, K runs down the rows. Only the low word varies, so it takes just one addition.
template <bool TRANSPOSED>
DEVICE u64 descriptor(u32 start, int slice) {
  constexpr u32 NEXT_BOX = TRANSPOSED ? sizeof(Box) / 16 : 1, NEXT_8_ROWS = 1024 / 16, SWIZZLE_128 = 1;
  const u32 low = start + (slice * (TRANSPOSED ? 128 : 2) + (NEXT_BOX << 16));
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "n"(NEXT_8_ROWS | SWIZZLE_128 << 30));
  return both;
}

// 16 of K.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, int PIECES>
DEVICE void multiply_slice(float (&sums)[PIECES][32], u64 a, u64 b) {
  if constexpr (PIECES == 1) {
    WGMMA_OF_OPERAND(64, PIECE_0, "%32, %33", "%34, %35", SUMS(0))
  } else if constexpr (PIECES == 2) {
    WGMMA_OF_OPERAND(128, PIECE_0 PIECE_1, "%64, %65", "%66, %67", SUMS(0), SUMS(1))
  } else if constexpr (PIECES == 3) {
    WGMMA_OF_OPERAND(192, PIECE_0 PIECE_1 PIECE_2, "%96, %97", "%98, %99", SUMS(0), SUMS(1), SUMS(2))
  } else {
    WGMMA_OF_OPERAND(256, PIECE_0 PIECE_1 PIECE_2 PIECE_3, "%128, %129", "%130, %131", SUMS(0), SUMS(1),
                     SUMS(2), SUMS(3))
  }
}

// Starts sums += a·b, for 64 rows, 64 of K in ascending order, and
// 64 columns for each of the PIECES boxes from b on. Each is given by its `Box::start`.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, int PIECES>
DEVICE void multiply(float (&sums)[PIECES][32], u32 a, u32 b) {
  begin_products();
#pragma unroll
  for (int slice = 0; slice < SIDE / 16; slice++) {
    multiply_slice<A_TRANSPOSED, B_TRANSPOSED>(sums, descriptor<A_TRANSPOSED>(a, slice),
                                               descriptor<B_TRANSPOSED>(b, slice));
  }
  commit_products();
}
