// The whole iteration of a matrix whose short side is at most 128, on one multiprocessor.
// walk.cuh says how. X streams through a ring, 64 of its long side at a time.
//
// The host also defines:
//   BOXES     1 or 2: the short side is at most 64·BOXES, and each warpgroup takes 64 of it
//   TALL      1 if the long side runs down the rows
//   STAGES, RESIDENT, THREADS, SHARED_BYTES   as in product.cu
#include "walk.cuh"
#include "wgmma.cuh"

using Square = Box[BOXES][BOXES];  // By column and then row, so that wgmma finds B's boxes side by side.
using Slice = Box[BOXES];

struct Shared {
  Square squares[4];
  Slice slices[STAGES];
  Barrier full[STAGES], done[STAGES], empty[STAGES], landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "raise extra_shared_bytes in launch.json");
static_assert(THREADS == 128 * BOXES + 64);

// Loader and storer: one thread each.

template <class Work>
DEVICE void for_each_traversal(const Chain& chain, Work work) {
  for (int matrix = blockIdx.x; matrix < chain.batch; matrix += gridDim.x) {
    walk(
        chain,
        [&](const Traversal& traversal) { work(matrix, traversal, chain.products[traversal.product]); },
        [](const ProductArguments&) {});
  }
}

DEVICE void load(Shared& shared, const Maps& maps, const Chain& chain) {
  Cursor<STAGES> ring;
  Cursor<1> stored;
  for_each_traversal(chain, [&](int matrix, const Traversal& traversal, const ProductArguments& product) {
    if (!traversal.reads_input()) shared.landed.wait(stored.parity), stored.advance(), publish_global();
    const TensorMap& x = maps.of[TALL ? product.a : product.b];
    for (int slice = 0; slice < traversal.slices(); slice++, ring.advance()) {
      Barrier& full = shared.full[ring.index];
      shared.empty[ring.index].wait(ring.parity ^ 1);
      full.expect(sizeof(Slice));
      for (int i = 0, along = traversal.offset(slice); i < BOXES; i++) {
        shared.slices[ring.index][i].load(x, matrix, TALL ? along : SIDE * i, TALL ? SIDE * i : along, full);
      }
    }
  });
}

DEVICE void store(Shared& shared, const Maps& maps, const Chain& chain) {
  Cursor<STAGES> ring;
  for_each_traversal(chain, [&](int matrix, const Traversal& traversal, const ProductArguments& product) {
    if (!traversal.reads_input()) wait_until_stores_land(), publish_global(), shared.landed.arrive();
    for (int slice = 0; slice < traversal.slices(); slice++, ring.advance()) {
      shared.done[ring.index].wait(ring.parity);
      for (int i = 0, along = traversal.offset(slice); traversal.applies && i < BOXES; i++) {
        shared.slices[ring.index][i].store(maps.of[product.d], matrix, TALL ? along : SIDE * i,
                                           TALL ? SIDE * i : along);
      }
      commit_stores();
      wait_until_stores_read();
      shared.empty[ring.index].arrive();
    }
  });
  wait_until_stores_land();
}

// Consumers

// Zeroes what lies past the matrix. It is zero already, unless an infinity has made it NaN.
DEVICE void clip(Fragment& d, int rows, int columns) {
  if (min(rows, columns) >= SIDE) return;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int left = columns - 2 * (lane() % 4) - 8 * (i / 2);
    const bool inside = int(thread_in_warpgroup()) / 32 * 16 + lane() / 4 + 8 * (i % 2) < rows;
    d[i] &= !inside || left < 1 ? 0u : left == 1 ? 0xffffu : ~0u;
  }
}

// Takes the rows from 64·ROW on, and of a symmetric result the ROW + 1 pieces up to the diagonal.
template <int ROW>
class Consumer {
 public:
  DEVICE Consumer(Shared& shared, const Chain& chain) : shared(shared), chain(chain) {}

  DEVICE void run(const Maps& maps) {
    for (int matrix = blockIdx.x; matrix < chain.batch; matrix += gridDim.x) {
      walk(
          chain, [&](const Traversal& traversal) { stream(traversal, matrix); },
          [&](const ProductArguments& product) { square(product); });
      if (chain.kept != NONE) keep(maps.of[chain.kept], matrix);
    }
  }

 private:
  Shared& shared;
  const Chain& chain;
  Cursor<STAGES> ring;

  DEVICE static void sync() { sync_group(0, 128 * BOXES); }

  DEVICE int side() const { return chain.products[0].rows; }

  DEVICE void stream(const Traversal& traversal, int matrix) {
    const bool normalises = chain.factors && traversal.reads_input();
    const float2 factor = normalises ? chain.factors[matrix] : float2{};
    float sums[ROW + 1][32] = {};
#pragma unroll 1
    for (int slice = 0; slice < traversal.slices(); slice++, ring.advance()) {
      Slice& x = shared.slices[ring.index];
      shared.full[ring.index].wait(ring.parity);
      if (normalises) normalise(x[ROW], factor);
      if (traversal.applies)
        apply(chain.products[traversal.product], x, traversal.length - traversal.offset(slice));
      if (traversal.adds_up) {
        multiply<TALL, TALL>(sums, x[ROW].start(), x[0].start());
        wait_for_sums(sums);
      }
      __syncwarp();
      if (lane() == 0) shared.done[ring.index].arrive();
    }
    if (traversal.adds_up) write(chain.products[traversal.product + traversal.applies], sums);
  }

  DEVICE static void normalise(Box& box, float2 factor) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint4& eight = reinterpret_cast<uint4*>(box.values)[128 * i + threadIdx.x % 128];
      eight = normalised(eight, factor);
    }
    publish_shared();
    sync();
  }

  // S·X in place. Of a tall X it is the transpose that is multiplied, read and written.
  DEVICE void apply(const ProductArguments& product, Slice& x, int length_left) {
    const Square& s = shared.squares[TALL ? product.b : product.a];
    float sums[1][32] = {};
#pragma unroll
    for (int k = 0; k < BOXES; k++) multiply<false, !TALL>(sums, s[k][ROW].start(), x[k].start());
    wait_for_sums(sums);
    Fragment d;
    product.c == NONE ? round_piece(d, product, sums[0]) : round_piece<TALL>(d, product, sums[0], x[ROW]);
    clip(d, side() - SIDE * ROW, length_left);
    sync();
    x[ROW].write<TALL>(d);
    publish_shared();
    sync();
  }

  DEVICE void square(const ProductArguments& product) {
    const Square &a = shared.squares[product.a], &b = shared.squares[product.b];
    float sums[ROW + 1][32] = {};
#pragma unroll
    for (int k = 0; k < BOXES; k++) multiply<false, false>(sums, a[k][ROW].start(), b[k][0].start());
    wait_for_sums(sums);
    write(product, sums);
  }

  // A result never takes the place of one of its own operands.
  DEVICE void write(const ProductArguments& product, const float (&sums)[ROW + 1][32]) {
#pragma unroll
    for (int i = 0; i <= ROW; i++) {
      Fragment d;
      product.c == NONE ? round_piece(d, product, sums[i])
                        : round_piece(d, product, sums[i], shared.squares[product.c][i][ROW]);
      clip(d, side() - SIDE * ROW, side() - SIDE * i);
      const auto write_to = [&](Square& square, float shift) {
        if (i == ROW) return square[i][i].write_symmetric(d, shift, side() - SIDE * ROW);
        square[i][ROW].write<false>(d);
        square[ROW][i].write<true>(d);
      };
      write_to(shared.squares[product.d], -0.0f);
      if (product.shifted != NONE) write_to(shared.squares[product.shifted], product.shift);
    }
    publish_shared();
    sync();
  }

  // A chain is cut short at a symmetric product only to look at its result.
  DEVICE void keep(const TensorMap& map, int matrix) {
    if (threadIdx.x % 128 == 0) {
      const Square& d = shared.squares[chain.products[chain.count - 1].d];
      for (int i = 0; i < BOXES; i++) d[i][ROW].store(map, matrix, SIDE * ROW, SIDE * i);
      commit_stores();
      wait_until_stores_land();
    }
    sync();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    resident(const __grid_constant__ Maps maps, const __grid_constant__ Chain chain) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; i++)
      shared.full[i].init(1), shared.done[i].init(4 * BOXES), shared.empty[i].init(1);
    shared.landed.init(1);
    publish_shared();
  }
  __syncthreads();
  follow_previous_kernel();

  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == BOXES) {
    const bool loads = uniform(threadIdx.x % 128 < 32);
    if (is_elected()) loads ? load(shared, maps, chain) : store(shared, maps, chain);
  } else if (BOXES == 1 || warpgroup == 0) {
    Consumer<0>(shared, chain).run(maps);
  } else {
    Consumer<BOXES - 1>(shared, chain).run(maps);
  }
}
