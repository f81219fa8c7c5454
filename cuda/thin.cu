// The whole iteration of a matrix whose short side is at most 64, in one thread block, with mma.sync.
// walk.cuh says how. It pads the short side only to a multiple of 16, and takes long slices of X.
// An X that fits in the ring is read and written just once.
//
// The host also defines:
//   SHORT     16, 32, 48 or 64: the padded short side
//   WIDTH     how much of the long side a slice holds
//   TALL      1 if the long side runs down the rows
//   STAGES, RESIDENT, THREADS, SHARED_BYTES   as in product.cu
#include "mma.cuh"
#include "walk.cuh"

constexpr int BLOCKS = SHORT / 16, WARPS = THREADS / 32;
static_assert(BLOCKS * (BLOCKS + 1) / 2 <= WARPS, "a warp takes one block of a symmetric product");

template <int ROWS, int COLUMNS>
struct alignas(16) Panel {
  u16 values[ROWS][COLUMNS + 8];  // The padding spreads a column over the banks.

  template <Side SIDE_OF_PRODUCT, bool TRANSPOSED = false>
  DEVICE void read(Block& block, int outer, int k) const {
    const auto [row, column] = lane_position<SIDE_OF_PRODUCT, TRANSPOSED>(outer, k);
    load_matrices<TRANSPOSED>(block, shared_address(&values[row][column]));
  }

  // What lies past the matrix becomes zero. It is zero already, unless an infinity has made it NaN.
  DEVICE void put(int row, int column, u32 pair, int rows, int columns) {
    const u32 kept = row >= rows || column >= columns ? 0u : column + 1 == columns ? 0xffffu : ~0u;
    *reinterpret_cast<u32*>(&values[row][column]) = pair & kept;
  }

  // Gives a thread its share of the panel, eight values at a time.
  template <class Work>
  DEVICE void for_each_chunk(Work work) {
#pragma unroll
    for (int first = 0; first < ROWS * COLUMNS / 8; first += THREADS) {
      const u32 index = first + threadIdx.x, row = index / (COLUMNS / 8), column = index % (COLUMNS / 8) * 8;
      if (ROWS * COLUMNS / 8 % THREADS == 0 || row < ROWS)
        work(int(row), int(column), *reinterpret_cast<uint4*>(&values[row][column]));
    }
  }
};

using Square = Panel<SHORT, SHORT>;
using Slice = Panel<TALL ? WIDTH : SHORT, TALL ? SHORT : WIDTH>;  // Laid out as in memory.

struct Shared {
  Square squares[4];
  Slice slices[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "raise extra_shared_bytes in launch.json");

// Where a slice starts in its matrix, and how much of the matrix lies beyond that.
struct Window {
  int top, left, rows, columns;

  DEVICE Window(const Chain& chain, int slice) {
    const int along = slice * WIDTH, side = chain.products[0].rows, rest = chain.products[0].depth - along;
    top = TALL ? along : 0, left = TALL ? 0 : along, rows = TALL ? rest : side, columns = TALL ? side : rest;
  }

  DEVICE int length() const { return min(WIDTH, TALL ? rows : columns); }
};

class Iteration {
 public:
  DEVICE Iteration(Shared& shared, const Buffers& buffers, const Chain& chain, int matrix)
      : shared(shared), buffers(buffers), chain(chain), matrix(matrix) {
    // The blocks of the lower triangle go to the warps row by row.
    for (left = threadIdx.x / 32 * 16; left > top;) top += 16, left -= top;
  }

  DEVICE void run() {
    walk(
        chain, [&](const Pass& pass) { stream(pass); }, [&](const ProductArguments& product) { square(product); });
    if (chain.kept != NONE) keep(buffers.of[chain.kept]);
  }

 private:
  Shared& shared;
  const Buffers& buffers;
  const Chain& chain;
  const int matrix;
  int top = 0, left;  // Of this warp's block of a symmetric product.

  DEVICE bool has_block() const { return top < SHORT; }

  DEVICE void stream(const Pass& pass) {
    const ProductArguments& product = chain.products[pass.product];
    const int slices = pass.slices(WIDTH);
    const bool stays = slices <= STAGES, loads = !stays || pass.number == 0;
    const bool stores = pass.applies && (!stays || !pass.adds_up);
    const bool normalises = chain.factors && loads && pass.reads_input();
    const float2 factor = normalises ? chain.factors[matrix] : float2{};
    const auto load = [&](int slice) {
      if (loads && slice < slices) start_loading(buffers.of[TALL ? product.a : product.b], slice);
      commit_copies();
    };

    Sums sums = {};
#pragma unroll 1
    for (int slice = 1 - STAGES; slice < slices; slice++) {
      if (slice >= 0) {
        wait_for_copies<STAGES - 2>();
        if (normalises) in_ring(slice).for_each_chunk([&](int, int, uint4& d) { d = normalised(d, factor); });
        __syncthreads();
      }
      load(slice + STAGES - 1);
      if (slice < 0) continue;
      if (pass.applies) apply(product, slice);
      if (stores) store(buffers.of[product.d], slice);
      if (pass.adds_up && has_block()) add_up(sums, slice);
    }
    if (pass.adds_up) write(chain.products[pass.product + pass.applies], sums);
    __syncthreads();
  }

  DEVICE Slice& in_ring(int slice) const { return shared.slices[u32(slice) % STAGES]; }

  DEVICE void start_loading(const MatricesRef& from, int slice) {
    const Window window(chain, slice);
    const u16* corner = from.at(matrix, window.top, window.left);
    in_ring(slice).for_each_chunk([&](int row, int column, uint4& chunk) {
      const int present = row < window.rows ? max(0, min(8, window.columns - column)) : 0;
      copy_async(shared_address(&chunk), corner + row * from.stride + column, present);
    });
  }

  // A stride is a multiple of eight, so what a chunk has past the end of a row is padding.
  DEVICE void store(const MatricesRef& to, int slice) {
    const Window window(chain, slice);
    u16* corner = to.at(matrix, window.top, window.left);
    in_ring(slice).for_each_chunk([&](int row, int column, uint4& chunk) {
      if (row < window.rows && column < window.columns)
        __stcg(reinterpret_cast<uint4*>(corner + row * to.stride + column), chunk);
    });
  }

  // S·X in place, or X·S if it is tall. Each warp takes 16 of the long side at a time.
  DEVICE void apply(const ProductArguments& product, int slice) {
    const Square& s = shared.squares[TALL ? product.b : product.a];
    const Window window(chain, slice);
    Slice& x = in_ring(slice);
#pragma unroll
    for (int along = threadIdx.x / 32 * 16, turn = 0; turn < WIDTH / 16 / WARPS; along += 16 * WARPS, turn++) {
      if (along >= window.length()) break;
      Sums sums[BLOCKS] = {};
#pragma unroll
      for (int k = 0; k < SHORT; k += 16) {
        Block of_x, of_s;
        x.read<TALL ? LEFT : RIGHT, !TALL>(of_x, along, k);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
          s.read<TALL ? RIGHT : LEFT>(of_s, 16 * i, k);
          TALL ? multiply(sums[i], of_x, of_s) : multiply(sums[i], of_s, of_x);
        }
      }
#pragma unroll
      for (int i = 0; i < BLOCKS; i++) {
        const int top = TALL ? along : 16 * i, left = TALL ? 16 * i : along;
        Block c = {};
        if (product.c != NONE) x.read<LEFT>(c, top, left);
        round_block(c, product, sums[i]);
#pragma unroll
        for (int q = 0; q < 4; q++) x.put(top + pair_row(q), left + pair_column(q), c[q], window.rows, window.columns);
      }
    }
    __syncthreads();
  }

  // The tensor core takes one step of K after another, so the loads run a few steps ahead of it.
  DEVICE void add_up(Sums& sums, int slice) const {
    constexpr int AHEAD = WIDTH % 64 == 0 ? 4 : 2;
    const Slice& x = in_ring(slice);
    const int length = Window(chain, slice).length();
    Block a[AHEAD], b[AHEAD];
    const auto read = [&](int i, int k) { x.read<LEFT, TALL>(a[i], top, k), x.read<RIGHT, TALL>(b[i], left, k); };
#pragma unroll
    for (int i = 0; i < AHEAD; i++) read(i, 16 * i);
#pragma unroll 1
    for (int k = 0; k < length; k += 16 * AHEAD) {
#pragma unroll
      for (int i = 0; i < AHEAD; i++) {
        multiply(sums, a[i], b[i]);
        if (k + 16 * AHEAD < length) read(i, k + 16 * (AHEAD + i));
      }
    }
  }

  DEVICE void square(const ProductArguments& product) {
    Sums sums = {};
#pragma unroll
    for (int k = 0; k < SHORT; k += 16) {
      if (!has_block()) break;
      Block a, b;
      shared.squares[product.a].read<LEFT>(a, top, k);
      shared.squares[product.b].read<RIGHT>(b, left, k);
      multiply(sums, a, b);
    }
    write(product, sums);
    __syncthreads();
  }

  // A result never takes the place of one of its own operands.
  DEVICE void write(const ProductArguments& product, const Sums& sums) {
    if (!has_block()) return;
    Block c = {};
    if (product.c != NONE) shared.squares[product.c].read<LEFT>(c, top, left);
    round_block(c, product, sums);
    Block mirrored = {transposed(c[0]), transposed(c[2]), transposed(c[1]), transposed(c[3])};
    const auto put = [&](int square, int top, int left, int quarter, u32 pair) {
      const int row = top + pair_row(quarter), column = left + pair_column(quarter);
      shared.squares[square].put(row, column, pair, product.rows, product.rows);
    };
#pragma unroll
    for (int q = 0; q < 4; q++) {
      const int below = top - left + pair_row(q) - pair_column(q);
      const u32 d = from_below(c[q], mirrored[q], below);
      put(product.d, top, left, q, d);
      if (top > left) put(product.d, left, top, q, mirrored[q]);
      if (product.shifted == NONE) continue;
      put(product.shifted, top, left, q, shifted_by(product.shift, d, below));
      if (top > left) put(product.shifted, left, top, q, mirrored[q]);
    }
  }

  // A chain is cut short at a symmetric product only to look at its result.
  DEVICE void keep(const MatricesRef& to) {
    const ProductArguments& last = chain.products[chain.count - 1];
    shared.squares[last.d].for_each_chunk([&](int row, int column, uint4& chunk) {
      if (max(row, column) < last.rows) *reinterpret_cast<uint4*>(to.at(matrix, row, column)) = chunk;
    });
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    thin(const __grid_constant__ Buffers buffers, const __grid_constant__ Chain chain) {
  extern __shared__ Shared dynamic_shared[];
  follow_previous_kernel();
  for (int matrix = blockIdx.x; matrix < chain.batch; matrix += gridDim.x)
    Iteration(dynamic_shared[0], buffers, chain, matrix).run();
}
