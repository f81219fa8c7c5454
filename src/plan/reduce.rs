//! The plan of a reduce-scatter: from a whole gradient in tensor 0's gradient slot on every rank, to
//! the rank's block of their sum in its weight slot.
//!
//! Blocks go a slice at a time. Two sets of buffers take turns, so that packing and adding are hidden
//! behind the exchanges.

use std::collections::BTreeMap;
use std::ops::Range;

use super::builder::PlanBuilder;
use super::graph::Plan;
use crate::layout::Stripe;
use crate::op::{Arena, Message, Messages, Move, Place, Reduce, Role, Slot, Work};
use crate::{Block, DType, Result, Sharding};

const BUFFER_BYTES: usize = 64 << 20;
/// Slices start on a whole vector of the kernels' loads.
const SLICE_ALIGNMENT: usize = 8;

pub(crate) fn plan_reduce(
    shape: &[usize],
    sharding: &Sharding,
    rank: usize,
    dtype: DType,
    divisor: f32,
) -> Result<Plan> {
    let ranks = sharding.world_size();
    let piece_of = |rank| sharding.replica_and_piece(rank).1;
    // Replicas want the same elements, which are packed once.
    let blocks = (0..ranks).map(|rank| Ok((piece_of(rank), sharding.block(shape, rank)?)));
    let blocks = blocks.collect::<Result<BTreeMap<usize, Block>>>()?;
    let largest = blocks.values().map(Block::len).max().unwrap_or(0);

    // A set has a slice from each rank, and then one for each piece.
    let slices = ranks + blocks.len();
    let affordable =
        BUFFER_BYTES / dtype.bytes() / (2 * slices) / SLICE_ALIGNMENT * SLICE_ALIGNMENT;
    let stride = largest.min(affordable).max(1).next_multiple_of(SLICE_ALIGNMENT);
    let rounds = largest.div_ceil(stride);
    let start = |round: usize, slice: usize| (round % 2 * slices + slice) * stride;
    let place = |start| Place::consecutive(Slot::Workspace(Arena::Exchange, dtype), start);
    let elements = |round: usize, piece: usize| -> Range<usize> {
        let len = blocks[&piece].len();
        len.min(round * stride)..len.min((round + 1) * stride)
    };

    let mut builder = PlanBuilder::default();
    builder.need(Arena::Exchange, rounds.min(2) * slices * stride * dtype.bytes());
    let (own, mut exchanges) = (piece_of(rank), Vec::new());
    for round in 0..=rounds {
        if round < rounds {
            let mut moves = Vec::new();
            let mut pack = |piece: usize, slice: usize| {
                let run = elements(round, piece);
                for stripe in blocks[&piece].stripes(shape, run.clone()) {
                    let Stripe { local, whole, rows, columns, stride } = stripe;
                    let slot = Slot::Tensor(0, Role::Gradient);
                    let source = Place { slot, start: whole, columns, stride };
                    let target = place(start(round, slice) + local - run.start);
                    moves.push(Move { source, target, count: rows * columns });
                }
            };
            pack(own, rank);
            let wanted = blocks.keys().filter(|&&piece| piece != own || blocks.len() < ranks);
            wanted.for_each(|&piece| pack(piece, ranks + piece));
            builder.kernel(Work::Copy(moves));

            let message = |peer, slice, piece| {
                let (start, len) = (start(round, slice), elements(round, piece).len());
                let bytes = start * dtype.bytes()..(start + len) * dtype.bytes();
                (len > 0).then_some(Message { peer, bytes })
            };
            let peers = || (0..ranks).filter(|&peer| peer != rank);
            let sends = peers().filter_map(|to| message(to, ranks + piece_of(to), piece_of(to)));
            let receives = peers().filter_map(|from| message(from, from, own));
            let exchange = Messages { sends: sends.collect(), receives: receives.collect() };
            exchanges.push((ranks > 1).then(|| builder.exchange(exchange)));
        }
        if let Some(round) = round.checked_sub(1) {
            let (run, source) = (elements(round, own), place(start(round, 0)));
            let target = Place::consecutive(Slot::Tensor(0, Role::Weight), run.start);
            builder.await_exchange(exchanges[round]);
            let reduce = Reduce { source, stride, terms: ranks, divisor, target, count: run.len() };
            builder.kernel(Work::Reduce(Vec::from_iter((reduce.count > 0).then_some(reduce))));
        }
    }
    Ok(builder.plan)
}
