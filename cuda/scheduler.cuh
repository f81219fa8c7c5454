// Hands the tiles of a chain to the blocks of product.cu, each once its operands are written.
//
// Tiles are numbered: window by window, then product by product, then matrix by matrix. A block that
// is nearly free draws the next number. A tile depends only on lower numbers, and those have all been
// drawn by blocks that are running, so no launch can wait for ever, however few of its blocks fit.
#pragma once
#include "chain.cuh"

struct Job {
  int product, matrix;
  Tile tile;  // Of the whole cluster. The product is -1 when there are no more.
};

// Holds one job. Readers are the loader and each consumer warp, in every block of the cluster.
struct Mailbox {
  Job job;
  Barrier posted, taken;

  DEVICE void init() { posted.init(1), taken.init(CLUSTER * (1 + 4 * CONSUMERS)); }

  DEVICE Job read(u32 parity) {
    CLUSTER == 1 ? posted.wait(parity) : posted.wait_for_cluster(parity);
    return job;
  }

  DEVICE void release() { CLUSTER == 1 ? taken.arrive() : taken.arrive_in(0); }

  DEVICE void post(const Job& next) {
    job = next;
    if (CLUSTER == 1) return posted.arrive();
    static_cast<Mailbox*>(__cluster_map_shared_rank(this, 1))->job = next;
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
    posted.arrive(), posted.arrive_in(1);
  }
};

// Each consumer calls this for each tile, when its part has landed. Nothing waits for the last product.
DEVICE void report_result(const Chain& chain, int matrix) {
  publish_global();
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(chain.counters + 1 + matrix) : "memory");
}

DEVICE void wait_for_operands(const Chain& chain, const Job& job) {
  const u32 needed = chain.products[job.product].tiles_before * CLUSTER * CONSUMERS;
  for (u32 results = 0; results < needed;) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(results)
                 : "l"(chain.counters + 1 + job.matrix)
                 : "memory");
  }
}

// `product` is that of the last job, which saves searching from the start.
DEVICE Job job_of(const Chain& chain, u32 ticket, u32 tiles_a_matrix, int product) {
  const u32 first_matrix = ticket / (chain.window * tiles_a_matrix) * chain.window;
  const u32 matrices = min(chain.window, chain.batch - first_matrix);
  ticket -= first_matrix * tiles_a_matrix;
  if (ticket < chain.products[product].tiles_before * matrices) product = 0;
  while (product + 1 < chain.count && ticket >= chain.products[product + 1].tiles_before * matrices)
    product++;

  const ProductArguments& found = chain.products[product];
  ticket -= found.tiles_before * matrices;
  return {product, int(first_matrix + ticket / found.tiles),
          chain.tiles[found.first_tile + ticket % found.tiles]};
}

// One thread of each cluster runs this.
DEVICE void schedule(const Chain& chain, Mailbox& mailbox) {
  const ProductArguments& last = chain.products[chain.count - 1];
  const u32 tiles_a_matrix = last.tiles_before + last.tiles, tiles = chain.batch * tiles_a_matrix;
  const u32 clusters = gridDim.x / CLUSTER;
  // Nothing waits for a lone product's tiles, so each cluster can have its first without drawing.
  const u32 dealt = chain.count == 1 ? clusters : 0;
  if (dealt) mailbox.post(job_of(chain, blockIdx.x / CLUSTER, tiles_a_matrix, 0));
  follow_previous_kernel();

  Job job = {};
  u32 ticket;
  for (u32 parity = dealt ? 0 : 1;; parity ^= 1) {
    mailbox.taken.wait(parity);
    ticket = dealt + atomicAdd(chain.counters, 1);
    if (ticket >= tiles) break;
    job = job_of(chain, ticket, tiles_a_matrix, job.product);
    wait_for_operands(chain, job);
    mailbox.post(job);
  }
  mailbox.post({-1});

  // Every cluster draws one ticket too many. After the last of those, no counter is in use.
  if (ticket == tiles + clusters - 1) {
    for (u32 i = 0; i <= (dealt ? 0 : chain.batch); i++) chain.counters[i] = 0;
  }
}
