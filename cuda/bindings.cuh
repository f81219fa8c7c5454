// How a pass over memory finds its elements. src/op/elementwise.rs has the same structs.
//
// A pass takes a list of items, each a run of elements that is cut into blocks. Items name slots; the
// bindings turn slots into addresses, anew at each step.
#pragma once
#include "common.cuh"

constexpr u32 BLOCK = 4096;
constexpr u32 LANES = 256;  // The parts of a block whose squares are added apart.
constexpr u32 QUADS = 4;    // Runs of four elements that a lane takes, LANES runs apart.
constexpr u32 MAX_AXES = 8;
constexpr u64 NOWHERE = ~0ull;

// Bindings

// Each tensor has a slot for each of these. Its rule says what the two for state hold.
enum Role : u32 { WEIGHT, GRADIENT, MASTER, FIRST_STATE, SECOND_STATE, ROLES };
constexpr u32 WORKSPACE_SLOTS = 9;  // Each arena seen as each type, ahead of the tensors' slots.

struct View {
  char* address;  // Null if the slot is empty.
  Type dtype;
  u32 strides;  // 0 if contiguous, else one more than an index into `BindingPointers::strides`.
};
ASSERT_LAYOUT(View);

struct Strides {  // Innermost axis first. Unused axes have size 1.
  u64 sizes[MAX_AXES], steps[MAX_AXES];
};
ASSERT_LAYOUT(Strides);

struct StepScalars {
  double lr;
  float decay, guard_limit;
  u32 rule[7];  // A struct of the rule's choosing.
  u32 follow_weights;

  template <class T>
  DEVICE T rule_as() const {
    return *reinterpret_cast<const T*>(rule);
  }
};
ASSERT_LAYOUT(StepScalars);

struct BindingPointers {
  const View* views;
  const StepScalars* scalars;  // One for each tensor.
  const float* clip_factors;
  const Strides* strides;

  template <class T>
  DEVICE T* scratch(u64 offset_bytes) const {
    return reinterpret_cast<T*>(views[0].address + offset_bytes);
  }
};
ASSERT_LAYOUT(BindingPointers);

// Items

struct BlockRange {  // The first member of every item.
  u32 first_block, count;
};
ASSERT_LAYOUT(BlockRange);

struct PlaceRef {  // Rows of `columns` elements, `stride` apart. Equal values mean no gaps.
  u64 start, slot;
  u32 columns, stride;
};
ASSERT_LAYOUT(PlaceRef);

struct StateRef {  // In the tensor's own slot, or if it is offloaded, in the staging arena.
  u64 start, slot;
};
ASSERT_LAYOUT(StateRef);

struct SpanRef {  // The same elements of a tensor's weight, gradient and state.
  u64 start, tensor;
  StateRef master, state[ROLES - FIRST_STATE];

  DEVICE PlaceRef place(Role role) const {
    if (role < MASTER) return {start, WORKSPACE_SLOTS + tensor * ROLES + role, 1, 1};
    const StateRef own = role == MASTER ? master : state[role - FIRST_STATE];
    return {own.start, own.slot, 1, 1};
  }
};
ASSERT_LAYOUT(SpanRef);

struct SpanItem {  // The item of a kernel that needs nothing but a span.
  BlockRange extent;
  SpanRef span;
};
ASSERT_LAYOUT(SpanItem);

template <class Item>
struct Items {
  BindingPointers bindings;
  const Item* items;
  u64 item_count;

  DEVICE u32 item_index() const {
    // Items are often of one size, and then this guess saves the search.
    const u32 guess = min(blockIdx.x / max(gridDim.x / u32(item_count), 1u), u32(item_count) - 1);
    const BlockRange there = items[guess].extent;
    if (blockIdx.x - there.first_block < (there.count + BLOCK - 1) / BLOCK) return guess;

    u32 low = 0, high = item_count;
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      (items[middle].extent.first_block <= blockIdx.x ? low : high) = middle;
    }
    return low;
  }
};
using ItemList = Items<BlockRange>;  // The type of the items makes no difference to the layout.
ASSERT_LAYOUT(ItemList);
