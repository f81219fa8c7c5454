// A chain as the kernels see it that keep a matrix's symmetric products in shared memory.
//
// X streams through in traversals. A traversal does all that can be done to a slice of X while it is there:
// it normalises it, replaces it by that of S·X, and adds it to the next X·Xᵀ. So five Gram steps read X three
// times. In such a chain, a symmetric operand's index is one of four squares, and X's a buffer.
#pragma once
#include "chain.cuh"

// The first product is a traversal, and so is each S·X, together with the X·Xᵀ that follows it.
struct Traversal {
  int number, product;
  bool applies, adds_up;
  int length;  // Of the long side.

  // The first two read the X that the chain was given. Later ones read what the one before stored.
  DEVICE bool reads_input() const { return number < 2; }

  DEVICE int slices(int width = SIDE) const { return (length + width - 1) / width; }

  // A sum must go forwards. Otherwise backwards finds more of the last traversal's X still in L2.
  DEVICE int offset(int slice) const { return SIDE * (adds_up ? slice : slices() - 1 - slice); }
};

template <class OnTraversal, class OnSquare>
DEVICE void walk(const Chain& chain, OnTraversal on_traversal, OnSquare on_square) {
  for (int i = 0, number = 0; i < chain.count; i++) {
    const bool applies = !chain.products[i].is_symmetric();
    if (i == 0 || applies) {
      on_traversal(Traversal{number++, i, applies, !applies || i + 1 < chain.count, chain.products[0].depth});
    } else if (chain.products[i].form == SQUARE) {
      on_square(chain.products[i]);
    }
  }
}

// As normalise.cu does, to eight values of d.
DEVICE uint4 normalised(uint4 d, float2 factor) {
  const auto scaled = [&](u32 pair) {
    const float2 d = widen_pair(BF16, pair);
    return narrow_pair(OPERAND, d.x * factor.x * factor.y, d.y * factor.x * factor.y);
  };
  return {scaled(d.x), scaled(d.y), scaled(d.z), scaled(d.w)};
}
