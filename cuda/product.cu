// The product on Hopper. product.cuh says what it computes; src/backend/cuda/product.rs launches it.
//
// A persistent grid walks a table of tiles. In each block one producer thread loads operands into
// a ring of stages, and each consumer warpgroup multiplies 64 rows of the tile. A tile is as wide
// as the table says, so edges and the diagonal cost only the 64 by 64 pieces that they need.
//
// The host also defines:
//   CONSUMERS   1 or 2: a tile has 64·CONSUMERS rows
//   MAX_PIECES  1 to 4: a tile has at most 64·MAX_PIECES columns
//   STAGES      the length of the ring
//   RESIDENT    blocks that share a multiprocessor
#include "hopper.cuh"

struct alignas(16) Tile {
  int matrix, row, column, pieces;  // No pieces: the block has no more tiles.
};

struct Maps {
  TensorMap a, b, c, d, shifted;
};

// 64 of K for the whole tile. After the last, the same ring brings C, two pieces a stage.
constexpr int C_PIECES = MAX_PIECES < 2 ? 1 : 2;
union Stage {
  struct {
    Box a[CONSUMERS], b[MAX_PIECES];
  } operands;
  Box c[C_PIECES][CONSUMERS];
};

struct Shared {
  Stage stages[STAGES];
  Box outgoing[CONSUMERS][2];
  Barrier full[STAGES], empty[STAGES];
};

// One role's position in the ring. Every role visits every stage, in the same order.
struct Ring {
  Shared& shared;
  int index = 0;
  u32 parity = 0;

  DEVICE Stage& stage() { return shared.stages[index]; }

  DEVICE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }

  // For the producer: waits for the stage to be free, and returns the barrier that its loads fill.
  DEVICE Barrier& claim(int boxes) {
    shared.empty[index].wait(parity ^ 1);
    shared.full[index].expect(boxes * sizeof(Box));
    return shared.full[index];
  }

  // For consumers.
  DEVICE void wait_until_full() { shared.full[index].wait(parity); }

  DEVICE void release(int stage_index) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.empty[stage_index].arrive();
  }
};

// Producer

template <bool TRANSPOSED>
DEVICE void load_operand(Box& box, const TensorMap& map, int matrix, int outer, int k, Barrier& done) {
  box.load(map, matrix, TRANSPOSED ? k : outer, TRANSPOSED ? outer : k, done);
}

DEVICE void produce(Ring& ring, const Maps& maps, const Problem& problem, const Tile& tile) {
  for (int k = 0; k < problem.depth; k += SIDE, ring.advance()) {
    Barrier& done = ring.claim(CONSUMERS + tile.pieces);
    auto& [a, b] = ring.stage().operands;
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++) {
      load_operand<A_TRANSPOSED>(a[i], maps.a, tile.matrix, tile.row + SIDE * i, k, done);
    }
#pragma unroll
    for (int i = 0; i < MAX_PIECES; i++) {
      if (i < tile.pieces)
        load_operand<B_TRANSPOSED>(b[i], maps.b, tile.matrix, tile.column + SIDE * i, k, done);
    }
  }
  for (int first = 0; problem.has_c && first < tile.pieces; first += C_PIECES, ring.advance()) {
    const int pieces = min(C_PIECES, tile.pieces - first);
    Barrier& done = ring.claim(pieces * CONSUMERS);
    for (int piece = 0; piece < pieces; piece++) {
#pragma unroll
      for (int i = 0; i < CONSUMERS; i++) {
        const int column = tile.column + SIDE * (first + piece);
        ring.stage().c[piece][i].load(maps.c, tile.matrix, tile.row + SIDE * i, column, done);
      }
    }
  }
}

// Consumer

class Consumer {
 public:
  DEVICE Consumer(Shared& shared, const Maps& maps, const Problem& problem, int index)
      : ring{shared}, maps(maps), problem(problem), index(index) {}

  DEVICE void consume(const Tile& tile) {
    const int row = tile.row + SIDE * index;
    int pieces = row < problem.rows ? tile.pieces : 0;
    if (SYMMETRIC) pieces = min(pieces, (row - tile.column) / SIDE + 1);

    compute_pieces<MAX_PIECES>(pieces, tile.matrix, row, tile.column);
    if (problem.has_c) skip_stages(stages_of_c(tile.pieces) - stages_of_c(pieces));
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void drain() {
    if (leads()) wait_until_stores_land();
  }

 private:
  Ring ring;
  const Maps& maps;
  const Problem& problem;
  const int index;
  int next_outgoing = 0;

  DEVICE static bool leads() { return threadIdx.x % 128 == 0; }

  DEVICE static int stages_of_c(int pieces) { return (pieces + C_PIECES - 1) / C_PIECES; }

  DEVICE void skip_stages(int count) {
    for (int i = 0; i < count; i++, ring.advance()) {
      ring.wait_until_full();
      ring.release(ring.index);
    }
  }

  // wgmma's width is fixed at compile time, so each width has its own copy of the work.
  template <int PIECES>
  DEVICE void compute_pieces(int pieces, int matrix, int row, int column) {
    if constexpr (PIECES == 0) {
      skip_stages((problem.depth + SIDE - 1) / SIDE);
    } else if (pieces < PIECES) {
      compute_pieces<PIECES - 1>(pieces, matrix, row, column);
    } else {
      float sums[PIECES][32] = {};
      accumulate(sums);
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        Fragment d;
        round_piece(d, sums[piece], piece, piece == PIECES - 1);
        if (!SYMMETRIC) {
          store_dense(d, matrix, row, column + SIDE * piece);
        } else if (piece == PIECES - 1 && column + SIDE * piece == row) {
          store_diagonal(d, matrix, row);
        } else {
          store_mirrored(d, matrix, row, column + SIDE * piece);
        }
      }
    }
  }

  // K in ascending order, with one group of products in flight while the next is issued.
  template <int PIECES>
  DEVICE void accumulate(float (&sums)[PIECES][32]) {
    int in_flight = 0;
    for (int k = 0; k < problem.depth; k += SIDE, ring.advance()) {
      ring.wait_until_full();
      const Box &a = ring.stage().operands.a[index], &b = ring.stage().operands.b[0];
      begin_products();
#pragma unroll
      for (int slice = 0; slice < SIDE / 16; slice++) {
        multiply(sums, a.descriptor<A_TRANSPOSED>(slice), b.descriptor<B_TRANSPOSED>(slice));
      }
      commit_products();
      wait_for_products<1>();
      if (k > 0) ring.release(in_flight);
      in_flight = ring.index;
    }
    wait_for_products<0>();
    ring.release(in_flight);
    // The compiler does not know that the wait changed the sums, and must not read them before it.
#pragma unroll
    for (int i = 0; i < PIECES * 32; i++) asm volatile("" : "+f"(sums[i / 32][i % 32])::"memory");
  }

  DEVICE void round_piece(Fragment& d, const float (&sums)[32], int piece, bool last) {
    Fragment c = {};
    if (problem.has_c) {
      if (piece % C_PIECES == 0) ring.wait_until_full();
      ring.stage().c[piece % C_PIECES][index].read(c);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float2 addend = widen_pair(OPERAND, c[i]);
      d[i] = narrow_pair(OPERAND, finish(problem, sums[2 * i], addend.x),
                         finish(problem, sums[2 * i + 1], addend.y));
    }
    if (problem.has_c && (last || piece % C_PIECES == C_PIECES - 1)) {
      publish_shared();  // The reads above must be over before the copy engine refills the stage.
      ring.release(ring.index);
      ring.advance();
    }
  }

  // Waits until the outgoing boxes, less those of the last PENDING pieces, may be written.
  template <int PENDING>
  DEVICE void claim_outgoing() {
    if (leads()) wait_until_stores_read<PENDING>();
    sync_warpgroup(index);
  }

  // Returns true in the thread that then issues the stores.
  DEVICE bool publish_outgoing() {
    publish_shared();
    sync_warpgroup(index);
    return leads();
  }

  DEVICE void store_dense(const Fragment& d, int matrix, int row, int column) {
    Box& box = ring.shared.outgoing[index][next_outgoing ^= 1];
    claim_outgoing<1>();
    box.write<false>(d);
    if (publish_outgoing()) {
      box.store(maps.d, matrix, row, column);
      commit_stores();
    }
  }

  DEVICE void store_mirrored(const Fragment& d, int matrix, int row, int column) {
    auto& [below, above] = ring.shared.outgoing[index];
    claim_outgoing<0>();
    below.write<false>(d);
    above.write<true>(d);
    if (publish_outgoing()) {
      below.store(maps.d, matrix, row, column);
      above.store(maps.d, matrix, column, row);
      if (problem.has_shifted) {
        below.store(maps.shifted, matrix, row, column);
        above.store(maps.shifted, matrix, column, row);
      }
      commit_stores();
    }
  }

  // A·B need not be symmetric to the bit, so this piece too takes its upper half from its lower.
  DEVICE void store_diagonal(Fragment& d, int matrix, int corner) {
    auto& [plain, shifted] = ring.shared.outgoing[index];
    claim_outgoing<0>();
    shifted.write<true>(d);
    sync_warpgroup(index);
    Fragment other;
    shifted.read(other);
    __syncwarp();

    const int lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const int below_diagonal = (first_row + lane / 4 + 8 * (i % 2)) - (2 * (lane % 4) + 8 * (i / 2));
      const u32 own = below_diagonal > 0 ? ~0u : below_diagonal == 0 ? 0xffffu : 0u;
      d[i] = (d[i] & own) | (other[i] & ~own);
      // Adding -0 changes nothing, not even a zero's sign.
      const float2 pair = widen_pair(OPERAND, d[i]);
      other[i] = narrow_pair(OPERAND, pair.x + (below_diagonal == 0 ? problem.shift : -0.0f),
                             pair.y + (below_diagonal == 1 ? problem.shift : -0.0f));
    }
    plain.write<false>(d);
    shifted.write<false>(other);
    if (publish_outgoing()) {
      plain.store(maps.d, matrix, corner, corner);
      if (problem.has_shifted) shifted.store(maps.shifted, matrix, corner, corner);
      commit_stores();
    }
  }
};

// Kernel

// Two consumers of full width need more registers than an equal share, and take the producer's.
constexpr bool MOVES_REGISTERS = CONSUMERS == 2 && MAX_PIECES == 4;
constexpr int THREADS = 128 * CONSUMERS + (MOVES_REGISTERS ? 128 : 32);

// Block i takes tiles i, i + grid, i + 2·grid, ... until an empty one. Each is read a turn early.
template <class Work>
DEVICE void for_each_tile(const Tile* tiles, Work work) {
  const Tile* next = tiles + blockIdx.x;
  Tile tile = *next;
  follow_previous_kernel();
  while (tile.pieces != 0) {
    const Tile following = *(next += gridDim.x);
    work(tile);
    tile = following;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    product(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem, const Tile* tiles) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; i++) {
      shared.full[i].init(1);
      shared.empty[i].init(4 * CONSUMERS);
    }
    publish_shared();
    maps.a.prefetch();
    maps.b.prefetch();
  }
  __syncthreads();

  // The shuffle tells the compiler that the whole warp takes one branch.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (warpgroup == CONSUMERS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % 128 == 0) {
      Ring ring{shared};
      for_each_tile(tiles, [&](const Tile& tile) { produce(ring, maps, problem, tile); });
    }
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer consumer(shared, maps, problem, warpgroup);
    for_each_tile(tiles, [&](const Tile& tile) { consumer.consume(tile); });
    consumer.drain();
  }
}
