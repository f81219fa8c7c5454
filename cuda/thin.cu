// The whole iteration of a matrix whose short side is at most 64, in one thread block, with mma.sync.
// walk.cuh says how. It pads the short side only to a multiple of 16, and takes long slices of X.
// An X that fits in the ring is read and written just once.
//
// Eight warps stream X. Each of the others takes one block of the symmetric products, and adds a slice
// to X·Xᵀ while the next is being prepared. With so few warps every instruction's latency counts, so
// shared memory is reached by addresses that are worked out once.
//
// The host also defines:
//   SHORT     16, 32, 48 or 64: the padded short side
//   WIDTH     how much of the long side a slice holds
//   TALL      1 if the long side runs down the rows
//   STAGES, RESIDENT, THREADS, SHARED_BYTES   as in product.cu
#include "mma.cuh"
#include "walk.cuh"

constexpr int BLOCKS = SHORT / 16, STREAMERS = 256;
static_assert(THREADS == STREAMERS + 32 * BLOCKS * (BLOCKS + 1) / 2);

// A matrix in shared memory.
template <int ROWS, int COLUMNS>
struct Panel {
  static constexpr u32 STRIDE = COLUMNS + 8;  // The padding spreads a column over the banks.
  static constexpr u32 BYTES = 2 * ROWS * STRIDE;

  u32 address;

  DEVICE u32 at(u32 row, u32 column) const { return address + 2 * (row * STRIDE + column); }

  template <Side SIDE_OF_PRODUCT, bool TRANSPOSED = false>
  DEVICE void read(Block& block, u32 outer, u32 k) const {
    const auto [row, column] = lane_position<SIDE_OF_PRODUCT, TRANSPOSED>(0, 0);
    load_matrices<TRANSPOSED>(block,
                              Panel{at(row, column)}.at(TRANSPOSED ? k : outer, TRANSPOSED ? outer : k));
  }

  DEVICE void write(const Block& block, u32 top, u32 left) const {
    const Panel own = {at(top + pair_row(0), left + pair_column(0))};
    EACH(q, 4) store_shared(own.at(q % 2 * 8, q / 2 * 8), block[q]);
  }

  // A streaming thread takes chunks of eight values that lie one below another, from this one on.
  DEVICE static Position first_chunk() {
    return {threadIdx.x / (COLUMNS / 8), threadIdx.x % (COLUMNS / 8) * 8};
  }

  // Gives how many rows each lies below the first, and its address.
  template <class Work>
  DEVICE void for_each_chunk(Work work) const {
    constexpr int APART = STREAMERS / (COLUMNS / 8);
    const auto [row, column] = first_chunk();
    if (STREAMERS % (COLUMNS / 8) && row >= APART) return;
    EACH(i, (ROWS + APART - 1) / APART) {
      if ((i + 1) * APART <= ROWS || row + i * APART < ROWS)
        work(i * APART, at(row, column) + 2 * i * APART * STRIDE);
    }
  }
};

using Square = Panel<SHORT, SHORT>;
using Slice = Panel<TALL ? WIDTH : SHORT, TALL ? SHORT : WIDTH>;  // Laid out as in memory.
static_assert(4 * Square::BYTES + STAGES * Slice::BYTES <= SHARED_BYTES,
              "raise extra_shared_bytes in launch.json");

// Zeroes what lies past so many rows and columns. It is zero already, unless an infinity has made it NaN.
DEVICE void clip(Block& block, int rows, int columns) {
  EACH(q, 4) {
    const int left = columns - pair_column(q);
    block[q] &= (pair_row(q) < rows ? ~0u : 0u) & (left > 1 ? ~0u : left == 1 ? 0xffffu : 0u);
  }
}

// The part of a matrix in global memory from a thread's first chunk on.
struct GlobalSlice {
  u16* corner;
  u32 stride;
  int rows, columns;

  DEVICE GlobalSlice(const MatricesRef& of, int matrix, int rows, int columns, Position first)
      : corner(of.at(matrix, first.row, first.column)),
        stride(of.stride),
        rows(rows - first.row),
        columns(columns - first.column) {}

  DEVICE u16* chunk(u32 down) const { return corner + u64(stride) * down; }

  // A stride is a multiple of eight, so what a chunk has past the end of a row is padding.
  DEVICE void store(int down, uint4 values) const {
    if (down < rows && columns > 0) *reinterpret_cast<uint4*>(chunk(down)) = values;
  }
};

// What both roles work on.
struct Iteration {
  u32 shared;
  const Chain& chain;

  DEVICE int side() const { return chain.products[0].rows; }

  DEVICE Square square(int index) const { return {shared + index * Square::BYTES}; }

  DEVICE Slice in_ring(u32 slice) const { return {square(4).address + slice % STAGES * Slice::BYTES}; }
};

// Both roles come here when a slice is ready to be added up, and before and after each traversal.
DEVICE void meet() { sync_group(0, THREADS); }

class Streamer : Iteration {
 public:
  DEVICE Streamer(Iteration iteration, const Buffers& buffers) : Iteration(iteration), buffers(buffers) {}

  DEVICE void run(int matrix) {
    walk(
        chain, [&](const Traversal& traversal) { stream(traversal, matrix); },
        [](const ProductArguments&) {});
    if (chain.kept != NONE) meet(), keep(buffers.of[chain.kept], matrix);
  }

 private:
  const Buffers& buffers;

  DEVICE GlobalSlice global_slice(int buffer, int matrix, int length, int slice) const {
    Position first = Slice::first_chunk();
    (TALL ? first.row : first.column) += slice * WIDTH;
    return {buffers.of[buffer], matrix, TALL ? length : side(), TALL ? side() : length, first};
  }

  DEVICE void stream(const Traversal& traversal, int matrix) {
    const ProductArguments& product = chain.products[traversal.product];
    const int slices = traversal.slices(WIDTH);
    const bool stays = slices <= STAGES, loads = !stays || traversal.number == 0;
    const bool stores = traversal.applies && (!stays || !traversal.adds_up);
    const bool normalises = chain.factors && loads && traversal.reads_input();
    const float2 factor = normalises ? chain.factors[matrix] : float2{};
    const auto load = [&](int slice) {
      if (loads && slice < slices)
        start_loading(in_ring(slice),
                      global_slice(TALL ? product.a : product.b, matrix, traversal.length, slice));
      commit_copies();
    };

#pragma unroll 1
    for (int slice = 0; slice < STAGES - 1; slice++) load(slice);
    meet();
#pragma unroll 1
    for (int slice = 0; slice < slices; slice++) {
      const Slice x = in_ring(slice);
      wait_for_copies<STAGES - 2>();
      if (normalises) normalise(x, factor);
      if (traversal.applies) {
        if (loads) sync_group(1, STREAMERS);
        const int length = traversal.length - slice * WIDTH;
        product.c == NONE ? apply<false>(product, x, length) : apply<true>(product, x, length);
      }
      meet();
      load(slice + STAGES - 1);
      if (stores) store(x, global_slice(product.d, matrix, traversal.length, slice));
    }
    meet();
  }

  DEVICE static void start_loading(Slice x, const GlobalSlice& from) {
    const int present = max(0, min(8, from.columns));
    x.for_each_chunk([&](int down, u32 address) {
      copy_async(address, from.chunk(down), down < from.rows ? present : 0);
    });
  }

  // Each thread takes the chunks that it loaded. All are read before any is written, to wait only once.
  DEVICE static void normalise(Slice x, float2 factor) {
    uint4 chunks[WIDTH * SHORT / 8 / STREAMERS + 1];
    int read = 0, written = 0;
    x.for_each_chunk([&](int, u32 address) { chunks[read++] = load_shared(address); });
    x.for_each_chunk([&](int, u32 address) { store_shared(address, normalised(chunks[written++], factor)); });
  }

  DEVICE static void store(Slice x, const GlobalSlice& to) {
    x.for_each_chunk([&](int down, u32 address) { to.store(down, load_shared(address)); });
  }

  // S·X in place, or X·S if it is tall. Each warp takes a few blocks of the long side.
  template <bool ADDS>
  DEVICE void apply(const ProductArguments& product, Slice whole, int length) {
    constexpr int LONG = WIDTH / 16 / (STREAMERS / 32);
    const int first = 16 * LONG * uniform(threadIdx.x / 32);
    if (first >= length) return;
    const Square s = square(TALL ? product.b : product.a);
    const Slice x = {TALL ? whole.at(first, 0) : whole.at(0, first)};
    Block of_x[LONG][BLOCKS];
    EACH(j, LONG) {
      EACH(k, BLOCKS) x.read<TALL ? LEFT : RIGHT, !TALL>(of_x[j][k], 16 * j, 16 * k);
    }
    EACH(i, BLOCKS) {
      Sums sums[LONG] = {};
      EACH(k, BLOCKS) {
        Block of_s;
        s.read<TALL ? RIGHT : LEFT>(of_s, 16 * i, 16 * k);
        EACH(j, LONG) TALL ? multiply(sums[j], of_x[j][k], of_s) : multiply(sums[j], of_s, of_x[j][k]);
      }
      EACH(j, LONG) {
        const int top = 16 * (TALL ? j : i), left = 16 * (TALL ? i : j);
        const int across = i + 1 < BLOCKS ? 16 : side() - 16 * i, along = length - first - 16 * j;
        Block d = {};
        if (ADDS) x.read<LEFT>(d, top, left);
        ADDS ? round_block(d, product, sums[j]) : round_block(d, product.alpha, sums[j]);
        clip(d, TALL ? along : across, TALL ? across : along);
        x.write(d, top, left);
      }
    }
  }

  // A chain is cut short at a symmetric product only to look at its result.
  DEVICE void keep(const MatricesRef& buffer, int matrix) {
    const GlobalSlice to(buffer, matrix, side(), side(), Square::first_chunk());
    const Square d = square(chain.products[chain.count - 1].d);
    d.for_each_chunk([&](int down, u32 address) { to.store(down, load_shared(address)); });
  }
};

// Takes one block of the lower triangle of each symmetric product.
class Multiplier : Iteration {
 public:
  // The blocks go to the warps row by row.
  DEVICE Multiplier(Iteration iteration, int warp) : Iteration(iteration), left(16 * warp) {
    while (left > top) top += 16, left -= top;
  }

  DEVICE void run() {
    walk(
        chain, [&](const Traversal& traversal) { follow(traversal); },
        [&](const ProductArguments& product) { multiply_squares(product); });
    if (chain.kept != NONE) meet();
  }

 private:
  int top = 0, left;

  DEVICE static void sync() { BLOCKS == 1 ? __syncwarp() : sync_group(2, THREADS - STREAMERS); }

  DEVICE void follow(const Traversal& traversal) {
    Sums sums = {};
    meet();
#pragma unroll 1
    for (int slice = 0; slice < traversal.slices(WIDTH); slice++) {
      meet();
      if (!traversal.adds_up) continue;
      const Slice x = in_ring(slice);
      const int length = traversal.length - slice * WIDTH;
      if (length >= WIDTH) {
        add_up<WIDTH>(sums, x);
      } else {
#pragma unroll 1
        for (int k = 0; k < length; k += 64) add_up<64>(sums, {TALL ? x.at(k, 0) : x.at(0, k)});
      }
    }
    meet();
    if (traversal.adds_up) write(chain.products[traversal.product + traversal.applies], sums);
  }

  // The tensor core takes one step of K after another, and the loads keep a few steps ahead of it.
  template <int DEPTH>
  DEVICE void add_up(Sums& sums, Slice x) const {
    constexpr int STEPS = DEPTH / 16, AHEAD = 4;
    Block a[AHEAD], b[AHEAD];
    EACH(i, STEPS + AHEAD) {
      if (i >= AHEAD) multiply(sums, a[i % AHEAD], b[i % AHEAD]);
      if (i < STEPS)
        x.read<LEFT, TALL>(a[i % AHEAD], top, 16 * i), x.read<RIGHT, TALL>(b[i % AHEAD], left, 16 * i);
    }
  }

  DEVICE void multiply_squares(const ProductArguments& product) {
    Sums sums = {};
    Block a[BLOCKS], b[BLOCKS];
    const Square of_a = square(product.a), of_b = square(product.b);
    sync();
    EACH(k, BLOCKS) of_a.read<LEFT>(a[k], top, 16 * k), of_b.read<RIGHT>(b[k], left, 16 * k);
    EACH(k, BLOCKS) multiply(sums, a[k], b[k]);
    write(product, sums);
  }

  // A result never takes the place of one of its own operands.
  DEVICE void write(const ProductArguments& product, const Sums& sums) {
    Block d = {};
    if (product.c != NONE) square(product.c).read<LEFT>(d, top, left);
    round_block(d, product, sums);
    clip(d, side() - top, side() - left);
    const Block mirrored = {transposed(d[0]), transposed(d[2]), transposed(d[1]), transposed(d[3])};
    const auto write_to = [&](Square to) {
      to.write(d, top, left);
      if (top > left) to.write(mirrored, left, top);
    };
    EACH(q, 4) d[q] = from_below(d[q], mirrored[q], top - left + pair_row(q) - pair_column(q));
    write_to(square(product.d));
    if (product.shifted == NONE) return;
    EACH(q, 4) d[q] = shifted_by(product.shift, d[q], top - left + pair_row(q) - pair_column(q));
    clip(d, side() - top, side() - left);
    write_to(square(product.shifted));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    thin(const __grid_constant__ Buffers buffers, const __grid_constant__ Chain chain) {
  extern __shared__ uint4 dynamic_shared[];
  // Through the shuffle, or the compiler would work this address out anew at each use.
  const Iteration iteration = {u32(uniform(shared_address(dynamic_shared))), chain};
  const int warp = uniform(threadIdx.x / 32) - STREAMERS / 32;
  follow_previous_kernel();
  for (int matrix = blockIdx.x; matrix < chain.batch; matrix += gridDim.x)
    warp < 0 ? Streamer(iteration, buffers).run(matrix) : Multiplier(iteration, warp).run();
}
