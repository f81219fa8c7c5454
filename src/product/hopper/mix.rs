//! Small batches of different shapes in one launch, as `cuda/mix.cuh` has them.

use bytemuck::{Zeroable, bytes_of};

use super::estimate::{Estimates, fastest};
use super::heuristic;
use super::shapes::TileShape;
use super::tiles::TileLists;
use crate::ProductKernel::{Tile64x64, Tile128x128};
use crate::op::*;
use crate::product::chain::{COUNTERS_A_LINE, Chain, MAX_PRODUCTS, Maps, Unbound};
use crate::product::{DeviceInfo, Products};

cuda_struct! {
    pub(super) struct Mix {
        maps: [Maps; MAX_MIXED],
        chains: [Chain; MAX_MIXED],
        blocks: [u32; MAX_MIXED],
        padding: [u32; 24],
    }
}

/// The tiles that a mix may take. Small ones wait least between products, and large ones multiply faster.
pub(super) fn shapes() -> impl Iterator<Item = TileShape> {
    let usual = [Tile64x64, Tile128x128].into_iter().filter_map(TileShape::of);
    usual.map(|shape| TileShape { is_mixed: true, ..shape })
}

/// `None` if the batches cannot share a launch, or would be faster one after another.
pub(super) fn launch(
    batches: &[Products],
    estimates: &Estimates,
    tiles: &TileLists,
    tables: &mut Tables,
) -> Option<Launch> {
    let (first, last) = (batches.first()?, batches.last()?);
    let operand = first.list[0].operand;
    let fits = |it: &Products| it.list.len() <= MAX_PRODUCTS && it.list[0].operand == operand;
    if batches.len() > first.device.multiprocessors || !batches.iter().all(fits) {
        return None;
    }
    let ((shape, shares), cycles) = fastest(shapes().map(|it| share_out(batches, it, estimates)))?;
    let alone = batches.iter().map(|it| Some(heuristic::strategy(it, estimates).ok()?.1));
    if cycles >= alone.sum::<Option<f64>>()? {
        return None;
    }

    let (mut parts, mut blocks, mut counters) = (Vec::new(), [0; MAX_MIXED], 0);
    for ((products, share), blocks) in batches.iter().zip(shares).zip(&mut blocks) {
        let (list, batch) = (products.list, products.shape().batch);
        let lists = tiles.place(&on_share(products, share), shape, tables);
        let most = batch * lists.iter().map(|list| list.words.len()).max().unwrap_or(1);
        *blocks = most.min(share * shape.resident()) as u32;
        parts.push((Unbound::tiled(list, &lists, batch, shape.can_fold()), counters));
        counters += (1 + batch).next_multiple_of(COUNTERS_A_LINE);
    }
    tables.counters = tables.counters.max(counters);
    let parameters = Box::new(move |at: &Addresses| {
        let mut mix = Mix { blocks, ..Zeroable::zeroed() };
        for (index, (part, first_counter)) in parts.iter().enumerate() {
            (mix.maps[index], mix.chains[index]) = (part.maps(at)?, part.chain(at));
            mix.chains[index].counters += (first_counter * size_of::<u32>()) as u64;
        }
        Ok(vec![bytes_of(&mix).to_vec()])
    });
    let (variant, blocks) = (shape.variant(operand), blocks.iter().sum::<u32>() as usize);
    Some(Launch { variant, blocks, parameters, ops: first.first..last.first + last.list.len() })
}

fn on_share<'a>(batch: &Products<'a>, multiprocessors: usize) -> Products<'a> {
    Products { device: DeviceInfo { multiprocessors, ..batch.device }, ..*batch }
}

/// Gives each multiprocessor in turn to the batch that would finish last. Returns each batch's
/// number of them, and the estimate of the whole.
fn share_out(
    batches: &[Products],
    shape: TileShape,
    estimates: &Estimates,
) -> ((TileShape, Vec<usize>), f64) {
    let cycles = |batch, share| estimates.chained(&on_share(batch, share), shape);
    let mut shares = Vec::from_iter(batches.iter().map(|batch| (1, cycles(batch, 1))));
    for _ in batches.len()..batches[0].device.multiprocessors {
        let slowest = shares.iter_mut().zip(batches).max_by(|a, b| a.0.1.total_cmp(&b.0.1));
        if let Some((share, batch)) = slowest {
            *share = (share.0 + 1, cycles(batch, share.0 + 1));
        }
    }
    let longest = shares.iter().map(|share| share.1).fold(0.0, f64::max);
    ((shape, shares.into_iter().map(|share| share.0).collect()), longest)
}
