// The passes over memory that run beside a chain of products, for other batches than the chain's own:
// the update of the batch before it, and the momentum, norm and normalisation of the one after.
//
// Each pass gives the bits of the kernel of its name. Here a lone warp does a thread block's work, with
// few registers and no shared memory. Warps draw tickets, as blocks do for tiles (tickets.cuh), and a
// pass starts when the one before it is finished.
//
// The host sends only matrices that are whole blocks of aligned elements with no gaps, in f32 or bf16,
// and in a rank's block that is one run of the whole tensor.
#pragma once
#include "bindings.cuh"
#include "box.cuh"
#include "norm.cuh"
#include "options.cuh"

struct PassMatrix {
  u64 tensor, start;
  double scale;  // Of its update.
};
ASSERT_LAYOUT(PassMatrix);

struct PassBatch {
  const PassMatrix* matrices;
  u16* x;             // Their U, or their d and then X, one matrix after another.
  u32 count, blocks;  // Matrices, and the blocks of each.
};
ASSERT_LAYOUT(PassBatch);

struct Passes {
  BindingPointers bindings;
  PassBatch previous, next;
  double* sums;
  float2* factors;
  double eps;
  u32* counters;  // Tickets drawn, tickets finished and warps finished. Zero between launches.
};
ASSERT_LAYOUT(Passes);

struct MomentumScalars {
  float mu, gain;
  u32 nesterov;
};
ASSERT_LAYOUT(MomentumScalars);

// Four elements as they lie in memory. They are streamed, to leave L2 to the products.
template <Type TYPE>
struct Quad {
  uint2 bits;

  DEVICE static Quad of(float a, float b, float c, float d) {
    return {{narrow_pair(TYPE, a, b), narrow_pair(TYPE, c, d)}};
  }

  DEVICE float operator[](u32 i) const { return widen(TYPE, (i < 2 ? bits.x : bits.y) >> i % 2 * 16); }
};

template <>
struct Quad<F32> {
  float4 bits;

  DEVICE static Quad of(float a, float b, float c, float d) { return {{a, b, c, d}}; }

  DEVICE float operator[](u32 i) const {
    return i == 0 ? bits.x : i == 1 ? bits.y : i == 2 ? bits.z : bits.w;
  }
};

// A thread's quad of each 32, from some element of a buffer on.
template <Type TYPE>
struct Quads {
  Quad<TYPE>* own;

  DEVICE Quads(void* buffer, u64 element) : own(static_cast<Quad<TYPE>*>(buffer) + element / 4 + lane()) {}

  DEVICE Quad<TYPE> load(u32 offset) const { return {__ldcs(&own[offset].bits)}; }

  DEVICE void store(u32 offset, const float (&values)[4]) const {
    __stcs(&own[offset].bits, Quad<TYPE>::of(values[0], values[1], values[2], values[3]).bits);
  }

  // For bf16 alone.
  DEVICE void store_stochastically(u32 offset, const float (&values)[4], u64 bits) const {
    u32 sums[4];
    EACH(i, 4) sums[i] = add_random_bits(values[i], bits, i);
    const uint2 high_halves = {__byte_perm(sums[0], sums[1], 0x7632), __byte_perm(sums[2], sums[3], 0x7632)};
    __stcs(reinterpret_cast<uint2*>(own + offset), high_halves);
  }

  DEVICE void advance(u32 quads) { own += quads; }
};

#define EACH_GROUP(group) _Pragma("unroll 1") for (u32 group = 0; group < LANES / 32; group++)

// tree_sum.cuh's order, for a warp that adds up one group of 32 lanes after another.
class WarpTreeSum {
 public:
  DEVICE void add_group(u32 group, double lane_sum) {
    const double sum = add_neighbours(lane_sum, 32);
    if (lane() == group) kept = sum;
  }

  // Lane 0 gets it.
  DEVICE double total() const { return add_neighbours(kept, LANES / 32); }

 private:
  double kept = 0.0;
};

DEVICE double add_square(double sum, float d) { return fma(double(d), double(d), sum); }

class PassRunner {
 public:
  // `update_factors` is null, or has Hyperball's keep and rate for each matrix of the previous batch.
  DEVICE PassRunner(const Passes& passes, const StepOptions* options, const float2* update_factors)
      : passes(passes), options(options), update_factors(update_factors) {}

  // Every warp of the grid calls this once, and returns when no ticket is left.
  DEVICE void run() {
    const PassBatch &previous = passes.previous, &next = passes.next;
    __syncwarp();
    follow_previous_kernel();
    ticket = uniform(lane() == 0 ? draw() : 0);
    for_each_block<1>(previous, [&](u32 matrix, u32 block) { update(matrix, block); });
    for_each_block<1>(next, [&](u32 matrix, u32 block) { momentum(matrix, block); });
    for_each_ticket(next.count, [&](u32 matrix) { norm(matrix); });
    for_each_block<4>(next, [&](u32 matrix, u32 block) { normalise(matrix, block); });
    leave();
  }

 private:
  enum Counter { DRAWN, FINISHED, LEFT };

  const Passes& passes;
  const StepOptions* const options;
  const float2* const update_factors;
  u32 ticket, end = 0;

  // For lane 0. Were the address plainly the same in all lanes, the compiler would merge their atomics,
  // and wait for the result at once.
  DEVICE u32 draw() const { return atomicAdd(passes.counters + DRAWN + lane(), 1); }

  template <class Work>
  DEVICE void for_each_ticket(u32 tickets, Work work) {
    const u32 first = end;
    end += tickets;
    if (ticket >= end) return;
    while (load_counter(passes.counters + FINISHED) < first) __nanosleep(500);
    // One register does for two: lane 0 has the next ticket, and the others count the finished ones.
    u32 tally = 0;
    while (ticket < end) {
      tally = lane() == 0 ? draw() : tally + 1;
      work(ticket - first);
      ticket = uniform(tally);
    }
    __syncwarp();
    if (lane() == 1) add_to_counter(passes.counters + FINISHED, tally);
  }

  // A pass that moves few bytes takes several blocks to a ticket.
  template <u32 BLOCKS, class Work>
  DEVICE void for_each_block(const PassBatch& batch, Work work) {
    const u32 tickets = (batch.blocks + BLOCKS - 1) / BLOCKS;
    for_each_ticket(batch.count * tickets, [&](u32 index) {
      const u32 matrix = index / tickets;
      u32 block = index % tickets * BLOCKS;
      do work(matrix, block);
      while (BLOCKS > 1 && ++block % BLOCKS && block < batch.blocks);
    });
  }

  DEVICE void leave() const {
    if (lane() != 1) return;
    u32 blocks;  // Read here, or the compiler would keep it in a register from the kernel's start.
    asm volatile("mov.u32 %0, %%nctaid.x;" : "=r"(blocks));
    __threadfence();
    if (atomicAdd(passes.counters + LEFT, 1) + 1 < blocks * (THREADS / 32)) return;
    __threadfence();
    for (u32 i = DRAWN; i <= LEFT; i++) passes.counters[i] = 0;
  }

  DEVICE View view(const PassMatrix& matrix, Role role) const {
    return passes.bindings.views[WORKSPACE_SLOTS + matrix.tensor * ROLES + role];
  }

  template <Type TYPE>
  DEVICE Quads<TYPE> in_tensor(const PassMatrix& matrix, Role role, u32 block) const {
    return {view(matrix, role).address, matrix.start + u64(block) * BLOCK};
  }

  template <Type TYPE>
  DEVICE static Quads<TYPE> in_scratch(const PassBatch& batch, u32 matrix, u32 block) {
    return {batch.x, u64(matrix * batch.blocks + block) * BLOCK};
  }

  // From this lane's first quad of the block on.
  DEVICE RandomBits random_bits(const PassMatrix& matrix, Stream stream, u32 block) const {
    const StepOptions& own = options[matrix.tensor];
    return {own.rounding_key, stream, (own.origin + matrix.start + u64(block) * BLOCK) / 4 + lane()};
  }

  DEVICE void update(u32 matrix, u32 block) const {
    const PassMatrix& own = passes.previous.matrices[matrix];
    if (options[own.tensor].is_skipped()) return;
    if (view(own, MASTER).address) return update<F32, true>(own, matrix, block);
    if (view(own, WEIGHT).dtype == F32) return update<F32, false>(own, matrix, block);
    if (options[own.tensor].stochastic) return update<BF16, false, true>(own, matrix, block);
    update<BF16, false>(own, matrix, block);
  }

  // With no branch on the rounding, a warp draws its random bits while it waits for its loads.
  template <Type PRECISE, bool HAS_MASTER, bool IS_STOCHASTIC = false>
  DEVICE void update(const PassMatrix& own, u32 matrix, u32 block) const {
    const StepScalars& scalars = passes.bindings.scalars[own.tensor];
    const auto [decay, rate] =
        update_factors ? update_factors[matrix] : float2{scalars.decay, float(scalars.lr * own.scale)};
    const bool follows = HAS_MASTER && scalars.follow_weights;
    const float spared = options[own.tensor].cautious ? 1.0f : decay;
    auto random = random_bits(own, WEIGHT_BITS, block);
    auto precise = in_tensor<PRECISE>(own, HAS_MASTER ? MASTER : WEIGHT, block);
    auto rounded = in_tensor<BF16>(own, WEIGHT, block);
    auto source = in_scratch<OPERAND>(passes.previous, matrix, block);
    EACH_GROUP(group) {
      Quad<PRECISE> w[QUADS];
      Quad<BF16> written[QUADS];
      Quad<OPERAND> u[QUADS];
      EACH(q, QUADS) w[q] = precise.load(32 * q), u[q] = source.load(32 * q);
      EACH(q, QUADS) written[q] = follows ? rounded.load(32 * q) : Quad<BF16>{};
      EACH(q, QUADS) {
        float result[4];
        EACH(i, 4) {
          const bool is_stale = follows && round_to(BF16, w[q][i]) != written[q][i];
          const float old = is_stale ? written[q][i] : w[q][i];
          result[i] = fmaf(-rate, u[q][i], old * (u[q][i] * old < 0.0f ? spared : decay));
        }
        IS_STOCHASTIC ? precise.store_stochastically(32 * q, result, random.at(32 * q))
                      : precise.store(32 * q, result);
        if (HAS_MASTER) rounded.store(32 * q, result);
      }
      precise.advance(32 * QUADS), rounded.advance(32 * QUADS), source.advance(32 * QUADS);
      random.advance(32 * QUADS);
    }
  }

  DEVICE void momentum(u32 matrix, u32 block) const {
    const PassMatrix& own = passes.next.matrices[matrix];
    if (options[own.tensor].is_skipped()) return;
    view(own, GRADIENT).dtype == F32 ? momentum_from<F32>(own, matrix, block)
                                     : momentum_from<BF16>(own, matrix, block);
  }

  template <Type GRADIENT_TYPE>
  DEVICE void momentum_from(const PassMatrix& own, u32 matrix, u32 block) const {
    if (view(own, FIRST_STATE).dtype == F32) return momentum<GRADIENT_TYPE, F32>(own, matrix, block);
    if (options[own.tensor].stochastic) return momentum<GRADIENT_TYPE, BF16, true>(own, matrix, block);
    momentum<GRADIENT_TYPE, BF16>(own, matrix, block);
  }

  template <Type GRADIENT_TYPE, Type STATE_TYPE, bool IS_STOCHASTIC = false>
  DEVICE void momentum(const PassMatrix& own, u32 matrix, u32 block) const {
    const auto [mu, gain, nesterov] = passes.bindings.scalars[own.tensor].rule_as<MomentumScalars>();
    const float factor = options[own.tensor].gradient_factor;
    auto random = random_bits(own, MOMENTUM_BITS, block);
    auto gradient = in_tensor<GRADIENT_TYPE>(own, GRADIENT, block);
    auto state = in_tensor<STATE_TYPE>(own, FIRST_STATE, block);
    auto direction = in_scratch<BF16>(passes.next, matrix, block);
    WarpTreeSum squares;
    EACH_GROUP(group) {
      Quad<GRADIENT_TYPE> g[QUADS];
      Quad<STATE_TYPE> old[QUADS];
      EACH(q, QUADS) g[q] = gradient.load(q * LANES), old[q] = state.load(q * LANES);
      double sum = 0.0;
      EACH(q, QUADS) {
        float m[4], d[4];
        EACH(i, 4) {
          const float taken = gain * (g[q][i] * factor);
          m[i] = fmaf(mu, old[q][i], taken);
          d[i] = nesterov ? fmaf(mu, m[i], taken) : m[i];
        }
        direction.store(q * LANES, d);
        EACH(i, 4) sum = add_square(sum, Quad<BF16>::of(d[0], d[1], d[2], d[3])[i]);
        IS_STOCHASTIC ? state.store_stochastically(q * LANES, m, random.at(q * LANES))
                      : state.store(q * LANES, m);
      }
      squares.add_group(group, sum);
      gradient.advance(32), state.advance(32), direction.advance(32), random.advance(32);
    }
    const double sum = squares.total();
    if (lane() == 0) passes.sums[matrix * passes.next.blocks + block] = sum;
  }

  DEVICE void norm(u32 matrix) const {
    const u32 blocks = passes.next.blocks;
    WarpTreeSum squares;
    EACH_GROUP(group) {
      double sum = 0.0;
#pragma unroll 8
      for (u32 block = 32 * group + lane(); block < blocks; block += LANES)
        sum += passes.sums[matrix * blocks + block];
      squares.add_group(group, sum);
    }
    const float2 factors = factors_of_norm(squares.total(), passes.eps);
    if (lane() == 0) passes.factors[matrix] = factors;
  }

  DEVICE void normalise(u32 matrix, u32 block) const {
    constexpr u32 AT_ONCE = 16;
    const float2 factor = passes.factors[matrix];
    auto source = in_scratch<BF16>(passes.next, matrix, block);
    auto target = in_scratch<OPERAND>(passes.next, matrix, block);
#pragma unroll 1
    for (u32 left = BLOCK / 4; left > 0; left -= 32 * AT_ONCE) {
      Quad<BF16> d[AT_ONCE];
      EACH(q, AT_ONCE) d[q] = source.load(32 * q);
      EACH(q, AT_ONCE) {
        float x[4];
        EACH(i, 4) x[i] = d[q][i] * factor.x * factor.y;
        target.store(32 * q, x);
      }
      source.advance(32 * AT_ONCE), target.advance(32 * AT_ONCE);
    }
  }
};
