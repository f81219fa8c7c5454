// Hopper's barriers and fences.
#pragma once
#include "common.cuh"

struct Barrier {
  u64 state;

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // On the same barrier in a block of this cluster.
  DEVICE void arrive_in(u32 block) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }

  // Arrives, and keeps the phase open until the copy engine has delivered this many bytes.
  DEVICE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

  // Also sees what another block of the cluster wrote before it arrived.
  DEVICE void wait_for_cluster(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: "
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1; "
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

  // Whether a wait would return at once.
  DEVICE bool has_passed(u32 parity) {
    u32 passed;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; "
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return passed;
  }
};

// A place in a ring of barriers. Every role visits every stage, in the same order.
template <int LENGTH>
struct Cursor {
  int index = 0;
  u32 parity = 0;

  DEVICE int previous() const { return (index ? index : LENGTH) - 1; }

  DEVICE void advance() {
    if (++index == LENGTH) index = 0, parity ^= 1;
  }
};

// True in one lane of a whole warp, always the same. Where the compiler knows that only one lane is
// active, it starts each of the copy engine's jobs with far fewer instructions.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE bool all_in_warpgroup(int warpgroup, bool vote) {
  u32 all;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; bar.red.and.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(all)
               : "r"(warpgroup + 1), "r"(u32(vote))
               : "memory");
  return all;
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Orders this thread's accesses to shared memory with those of the copy engine and the tensor cores.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory.
DEVICE void publish_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
