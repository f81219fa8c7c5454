// Where a thread's elements are in the whole tensor, of which a rank may have only a block.
#pragma once
#include "elementwise.cuh"
#include "options.cuh"

class Positions {
 public:
  DEVICE Positions(const BindingPointers& bindings, BlockRange extent, SpanRef span,
                   const StepOptions& options)
      : options(options),
        strides(options.strides ? bindings.strides + (options.strides - 1) : nullptr),
        first(span.start + index_of_value(extent, 0)) {}

  // Of the thread's value i.
  DEVICE u64 operator[](u32 i) const {
    const u64 local = first + i / 4 * 4 * THREADS + i % 4;
    return options.origin + (strides ? strided_offset(strides, local) : local);
  }

  // For values that are about to be stored as this type. Storing them then changes nothing more.
  DEVICE void round_if_stochastic(Values& values, Type type, Stream stream) const {
    if (!options.stochastic || type != BF16) return;
    u64 bits[QUADS] = {};
    if (!strides && (options.origin + first) % 4 == 0) {
      const RandomBits random(options.rounding_key, stream, (options.origin + first) / 4);
      EACH_QUAD(q) bits[q] = random.at(q * THREADS);
    } else {
#pragma unroll 1
      for (u32 q = 0; q < QUADS; q++) shift_in(bits, bits_of_quad(q, stream));
    }
    EACH_VALUE(i) values[i] = __uint_as_float(add_random_bits(values[i], bits[i / 4], i % 4) & 0xffff0000);
  }

 private:
  const StepOptions& options;
  const Strides* const strides;
  const u64 first;

  DEVICE u64 bits_of_quad(u32 q, Stream stream) const {
    // A thread's quad is usually one of the whole tensor too.
    const u64 start = (*this)[4 * q];
    if (start % 4 == 0 && (!strides || (*this)[4 * q + 3] == start + 3))
      return RandomBits(options.rounding_key, stream, start / 4).at(0);
    u64 bits = 0;
#pragma unroll 1
    for (u32 i = 0; i < 4; i++) {
      const u64 at = (*this)[4 * q + i];
      bits |= (RandomBits(options.rounding_key, stream, at / 4).at(0) >> at % 4 * 16 & 0xffff) << 16 * i;
    }
    return bits;
  }
};
