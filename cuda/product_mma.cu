// A chain of products with mma.sync, tile by tile. product.cuh says what each computes, and
// tickets.cuh in what order. It runs on every card from Ampere on.
//
// Four warps each take a quarter of a square tile. All of them copy the operands into a ring of stages.
// Of a symmetric result only the tiles of the lower triangle are computed.
//
// The host also defines:
//   TILE      32, 64 or 128: the side of a tile
//   DEPTH     32, 64 or 128: how much of K a stage holds
//   STAGES, RESIDENT, THREADS, SHARED_BYTES   as in product.cu
#include "mma.cuh"
#include "tickets.cuh"

static_assert(THREADS == 128);
constexpr int BLOCKS = TILE / 32;  // Along each side of a warp's quarter.

struct alignas(128) Panel {
  u16 values[TILE * DEPTH];
};

struct Shared {
  union {
    Panel stages[STAGES][2];     // Of A and of B.
    u16 result[TILE][TILE + 8];  // The padding spreads a column over the banks.
  };
  Job job;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "raise extra_shared_bytes in launch.json");

// One operand of a tile, on its way through the stages. A panel is laid out as in memory.
template <Side SIDE_OF_PRODUCT, bool TRANSPOSED>
class Operand {
 public:
  DEVICE Operand(const MatricesRef& from, int matrix, int outer, int outer_size, int depth)
      : source(from.at(matrix, (TRANSPOSED ? 0 : outer) + row(), (TRANSPOSED ? outer : 0) + column())),
        stride(from.stride),
        rows_left((TRANSPOSED ? depth : outer_size - outer) - row()),
        columns_left((TRANSPOSED ? outer_size - outer : depth) - column()) {}

  // Starts copying the next DEPTH of K. Whatever lies outside the matrix loads as zero.
  DEVICE void copy_to(Shared& shared, int stage) {
    constexpr int APART = THREADS / CHUNKS;  // The rows that one thread copies.
    const u32 target = panel(shared, stage) + offset(row(), column());
    if (columns_left >= 8 && rows_left > ROWS - APART) {
#pragma unroll
      for (u32 down = 0; down < ROWS; down += APART)
        copy_async(target + 16 * CHUNKS * down, source + u64(stride) * down);
    } else {
#pragma unroll 1
      for (int down = 0; down < ROWS; down += APART) {
        const int present = down < rows_left ? max(0, min(8, columns_left)) : 0;
        copy_async(target + 16 * CHUNKS * down, source + u64(stride) * down, present);
      }
    }
    source += TRANSPOSED ? u64(stride) * DEPTH : DEPTH;
    (TRANSPOSED ? rows_left : columns_left) -= DEPTH;
  }

  // One of the blocks of this warp's quarter, at the 16 of K from 16·slice on.
  DEVICE static void read(Block& block, const Shared& shared, int stage, int index, int slice) {
    const u32 half = SIDE_OF_PRODUCT == LEFT ? threadIdx.x / 64 : threadIdx.x / 32 % 2;
    const auto [row, column] = lane_position<SIDE_OF_PRODUCT, TRANSPOSED>(half * (TILE / 2), 0);
    // Counting from the first block like this needs no register for each of the others.
    const u32 down = TRANSPOSED ? slice : index, across = TRANSPOSED ? index : slice;
    load_matrices<TRANSPOSED>(
        block, panel(shared, stage) + (offset(row, column) ^ 32 * across) + 256 * CHUNKS * down);
  }

 private:
  static constexpr int ROWS = TRANSPOSED ? DEPTH : TILE;
  static constexpr int CHUNKS = TILE * DEPTH / ROWS / 8;  // Of eight values, in a row.

  const u16* source;
  const u32 stride;
  int rows_left, columns_left;

  // Of the first chunk that this thread copies.
  DEVICE static int row() { return threadIdx.x / CHUNKS; }

  DEVICE static int column() { return threadIdx.x % CHUNKS * 8; }

  // Chunks trade places within a row, so that those of eight rows lie in different banks.
  DEVICE static u32 offset(u32 row, u32 column) {
    return 16 * (row * CHUNKS + (column / 8 ^ (CHUNKS < 8 ? row / 2 % 4 : row % 8)));
  }

  DEVICE static u32 panel(const Shared& shared, int stage) {
    return shared_address(&shared.stages[stage][SIDE_OF_PRODUCT]);
  }
};

class TileProduct {
 public:
  DEVICE TileProduct(Shared& shared, const Buffers& buffers, const ProductArguments& product, const Job& job)
      : shared(shared), buffers(buffers), product(product), job(job) {}

  DEVICE void compute() {
    // A small tile has the registers to wait for C while it multiplies.
    if (TILE < 128) load_c();
    if (product.form == GRAM_TALL) {
      accumulate<Operand<LEFT, true>, Operand<RIGHT, true>>();
    } else if (product.form == APPLY) {
      accumulate<Operand<LEFT, false>, Operand<RIGHT, true>>();
    } else {
      accumulate<Operand<LEFT, false>, Operand<RIGHT, false>>();
    }
    if (TILE == 128) load_c();
    __syncthreads();
    round();
    __syncthreads();
    store();
  }

 private:
  Shared& shared;
  const Buffers& buffers;
  const ProductArguments& product;
  const Job job;
  Sums sums[BLOCKS][BLOCKS] = {};
  Block c[BLOCKS][BLOCKS] = {};

  // Where this warp's blocks are in the tile.
  DEVICE static int top(int i) { return threadIdx.x / 64 * (TILE / 2) + 16 * i; }

  DEVICE static int left(int j) { return threadIdx.x / 32 % 2 * (TILE / 2) + 16 * j; }

  template <class Work>
  DEVICE static void for_each_block(Work work) {
#pragma unroll
    for (int i = 0; i < BLOCKS * BLOCKS; i++) work(i / BLOCKS, i % BLOCKS);
  }

  // K in ascending order.
  template <class A, class B>
  DEVICE void accumulate() {
    A a(buffers.of[product.a], job.matrix, job.tile.row, product.rows, product.depth);
    B b(buffers.of[product.b], job.matrix, job.tile.column, product.columns, product.depth);
    const int steps = (product.depth + DEPTH - 1) / DEPTH;
    const auto copy = [&](int step, int stage) {
      if (step < steps) a.copy_to(shared, stage), b.copy_to(shared, stage);
      commit_copies();
    };
    // One slice of 16 is multiplied while the next comes from shared memory.
    constexpr int SLICES = DEPTH / 16;
    Block of_a[2][BLOCKS], of_b[2][BLOCKS];
    const auto read = [&](int stage, int slice) {
#pragma unroll
      for (int i = 0; i < BLOCKS; i++) {
        A::read(of_a[slice % 2][i], shared, stage, i, slice);
        B::read(of_b[slice % 2][i], shared, stage, i, slice);
      }
    };

#pragma unroll 1
    for (int step = 0; step < STAGES; step++) copy(step, step);
    wait_for_copies<STAGES - 1>();
    __syncthreads();
    read(0, 0);
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps; step++) {
      const int current = stage;
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        if (slice == SLICES - 1) {
          wait_for_copies<STAGES - 2>();
          __syncthreads();
          stage = stage + 1 < STAGES ? stage + 1 : 0;
        }
        read(stage, (slice + 1) % SLICES);
        for_each_block([&](int i, int j) { multiply(sums[i][j], of_a[slice % 2][i], of_b[slice % 2][j]); });
      }
      copy(step + STAGES, current);
    }
  }

  // A stride is a multiple of eight, so what a pair or a chunk has past the end of a row is padding.
  DEVICE void load_c() {
    if (product.c == NONE) return;
    const MatricesRef& from = buffers.of[product.c];
    const int row = job.tile.row + top(0) + pair_row(0), column = job.tile.column + left(0) + pair_column(0);
    const u16* first = from.at(job.matrix, row, column);
    for_each_block([&](int i, int j) {
#pragma unroll
      for (int q = 0; q < 4; q++) {
        const int down = 16 * i + q % 2 * 8, across = 16 * j + q / 2 * 8;
        if (down < product.rows - row && across < product.columns - column)
          c[i][j][q] = __ldca(reinterpret_cast<const u32*>(first + down * from.stride + across));
      }
    });
  }

  DEVICE void round() {
    for_each_block([&](int i, int j) {
      round_block(c[i][j], product, sums[i][j]);
#pragma unroll
      for (int q = 0; q < 4; q++)
        *reinterpret_cast<u32*>(&shared.result[top(i) + pair_row(q)][left(j) + pair_column(q)]) = c[i][j][q];
    });
  }

  // A warp takes a patch of 8 by 32 at a time, and each thread a chunk of eight values in a row.
  DEVICE void store() {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int patch = threadIdx.x / 32; patch < TILE * TILE / 256; patch += THREADS / 32) {
      const int top = patch / BLOCKS * 8, left = patch % BLOCKS * 32;
      const int row = top + lane / 4, column = left + lane % 4 * 8;
      alignas(16) u32 chunk[4], mirrored[4];
      *reinterpret_cast<uint4*>(chunk) = *reinterpret_cast<const uint4*>(&shared.result[row][column]);
      if (product.is_symmetric()) {
        // These rows give each thread the same chunk of the tile's transpose.
        const int source = left + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
        load_matrices<true>(mirrored, shared_address(&shared.result[source][top]));
        if (job.tile.row > job.tile.column) {
          store_chunk(job.tile.column + row, job.tile.row + column, mirrored);
        } else {
#pragma unroll
          for (int i = 0; i < 4; i++) chunk[i] = from_below(chunk[i], mirrored[i], row - column - 2 * i);
        }
      }
      store_chunk(job.tile.row + row, job.tile.column + column, chunk);
    }
  }

  DEVICE void store_chunk(int row, int column, const u32 (&chunk)[4]) const {
    if (row >= product.rows || column >= product.columns) return;
    const auto store_to = [&](int buffer, uint4 values) {
      __stcg(reinterpret_cast<uint4*>(buffers.of[buffer].at(job.matrix, row, column)), values);
    };
    store_to(product.d, {chunk[0], chunk[1], chunk[2], chunk[3]});
    if (product.shifted == NONE) return;
    const auto shifted = [&](int i) { return shifted_by(product.shift, chunk[i], row - column - 2 * i); };
    store_to(product.shifted, {shifted(0), shifted(1), shifted(2), shifted(3)});
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    product_mma(const __grid_constant__ Buffers buffers, const __grid_constant__ Chain chain) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  const u32 tiles_a_matrix = tiles_of_a_matrix(chain), tiles = chain.batch * tiles_a_matrix;
  follow_previous_kernel();

  for (Job job = {};;) {
    if (threadIdx.x == 0) {
      const u32 ticket = atomicAdd(chain.counters, 1);
      job = ticket < tiles ? job_of(chain, ticket, tiles_a_matrix, job.product) : Job{-1};
      if (ticket < tiles) wait_for_operands(chain, job, 1);
      shared.job = job;
      // Every block draws one ticket too many. After the last of those, no counter is in use.
      if (ticket == tiles + gridDim.x - 1) {
        for (u32 i = 0; i <= chain.batch; i++) chain.counters[i] = 0;
      }
    }
    __syncthreads();
    job = shared.job;
    if (job.product < 0) return;
    TileProduct(shared, buffers, chain.products[job.product], job).compute();
    __syncthreads();
    if (threadIdx.x == 0 && job.product + 1 < chain.count) count_result(chain, job.matrix);
  }
}
