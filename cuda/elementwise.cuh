// Loads and stores for the elementwise kernels. A thread block takes one block of an item, and each
// thread one lane of it.
#pragma once
#include "bindings.cuh"

constexpr u32 THREADS = LANES;
constexpr u32 PER_THREAD = 4 * QUADS;
static_assert(BLOCK == THREADS * PER_THREAD);

// For the second argument of __launch_bounds__, the blocks that a multiprocessor must hold at once.
// Code for Blackwell needs more registers, and would spill at the usual number.
#define ONE_FEWER_ON_BLACKWELL(blocks) (__CUDA_ARCH__ < 1000 ? blocks : blocks - 1)

using Values = float[PER_THREAD];

#define EACH_VALUE(i) _Pragma("unroll") for (u32 i = 0; i < PER_THREAD; i++)
#define EACH_QUAD(q) _Pragma("unroll") for (u32 q = 0; q < QUADS; q++)

DEVICE u64 strided_offset(const Strides* strides, u64 index) {
  u64 offset = 0;
#pragma unroll 1
  for (u32 axis = 0; axis < MAX_AXES && index != 0; axis++) {
    offset += index % strides->sizes[axis] * strides->steps[axis];
    index /= strides->sizes[axis];
  }
  return offset;
}

// Of a place that has no gaps, in a slot that has no strides.
template <class T>
DEVICE T* as_array(const BindingPointers& bindings, PlaceRef place) {
  return reinterpret_cast<T*>(bindings.views[place.slot].address) + place.start;
}

// Where this thread's value i is in the item.
DEVICE u32 index_of_value(BlockRange extent, u32 i) {
  return (blockIdx.x - extent.first_block) * BLOCK + 4 * threadIdx.x + i / 4 * 4 * THREADS + i % 4;
}

// Loops over single elements would take too many registers if they were unrolled, and a run-time
// index would put the values in local memory. So they move the values along instead.
template <class T, u32 N>
DEVICE void shift_in(T (&values)[N], T last) {
  EACH(i, N) values[i] = i + 1 < N ? values[(i + 1) % N] : last;
}

// This thread's share of one place. Elements past the item's end load as zero and are not stored.
class Elements {
 public:
  DEVICE Elements(const BindingPointers& bindings, BlockRange extent, PlaceRef place)
      : view(bindings.views[place.slot]),
        strides(view.strides ? bindings.strides + (view.strides - 1) : nullptr),
        place(place),
        first(index_of_value(extent, 0)),
        count(extent.count) {}

  DEVICE Elements(const BindingPointers& bindings, BlockRange extent, SpanRef span, Role role)
      : Elements(bindings, extent, span.place(role)) {}

  DEVICE void load(Values& values) const {
    view.dtype == F32 ? read<float, float4>(values) : load_halves(values);
  }

  // For a place that is known to have a 16-bit type.
  DEVICE void load_halves(Values& values) const {
    alignas(8) u16 bits[PER_THREAD];
    read<u16, uint2>(bits);
    EACH_VALUE(i) values[i] = widen(view.dtype, bits[i]);
  }

  // Gives each value in turn, with fewer registers than `load` takes.
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    if (view.dtype == F32 && in_quads<float>()) {
      Values values;
      read_quads<float, float4>(values);
      EACH_VALUE(i) visit(values[i]);
      return;
    }
    if (view.dtype != F32 && in_quads<u16>()) {
      alignas(8) u16 bits[PER_THREAD];
      read_quads<u16, uint2>(bits);
      EACH_VALUE(i) visit(widen(view.dtype, bits[i]));
      return;
    }
#pragma unroll 1
    for (u32 i = 0; i < PER_THREAD && index(i / 4) + i % 4 < count; i++) {
      visit(at(index(i / 4) + i % 4));
    }
  }

  // Rounds to the place's type.
  DEVICE void store(const Values& values) const {
    if (view.dtype == F32) {
      write<float, float4>(values);
    } else {
      alignas(8) u16 bits[PER_THREAD];
      EACH_VALUE(i) bits[i] = narrow(view.dtype, values[i]);
      write<u16, uint2>(bits);
    }
  }

  DEVICE Type dtype() const { return view.dtype; }

  // Any one element of the place.
  DEVICE float at(u32 index) const {
    return view.dtype == F32 ? element<float>(index) : widen(view.dtype, element<u16>(index));
  }

  // The place as a plain array, or null if it has strides or gaps.
  template <class T>
  DEVICE const T* array() const {
    return strides || place.columns != place.stride ? nullptr : start<T>() + place.start;
  }

  // Any one element of a place in the workspace, whose slots are always contiguous.
  template <class T>
  DEVICE T& workspace(u32 index) const {
    return start<T>()[offset(index)];
  }

 private:
  const View view;
  const Strides* const strides;
  const PlaceRef place;
  const u32 first, count;

  // Of a quad's first element, in the item.
  DEVICE u32 index(u32 quad) const { return first + quad * 4 * THREADS; }

  // From the start of the slot, were it contiguous. Matrices are limited so that 32 bits suffice.
  DEVICE u64 offset(u32 index) const {
    const u32 gap = place.stride - place.columns;
    return place.start + (index + (gap ? index / place.columns * gap : 0));
  }

  // Saying that the address is global saves every access a test for shared memory.
  template <class T>
  DEVICE T* start() const {
    return static_cast<T*>(__cvta_global_to_generic(u64(view.address)));
  }

  template <class T>
  DEVICE T& element(u32 index) const {
    return start<T>()[strides ? strided_offset(strides, offset(index)) : offset(index)];
  }

  // Whether each quad is whole, adjacent in memory and aligned.
  template <class T>
  DEVICE bool in_quads() const {
    const u32 rows = place.columns == place.stride ? 0 : place.columns | place.stride;
    return !strides && ((u64(view.address) / sizeof(T) + place.start) | count | rows) % 4 == 0;
  }

  template <class T, class Quad>
  DEVICE void read_quads(T (&values)[PER_THREAD]) const {
    EACH_QUAD(q) {
      Quad quad = {};
      if (index(q) < count) quad = *reinterpret_cast<const Quad*>(start<T>() + offset(index(q)));
      memcpy(values + 4 * q, &quad, sizeof quad);
    }
  }

  template <class T, class Quad>
  DEVICE void read(T (&values)[PER_THREAD]) const {
    if (in_quads<T>()) return read_quads<T, Quad>(values);
    EACH_VALUE(i) values[i] = 0;
#pragma unroll 1
    for (u32 q = 0; q < QUADS; q++) {
#pragma unroll
      for (u32 i = 0; i < 4; i++) shift_in(values, index(q) + i < count ? element<T>(index(q) + i) : T(0));
    }
  }

  template <class T, class Quad>
  DEVICE void write(const T (&values)[PER_THREAD]) const {
    if (in_quads<T>()) {
      EACH_QUAD(q) {
        Quad quad;
        memcpy(&quad, values + 4 * q, sizeof quad);
        if (index(q) < count) *reinterpret_cast<Quad*>(start<T>() + offset(index(q))) = quad;
      }
      return;
    }
    T left[PER_THREAD];
    EACH_VALUE(i) left[i] = values[i];
#pragma unroll 1
    for (u32 q = 0; q < QUADS; q++) {
#pragma unroll
      for (u32 i = 0; i < 4; i++, shift_in(left, T(0))) {
        if (index(q) + i < count) element<T>(index(q) + i) = left[0];
      }
    }
  }
};

// Every NaN that a kernel stores is the same one, whatever type it came from.
DEVICE float canonical(float value) { return value == value ? value : __uint_as_float(0x7fffffff); }

// A weight, read from its master copy if it has one, and written to both.
class Weights {
 public:
  DEVICE Weights(const BindingPointers& bindings, BlockRange extent, SpanRef span)
      : bindings(bindings),
        extent(extent),
        span(span),
        has_master(bindings.views[span.place(MASTER).slot].address != nullptr),
        precise(bindings, extent, has_master ? span.place(MASTER) : span.place(WEIGHT)) {}

  // With `follow_weights`, a weight that is no longer its master copy rounded has been written by
  // someone else, and takes that copy's place.
  DEVICE void load(Values& values) const {
    precise.load(values);
    if (!has_master || !bindings.scalars[span.tensor].follow_weights) return;
    Values weights;
    Elements(bindings, extent, span, WEIGHT).load_halves(weights);
    EACH_VALUE(i) values[i] = round_to(BF16, values[i]) == weights[i] ? values[i] : weights[i];
  }

  // Of the values that the next step reads.
  DEVICE Type dtype() const { return precise.dtype(); }

  DEVICE void store(const Values& values) const {
    precise.store(values);
    if (has_master) Elements(bindings, extent, span, WEIGHT).store(values);
  }

 private:
  const BindingPointers& bindings;
  const BlockRange extent;
  const SpanRef span;
  const bool has_master;
  const Elements precise;
};
