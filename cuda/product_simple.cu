// The product with mma.sync, for compute capability 8.0 and up. product.cuh says what it computes.
// On Hopper it gives the bits of product.cu, which it checks at sizes too large for a CPU.
//
// One block of four warps computes one tile of 64 by 64, each warp 16 rows of it. The host defines
// THREADS, and FORM, which is that of the product.
#include "mma.cuh"

static_assert(THREADS == 128);
constexpr bool SYMMETRIC = FORM <= SQUARE;
// Whether K runs down the rows in memory, instead of along them.
constexpr bool A_TRANSPOSED = FORM == GRAM_TALL, B_TRANSPOSED = FORM == GRAM_TALL || FORM == APPLY;

struct Operands {
  MatricesRef a, b, c, d, shifted;
};
ASSERT_LAYOUT(Operands);

// 64 of M or N by 64 of K, laid out as in memory.
template <bool TRANSPOSED>
struct alignas(16) Panel {
  u16 values[SIDE][SIDE + 8];  // The padding spreads a column over the banks.

  // Whatever lies outside the matrix loads as zero.
  DEVICE void load(const MatricesRef& from, u64 matrix, int outer, int outer_size, int k, int depth) {
    const int first_row = TRANSPOSED ? k : outer, rows = TRANSPOSED ? depth : outer_size;
    const int first_column = TRANSPOSED ? outer : k, columns = TRANSPOSED ? outer_size : depth;
#pragma unroll
    for (int i = threadIdx.x; i < SIDE * SIDE / 8; i += THREADS) {
      const int row = i / 8, column = i % 8 * 8;
      const int present = first_row + row < rows ? columns - first_column - column : 0;
      const u16* source = from.at(matrix, first_row + row, first_column + column);
      if (present >= 8) {
        *reinterpret_cast<uint4*>(&values[row][column]) = *reinterpret_cast<const uint4*>(source);
      } else {
        for (int j = 0; j < 8; j++) values[row][column + j] = j < present ? source[j] : 0;
      }
    }
  }

  // 16 by 16 values as four quarters: (outer, k), (outer + 8, k), (outer, k + 8), (outer + 8, k + 8).
  DEVICE void read(u32 (&pairs)[4], int outer, int k) const {
    const int lane = threadIdx.x % 32;
    outer += lane / 8 % 2 * 8, k += lane / 16 * 8;
    const u16* row = TRANSPOSED ? &values[k + lane % 8][outer] : &values[outer + lane % 8][k];
    load_matrices<TRANSPOSED>(pairs, shared_address(row));
  }
};

DEVICE void store(const MatricesRef& to, u64 matrix, int row, int column, u16 value) {
  *to.at(matrix, row, column) = value;
  if (SYMMETRIC) *to.at(matrix, column, row) = value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    product_simple(const Operands operands, const ProductArguments product) {
  __shared__ Panel<A_TRANSPOSED> a_panel;
  __shared__ Panel<B_TRANSPOSED> b_panel;
  follow_previous_kernel();

  const u32 across = (product.columns + SIDE - 1) / SIDE, down = (product.rows + SIDE - 1) / SIDE;
  const u64 matrix = blockIdx.x / across / down;
  const int first_row = blockIdx.x / across % down * SIDE, first_column = blockIdx.x % across * SIDE;
  if (SYMMETRIC && first_column > first_row) return;

  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16;
  float sums[SIDE / 8][4] = {};
  for (int k = 0; k < product.depth; k += SIDE) {
    a_panel.load(operands.a, matrix, first_row, product.rows, k, product.depth);
    b_panel.load(operands.b, matrix, first_column, product.columns, k, product.depth);
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < SIDE; slice += 16) {
      u32 a[4], b[4];
      a_panel.read(a, warp_row, slice);
#pragma unroll
      for (int column = 0; column < SIDE; column += 16) {
        b_panel.read(b, column, slice);
        multiply_half(sums[column / 8], a, b[0], b[2]);
        multiply_half(sums[column / 8 + 1], a, b[1], b[3]);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < SIDE / 2; i++) {
    const int row = first_row + warp_row + lane / 4 + i / 2 % 2 * 8;
    const int column = first_column + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row >= product.rows || column >= product.columns || (SYMMETRIC && column > row)) continue;
    const float c = product.c != NONE ? widen(OPERAND, *operands.c.at(matrix, row, column)) : 0.0f;
    const u16 d = narrow(OPERAND, product.finish(sums[i / 4][i % 4], c));
    store(operands.d, matrix, row, column, d);
    if (SYMMETRIC && product.shifted != NONE) {
      store(operands.shifted, matrix, row, column,
            row == column ? narrow(OPERAND, widen(OPERAND, d) + product.shift) : d);
    }
  }
}
