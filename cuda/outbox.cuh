// A consumer's finished tile. It waits in registers, and leaves a piece at a time while the tensor
// cores work on the next one.
#pragma once
#include "scheduler.cuh"

class Outbox {
 public:
  Fragment pieces[MAX_PIECES];

  DEVICE Outbox(const Maps& maps, const Chain& chain, Box (&boxes)[2], int warpgroup)
      : maps(maps), chain(chain), boxes(boxes), warpgroup(warpgroup) {}

  // Takes over the first `count` pieces. The last ones must all have left. A strip is reported once,
  // with the tile that `ends` it.
  DEVICE void accept(const Job& own, int count, bool ends) {
    job = own, sent = 0, held = count, reports = ends && own.product + 1 < chain.count;
  }

  DEVICE bool is_empty() const { return sent > held; }

  // Takes the next step, or `all` that are left: stores a piece, or after the last, says that they have
  // landed.
  DEVICE void send(bool all) {
#pragma unroll 1
    for (bool goes_on = true; goes_on && sent <= held; goes_on = all, sent++) {
      if (sent < held) {
        store(chain.products[job.product], job.tile.row, job.tile.column + SIDE * sent);
      } else if (reports && leads()) {
        wait_until_stores_land();
        report_result(chain, job.matrix);
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void close() {
    if (leads()) wait_until_stores_read();
  }

 private:
  const Maps& maps;
  const Chain& chain;
  Box (&boxes)[2];
  const int warpgroup;
  Job job = {};
  int sent = 1, held = 0;
  bool reports = false;

  DEVICE static bool leads() { return threadIdx.x % 128 == 0; }

  DEVICE void store(const ProductArguments& product, int row, int column) {
    // A run-time index would put the pieces in local memory.
    Fragment d;
#pragma unroll
    for (int i = 0; i < 16 * MAX_PIECES; i++) {
      if (i < 16 || i / 16 == sent) d[i % 16] = pieces[i / 16][i % 16];
    }

    const bool diagonal = product.is_symmetric() && row == column, shifts = product.shifted != NONE;
    const bool mirrored = product.is_symmetric() && !diagonal && row < chain.fold_end(column);
    if (leads()) wait_until_stores_read();
    sync_group(warpgroup, 128);
    if (diagonal) {
#pragma unroll 1
      for (int i = 0; i <= shifts; i++) boxes[i].write_symmetric(d, i == 0 ? -0.0f : product.shift);
    } else {
      boxes[0].write<false>(d);
      if (mirrored) boxes[1].write<true>(d);
    }
    publish_shared();
    sync_group(warpgroup, 128);
    if (!leads()) return;

    boxes[0].store(maps.of[product.d], job.matrix, row, column);
    if (mirrored) boxes[1].store(maps.of[product.d], job.matrix, column, row);
    if (shifts) boxes[diagonal].store(maps.of[product.shifted], job.matrix, row, column);
    if (shifts && mirrored) boxes[1].store(maps.of[product.shifted], job.matrix, column, row);
    commit_stores();
  }
};
