// A chain of products on Hopper, tile by tile. product.cuh says what each computes.
//
// A block has three roles. The scheduler draws tiles (scheduler.cuh). The loader brings their operands
// into a ring of stages. Each consumer warpgroup multiplies 64 rows of a tile, and sends the result
// off while it works on the next (outbox.cuh). Edges and the diagonal cost only the pieces of 64 by 64
// that they need.
//
// The host also defines:
//   CONSUMERS     1 or 2: a tile has 64·CONSUMERS rows
//   MAX_PIECES    1 to 4: a tile has at most 64·MAX_PIECES columns
//   CLUSTER       1 or 2: blocks whose tiles lie one above the other, and that share their loads of B
//   PASSES        1 if two spare warps run other batches' passes (passes.cuh). When the tiles are
//                 finished, all the others help with what is left
//   MIXED         1 if the launch has several batches, each with blocks of its own (mix.cuh)
//   STAGES        the length of the ring
//   RESIDENT      blocks that share a multiprocessor
//   THREADS, SHARED_BYTES   what a block is launched with

// Two wide consumers need more registers than an equal share, and take the other roles'.
#define MOVES_REGISTERS (CONSUMERS == 2 && MAX_PIECES > 2)

#include "mix.cuh"
#include "outbox.cuh"
#include "passes.cuh"
#include "strips.cuh"
#include "wgmma.cuh"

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
  Mailbox mailbox;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "raise extra_shared_bytes in launch.json");

DEVICE int block_in_cluster() { return blockIdx.x % CLUSTER; }

// The pieces of a tile that these rows need.
DEVICE int pieces_of(const ProductArguments& product, int row, int rows, int column) {
  const int end = product.is_symmetric() ? min(product.columns, row + rows) : product.columns;
  return row < product.rows ? max(0, min(MAX_PIECES, (end - column + SIDE - 1) / SIDE)) : 0;
}

// Those that are loaded, which is the same for the whole cluster.
DEVICE int pieces_of(const ProductArguments& product, Tile tile) {
  return pieces_of(product, tile.row, TILE_ROWS, tile.column);
}

// In X·Xᵀ, a square tile on the diagonal has the same boxes for A as for B, and loads them once.
DEVICE bool is_a_same_as_b(const ProductArguments& product, Tile tile) {
  return CLUSTER == 1 && TILE_ROWS == TILE_COLUMNS && product.form <= GRAM_TALL && tile.row == tile.column;
}

// From which K on each operand is transposed in memory. B's turn never comes after A's.
struct Turns {
  int a, b;

  DEVICE Turns(const Chain& chain, const ProductArguments& product, Tile tile) {
    const Form form = product.form;
    const int never = product.depth;
    const auto fold = [&](int outer) { return min(never, chain.fold_end(outer)); };
    a = form == GRAM_TALL ? 0 : form == SQUARE || form == APPLY ? fold(tile.row) : never;
    b = form == GRAM ? never : form == SQUARE || form == APPLY_TALL ? fold(tile.column) : 0;
  }
};

DEVICE void prefetch_maps(const Maps& maps, const ProductArguments& product) {
  maps.of[product.a].prefetch(), maps.of[product.b].prefetch(), maps.of[product.d].prefetch();
  if (product.c != NONE) maps.of[product.c].prefetch();
  if (product.shifted != NONE) maps.of[product.shifted].prefetch();
}

// Loader. A whole warp runs it, so that the compiler keeps its numbers in the registers that the copy
// engine reads.

class Loader {
 public:
  DEVICE Loader(Shared& shared, const Maps& maps, const Chain& chain)
      : shared(shared), maps(maps), chain(chain) {}

  DEVICE void run() {
    for (u32 parity = 0;; parity ^= 1) {
      PostedJob job = shared.mailbox.read(parity);
      if (job.product < 0) return;
      const ProductArguments& product = chain.products[job.product];
      if (job.is_early) prefetch_maps(maps, product);
#pragma unroll 1
      for (int left = strip_length(product, job.tile); left > 0; left--) {
        load_operands(product, job, left == 1);
        if (product.c != NONE) load_c(product, job);
        job.tile = next_in_strip(product, job.tile), job.is_early = false;
      }
    }
  }

 private:
  Shared& shared;
  const Maps& maps;
  const Chain& chain;
  Cursor<STAGES> ring;

  // Waits for the stage to be free. Then one lane starts its loads, which fill the barrier that it is given.
  template <class Start>
  DEVICE void fill_stage(int boxes, Start start) {
    shared.empty[ring.index].wait(ring.parity ^ 1);
    if (is_elected()) {
      shared.full[ring.index].expect(boxes * sizeof(Box));
      start(shared.stages[ring.index], shared.full[ring.index]);
    }
    ring.advance();
  }

  DEVICE static int row_of(const Job& job, int consumer) {
    return job.tile.row + SIDE * (CONSUMERS * block_in_cluster() + consumer);
  }

  DEVICE void load_operands(const ProductArguments& product, const PostedJob& job, bool ends_strip) {
    const TensorMap &a_map = maps.of[product.a], &b_map = maps.of[product.b];
    const int pieces = pieces_of(product, job.tile), depth = product.depth;
    const Turns turns(chain, product, job.tile);
    // The next ticket is drawn just soon enough to arrive in time. Sooner would keep it from an idle block.
    const int draw_at = ends_strip ? max(0, (depth - 1) / SIDE - 1) * SIDE : -1;
    const bool loads_a = !is_a_same_as_b(product, job.tile);
    // As late as can be. Consumers need not, as all that they store follows from these loads.
    follow_previous_kernel();
    while (job.is_early && !__all_sync(~0u, has_operands(chain, job, PARTS))) continue;
    if (job.product > 0) publish_global();
#pragma unroll 1
    for (int k = 0; k < depth; k += SIDE) {
      fill_stage(loads_a * CONSUMERS + pieces, [&](Stage& stage, Barrier& done) {
        auto& [a, b] = stage.operands;
        EACH(i, CONSUMERS) {
          const int row = row_of(job, i);
          if (loads_a) a[i].load(a_map, job.matrix, k < turns.a ? row : k, k < turns.a ? k : row, done);
        }
        EACH(i, MAX_PIECES) {
          if (i >= pieces || i % CLUSTER != block_in_cluster()) continue;
          const int outer = job.tile.column + SIDE * i, row = k < turns.b ? outer : k,
                    column = k < turns.b ? k : outer;
          CLUSTER == 1 ? b[i].load(b_map, job.matrix, row, column, done)
                       : b[i].load_for_both(b_map, job.matrix, row, column, done);
        }
        if (k == draw_at) shared.mailbox.release();
      });
    }
  }

  DEVICE void load_c(const ProductArguments& product, const Job& job) {
    const int all = pieces_of(product, job.tile);
#pragma unroll 1
    for (int first = 0; first < all; first += C_PIECES) {
      const int pieces = min(C_PIECES, all - first);
      fill_stage(pieces * CONSUMERS, [&](Stage& stage, Barrier& done) {
        for (int piece = 0; piece < pieces; piece++) {
          const int column = job.tile.column + SIDE * (first + piece);
          EACH(i, CONSUMERS)
            stage.c[piece][i].load(maps.of[product.c], job.matrix, row_of(job, i), column, done);
        }
      });
    }
  }
};

// Consumer

class Consumer {
 public:
  DEVICE Consumer(Shared& shared, const Maps& maps, const Chain& chain, int index)
      : shared(shared), chain(chain), outbox(maps, chain, shared.outgoing[index], index), index(index) {}

  DEVICE void run() {
    for (u32 parity = 0;; parity ^= 1) {
      // The next job may be waiting for the very pieces that are still here.
      if (!has_passed(shared.mailbox.posted, parity)) outbox.send(true);
      PostedJob job = shared.mailbox.read(parity);
      if (job.product < 0) break;
      if (lane() == 0) shared.mailbox.release();
      const bool waits = job.is_early && !has_passed(shared.full[ring.index], ring.parity);
      if (waits) outbox.send(true);
      const ProductArguments& product = chain.products[job.product];
#pragma unroll 1
      for (int left = strip_length(product, job.tile); left > 0; left--) {
        consume(product, job, left == 1);
        job.tile = next_in_strip(product, job.tile);
      }
      // Where one job has had to wait, others are probably waiting for it.
      if (!MOVES_REGISTERS && waits) outbox.send(true);
    }
    outbox.send(true);
    outbox.close();
  }

 private:
  Shared& shared;
  const Chain& chain;
  Outbox outbox;
  const int index;
  Cursor<STAGES> ring;

  DEVICE void consume(const ProductArguments& product, Job job, bool ends_strip) {
    const Tile whole = job.tile;
    job.tile.row += SIDE * (CONSUMERS * block_in_cluster() + index);
    const int pieces = pieces_of(product, job.tile.row, SIDE, whole.column);
    compute<MAX_PIECES>(pieces, product, whole);
    outbox.accept(job, pieces, ends_strip);
    if (product.c != NONE) skip_stages(stages_of_c(pieces_of(product, whole)) - stages_of_c(pieces));
  }

  DEVICE static int stages_of_c(int pieces) { return (pieces + C_PIECES - 1) / C_PIECES; }

  // The whole warpgroup gets one answer.
  DEVICE bool has_passed(Barrier& barrier, u32 parity) const {
    return all_in_warpgroup(index, barrier.has_passed(parity));
  }

  DEVICE void wait_until_full() { shared.full[ring.index].wait(ring.parity); }

  // Each loader of the cluster writes to this stage, so each is told.
  DEVICE void release(int stage, bool is_held = true) {
    __syncwarp();
    if (is_held & (lane() < CLUSTER))
      CLUSTER == 1 ? shared.empty[stage].arrive() : shared.empty[stage].arrive_in(lane());
  }

  DEVICE void skip_stages(int count) {
    for (int i = 0; i < count; i++, ring.advance()) wait_until_full(), release(ring.index);
  }

  // wgmma's width is fixed at compile time, so each width has its own copy of the work.
  template <int PIECES>
  DEVICE void compute(int pieces, const ProductArguments& product, Tile tile) {
    if constexpr (PIECES == 0) {
      outbox.send(true);
      skip_stages((product.depth + SIDE - 1) / SIDE);
    } else if (pieces < PIECES) {
      compute<PIECES - 1>(pieces, product, tile);
    } else {
      float sums[PIECES][32] = {};
      accumulate(sums, product.depth, Turns(chain, product, tile), is_a_same_as_b(product, tile));
      round(sums, product);
    }
  }

  // K in ascending order. The last tile's pieces leave between the first stages, and after that the
  // stages run on from one turn to the next.
  template <int PIECES>
  DEVICE void accumulate(float (&sums)[PIECES][32], int depth, Turns turns, bool is_a_same_as_b) {
    const auto& [own_a, b] = shared.stages[0].operands;
    const u32 a = (is_a_same_as_b ? b : own_a)[index].start();
#pragma unroll 1
    for (int k = 0; k < depth; outbox.send(k >= depth)) {
      const int end = outbox.is_empty() ? depth : k + 1;
      if (k < turns.b) {
        multiply_stages<false, false>(sums, a, k, min(end, turns.b));
      } else if (k < turns.a) {
        multiply_stages<false, true>(sums, a, k, min(end, turns.a));
      } else {
        multiply_stages<true, true>(sums, a, k, end);
      }
    }
    wait_for_sums(sums);
    release(ring.previous());
  }

  // One stage's products are in flight while the next stage's are issued. A lone warp takes several cycles
  // for each instruction here, which for a small tile is longer than the products take. So keep it short.
  template <bool A_TRANSPOSED, bool B_TRANSPOSED, int PIECES>
  DEVICE void multiply_stages(float (&sums)[PIECES][32], u32 a, int& k, int end) {
    const u32 b = shared.stages[0].operands.b[0].start();
#pragma unroll 1
    do {
      const u32 offset = ring.index * (sizeof(Stage) / 16);
      wait_until_full();
      multiply<A_TRANSPOSED, B_TRANSPOSED>(sums, a + offset, b + offset);
      wait_for_products<1>();
      release(ring.previous(), k > 0);
      ring.advance();
    } while ((k += SIDE) < end);
  }

  template <int PIECES>
  DEVICE void round(const float (&sums)[PIECES][32], const ProductArguments& product) {
    if (product.c == NONE) {
#pragma unroll
      for (int i = 0; i < PIECES; i++) round_piece(outbox.pieces[i], product, sums[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
      if (i % C_PIECES == 0) wait_until_full();
      round_piece(outbox.pieces[i], product, sums[i], shared.stages[ring.index].c[i % C_PIECES][index]);
      if (i == PIECES - 1 || i % C_PIECES == C_PIECES - 1) {
        publish_shared();  // The reads above must be over before the copy engine refills the stage.
        release(ring.index);
        ring.advance();
      }
    }
  }
};

// Kernel

static_assert(THREADS == 128 * CONSUMERS + (MOVES_REGISTERS || PASSES ? 128 : 64));

// Of a consumer's thread and of any other, where they are moved. Three warpgroups start with 168.
constexpr int MANY_REGISTERS = PASSES ? 224 : 232, FEW_REGISTERS = 3 * 168 - 2 * MANY_REGISTERS;

// `blocks` is how many work on this chain.
DEVICE void run_block(const Maps& maps, const Chain& chain, u32 blocks, PassRunner passes) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; i++) shared.full[i].init(1), shared.empty[i].init(4 * CONSUMERS * CLUSTER);
    shared.mailbox.init();
    publish_shared();
  } else if (threadIdx.x == 32) {
    prefetch_maps(maps, chain.products[0]);
  }
  CLUSTER == 1 ? __syncthreads() : sync_cluster();

  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == CONSUMERS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEW_REGISTERS));
    if (uniform(threadIdx.x % 128 < 32)) Loader(shared, maps, chain).run();
    if (threadIdx.x % 128 == 32 && block_in_cluster() == 0) schedule(chain, blocks / CLUSTER, shared.mailbox);
    if (PASSES) passes.run();
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MANY_REGISTERS));
    Consumer(shared, maps, chain, warpgroup).run();
    if (PASSES) passes.run();
  }
  // A block's barriers must outlive the other's arrivals on them.
  if (CLUSTER > 1) sync_cluster();
}

#if MIXED
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) product(const __grid_constant__ Mix mix) {
  const int batch = mix.batch_of_block();
  run_block(mix.maps[batch], mix.chains[batch], mix.blocks[batch], {Passes{}, nullptr, nullptr});
}
#else
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER)
#endif
        product(const __grid_constant__ Maps maps, const __grid_constant__ Chain chain,
                const __grid_constant__ Passes passes, const StepOptions* options,
                const float2* update_factors) {
  run_block(maps, chain, gridDim.x, {passes, options, update_factors});
}
#endif
