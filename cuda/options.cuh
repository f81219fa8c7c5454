// What a tensor's options add to its step: clipping, cautious decay and stochastic rounding.
#pragma once
#include "bindings.cuh"

// One for each tensor. Kernels that need them take the list as their last parameter.
struct StepOptions {
  u64 rounding_key;
  u64 origin;   // Where the rank's block starts in the whole tensor.
  u32 strides;  // Of the block within the whole tensor, as `View::strides`.
  float gradient_factor;
  u32 cautious, stochastic;
  float stage[2];  // Of a stage's choosing.

  // Whether cautious decay leaves this weight alone, as the update moves it away from zero.
  DEVICE bool spares(float w, float u) const { return cautious && u * w < 0.0f; }
};
ASSERT_LAYOUT(StepOptions);

enum Stream : u32 { WEIGHT_BITS, MOMENTUM_BITS };

// Sixteen bits for each element of a quad of the whole tensor, by SplitMix64.
DEVICE u64 random_bits(u64 key, Stream stream, u64 quad) {
  u64 z = (key + 2 * quad + stream + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// One of the two bf16 values around this one, and the nearer the likelier. It is element i of its quad.
DEVICE float round_stochastically(float value, u64 bits, u32 i) {
  const u32 rounded = (__float_as_uint(value) + u16(bits >> 16 * i)) & 0xffff0000;
  return value == value ? __uint_as_float(rounded) : value;
}
