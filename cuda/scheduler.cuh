// Hands the tiles of a chain to the blocks of product.cu.
#pragma once
#include "box.cuh"
#include "tickets.cuh"

// Each consumer of a cluster reports its own part of a tile.
constexpr u32 PARTS = CLUSTER * CONSUMERS;

// A job is posted even if its operands are not written yet, so that the block is ready when they are.
struct PostedJob : Job {
  bool is_early;
};

// Holds one job. Readers are the loader and each consumer warp, in every block of the cluster.
struct Mailbox {
  PostedJob job;
  Barrier posted, taken;

  DEVICE void init() { posted.init(1), taken.init(CLUSTER * (1 + 4 * CONSUMERS)); }

  // For a whole warp.
  DEVICE PostedJob read(u32 parity) {
    CLUSTER == 1 ? posted.wait(parity) : posted.wait_for_cluster(parity);
    const Tile tile = {uniform(job.tile.row), uniform(job.tile.column)};
    return {{uniform(job.product), uniform(job.matrix), tile}, bool(uniform(job.is_early))};
  }

  DEVICE void release() { CLUSTER == 1 ? taken.arrive() : taken.arrive_in(0); }

  DEVICE void post(const PostedJob& next) {
    job = next;
    if (CLUSTER == 1) return posted.arrive();
    static_cast<Mailbox*>(__cluster_map_shared_rank(this, 1))->job = next;
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
    posted.arrive(), posted.arrive_in(1);
  }
};

// Each consumer calls this for each ticket, when its part has landed.
DEVICE void report_result(const Chain& chain, int matrix) {
  publish_global();
  count_result(chain, matrix);
}

// One thread of each of the chain's clusters runs this.
DEVICE void schedule(const Chain& chain, u32 clusters, Mailbox& mailbox) {
  const u32 tiles_a_matrix = tiles_of_a_matrix(chain), tiles = chain.batch * tiles_a_matrix;
  // Nothing waits for a lone product's tiles, so each cluster can have its first without drawing.
  // A mix has whole iterations, so such a chain has the grid to itself.
  const u32 dealt = chain.count == 1 ? clusters : 0;
  if (dealt) mailbox.post({job_of(chain, blockIdx.x / CLUSTER, tiles_a_matrix, 0), false});
  follow_previous_kernel();

  Job job = {};
  u32 ticket;
  for (u32 parity = dealt ? 0 : 1;; parity ^= 1) {
    mailbox.taken.wait(parity);
    ticket = dealt + atomicAdd(chain.counters, 1);
    if (ticket >= tiles) break;
    job = job_of(chain, ticket, tiles_a_matrix, job.product);
    mailbox.post({job, !has_operands(chain, job, PARTS)});
  }
  mailbox.post({{-1}, false});

  // Every cluster draws one ticket too many. After the last of those, no counter is in use.
  if (ticket == tiles + clusters - 1) {
    for (u32 i = 0; i <= (dealt ? 0 : chain.batch); i++) chain.counters[i] = 0;
  }
}
