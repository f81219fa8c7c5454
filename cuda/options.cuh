// What a tensor's options add to its step: clipping, cautious decay and stochastic rounding.
#pragma once
#include "bindings.cuh"

// One for each tensor. Kernels that need them take the list as their last parameter.
struct StepOptions {
  u64 rounding_key;
  u64 origin;             // Where the rank's block starts in the whole tensor.
  u32 strides;            // Of the block within the whole tensor, as `View::strides`.
  float gradient_factor;  // Negative if the step is skipped.
  u32 cautious, stochastic;
  float stage[2];  // Of a stage's choosing.

  // A host that does not wait for the guard launches every step. A kernel that changes weights or
  // state must then do nothing.
  DEVICE bool is_skipped() const { return gradient_factor < 0.0f; }

  // Whether cautious decay leaves this weight alone, as the update moves it away from zero.
  DEVICE bool spares(float w, float u) const { return cautious && u * w < 0.0f; }
};
ASSERT_LAYOUT(StepOptions);

enum Stream : u32 { WEIGHT_BITS, MOMENTUM_BITS };

// Sixteen bits for each element of a quad of the whole tensor: a Weyl sequence through Lea's mixer.
class RandomBits {
 public:
  DEVICE RandomBits(u64 key, Stream stream, u64 quad) : state((key + 2 * quad + stream + 1) * GOLDEN) {}

  // Of the quad that is this many further on.
  DEVICE u64 at(u32 quads) const {
    return fold(times_mixer(fold(times_mixer(fold(state + 2 * GOLDEN * quads)))));
  }

  DEVICE void advance(u32 quads) { state += 2 * GOLDEN * quads; }

 private:
  static constexpr u64 GOLDEN = 0x9e3779b97f4a7c15, MIXER = 0xdaba0b6eb09322e3;
  u64 state;

  DEVICE static u64 fold(u64 z) { return z ^ z >> 32; }

  // In three instructions. The compiler's own product of 64 bits takes four.
  DEVICE static u64 times_mixer(u64 z) {
    asm("{ .reg .u32 a, b, low, high;"
        "mov.b64 {a, b}, %0;"
        "mul.wide.u32 %0, a, %1;"
        "mov.b64 {low, high}, %0;"
        "mad.lo.u32 high, a, %2, high;"
        "mad.lo.u32 high, b, %1, high;"
        "mov.b64 %0, {low, high}; }"
        : "+l"(z)
        : "n"(u32(MIXER)), "n"(u32(MIXER >> 32)));
    return z;
  }
};

// The high half is one of the two bf16 values around element i of a quad, and the nearer the likelier.
// The value must come from arithmetic, whose only NaN is the largest int. Then `max` keeps that one.
DEVICE u32 add_random_bits(float value, u64 bits, u32 i) {
  return max(int(__float_as_uint(value) + u16(bits >> 16 * i)), __float_as_int(value));
}
