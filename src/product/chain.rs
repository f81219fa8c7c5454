//! The arguments of the kernels that run many products in a launch, as `cuda/chain.cuh` has them.

use std::ops::Range;

use bytemuck::{Zeroable, bytes_of};

use super::Products;
use super::passes::{Passes, UnboundPasses};
use crate::Result;
use crate::op::*;

pub(super) const BAND_ROWS: usize = 2048;
/// In one launch.
pub(super) const MAX_PRODUCTS: usize = 48;
/// Counters that are polled apart from each other start on different cache lines.
pub(super) const COUNTERS_A_LINE: usize = 32;
/// An iteration has at most 11: d, two of X, the output, and seven places of symmetric matrices.
const MAX_BUFFERS: usize = 12;

cuda_struct! {
    /// A `CUtensorMap` for each buffer.
    pub(super) struct Maps {
        of: [[u64; 16]; MAX_BUFFERS],
    }
}

cuda_struct! {
    pub(super) struct MatricesRef {
        address: u64,
        stride: u64,
        batch_stride: u64,
    }
}

impl MatricesRef {
    pub fn new(at: &Addresses, matrices: Matrices) -> Result<Self> {
        let (stride, batch_stride) = (matrices.stride as u64, matrices.batch_stride as u64);
        Ok(Self { address: at.matrices(matrices)?, stride, batch_stride })
    }
}

cuda_struct! {
    /// What a kernel takes in place of [`Maps`] if it does not use the copy engine.
    pub(super) struct Buffers {
        of: [MatricesRef; MAX_BUFFERS],
    }
}

cuda_struct! {
    /// The corner of a tile.
    pub(crate) struct Tile {
        row: u32,
        column: u32,
    }
}

/// One matrix's tiles of one product.
pub(super) struct TileList {
    /// Of the tables. Each is a [`Tile`], and one ticket.
    pub words: Range<usize>,
    /// The tiles that each stands for.
    pub strip: usize,
}

/// One matrix's tiles of this height and width. A band's rows are finished together, so that the
/// tiles in flight share their operands in L2.
pub(super) fn tiles_in_bands(
    product: ProductShape,
    [height, width]: [usize; 2],
    band_rows: usize,
) -> Vec<Tile> {
    let (band_rows, mut tiles) = (band_rows.next_multiple_of(height), Vec::new());
    for band in (0..product.rows).step_by(band_rows) {
        for column in (0..product.columns).step_by(width) {
            let rows = (band..product.rows.min(band + band_rows)).step_by(height);
            let wanted = rows.filter(|row| !product.symmetric || column < row + height);
            tiles.extend(wanted.map(|row| Tile { row: row as u32, column: column as u32 }));
        }
    }
    tiles
}

/// The matrices of a window that is about this large. A small last window would have its tiles wait,
/// so the others share it out.
pub(super) fn even_window(batch: usize, window: usize) -> usize {
    batch.div_ceil((batch / window).max(1))
}

cuda_struct! {
    pub(super) struct Chain {
        products: [ProductArguments; MAX_PRODUCTS],
        count: u16,
        fold_bits: u16,
        batch: u32,
        window: u32,
        kept: u32,
        tiles: u64,
        counters: u64,
        factors: u64,
        spare: u64,
    }
}

/// A launch's arguments, with its addresses still to be filled in.
pub(super) struct Unbound {
    chain: Chain,
    buffers: Vec<Matrices>,
    /// The byte of the scratch where the factors are, if the kernel normalises.
    factors: Option<usize>,
}

fn index_in(list: &mut Vec<Matrices>, matrices: Matrices) -> u8 {
    let index = list.iter().position(|other| *other == matrices).unwrap_or(list.len());
    list.extend((index == list.len()).then_some(matrices));
    index as u8
}

/// `index` numbers an operand's buffer, given the product's number and the operand's place in it.
fn chain(products: &[&Product], mut index: impl FnMut(usize, usize, Matrices) -> u8) -> Chain {
    let (count, batch) = (products.len() as u16, products[0].batch as u32);
    let mut chain =
        Chain { count, batch, kept: ProductArguments::NONE.into(), ..Zeroable::zeroed() };
    for (number, (product, arguments)) in products.iter().zip(&mut chain.products).enumerate() {
        *arguments = product.arguments(|place, matrices| index(number, place, matrices));
    }
    chain
}

impl Unbound {
    /// `tile_lists` has one for each product. All the launches of an iteration
    /// must agree on whether its symmetric matrices are `folded`.
    pub fn tiled(
        products: &[&Product],
        tile_lists: &[TileList],
        window: usize,
        folded: bool,
    ) -> Self {
        let (mut buffers, mut tiles_before) = (Vec::new(), 0);
        let mut chain = chain(products, |_, _, matrices| index_in(&mut buffers, matrices));
        for (product, list) in chain.products.iter_mut().zip(tile_lists) {
            let (first_tile, tiles) = (list.words.start as u32, list.words.len() as u32);
            let more_tiles = list.strip as u16 - 1;
            *product = ProductArguments { more_tiles, tiles_before, tiles, first_tile, ..*product };
            tiles_before += tiles;
        }
        (chain.window, chain.fold_bits) = (window as u32, if folded { 8 } else { 30 });
        Self { chain, buffers, factors: None }
    }

    /// For a kernel that follows `cuda/walk.cuh`, with the operations that it stands for. It
    /// normalises too, where the plan allows that.
    pub fn resident(batch: &Products) -> (Self, Range<usize>) {
        let Products { list: products, first, normalise, .. } = *batch;
        let normalised = normalise.and_then(|it| Some((it.sources?, it.factors)));
        let (mut buffers, mut squares) = (Vec::new(), Vec::new());
        let first_apply = products.iter().position(|product| !product.form.is_symmetric());
        let mut chain = chain(products, |number, place, matrices| {
            let (form, is_result) = (products[number].form, place >= 3);
            let is_square = match form {
                Form::Gram | Form::GramTall => is_result,
                Form::Square => true,
                Form::Apply => place == 0,
                Form::ApplyTall => place == 1,
            };
            if is_square {
                // Nothing from before X·Xᵀ is used after it.
                if form != Form::Square && is_result {
                    squares.clear();
                }
                return index_in(&mut squares, matrices);
            }
            let is_first_x = !is_result && first_apply.is_none_or(|apply| number <= apply);
            let sources = normalised.filter(|_| is_first_x).map(|(sources, _)| sources);
            index_in(&mut buffers, sources.unwrap_or(matrices))
        });
        if let Some(last) = products.last().filter(|last| last.form.is_symmetric()) {
            chain.kept = index_in(&mut buffers, last.d).into();
        }
        let ops = first - usize::from(normalised.is_some())..first + products.len();
        (Self { chain, buffers, factors: normalised.map(|(_, factors)| factors) }, ops)
    }

    pub fn chain(&self, at: &Addresses) -> Chain {
        let factors = self.factors.map_or(0, |byte| at.scratch + byte as u64);
        let (tiles, counters, spare) = (at.tables, at.counters, at.spare);
        Chain { tiles, counters, factors, spare, ..self.chain }
    }

    pub fn maps(&self, at: &Addresses) -> Result<Maps> {
        let mut maps = Maps::zeroed();
        for (map, &matrices) in maps.of.iter_mut().zip(&self.buffers) {
            let sizes = [matrices.columns as u64, matrices.rows as u64, self.chain.batch.into()];
            let strides = [matrices.stride, matrices.batch_stride].map(|stride| 2 * stride as u64);
            *map = (at.tensor_map)(at.matrices(matrices)?, sizes, strides)?;
        }
        Ok(maps)
    }

    /// For a kernel that takes [`Maps`] and a [`Chain`], and then perhaps passes with their first counter.
    pub fn with_maps(self, passes: Option<(UnboundPasses, usize)>) -> Parameters {
        Box::new(move |at: &Addresses| {
            let (passes, factors) =
                passes.map_or((Passes::zeroed(), 0), |(it, counter)| it.bound(at, counter));
            let (maps, chain, options) = (self.maps(at)?, self.chain(at), bytes_of(&at.options));
            let all =
                [bytes_of(&maps), bytes_of(&chain), bytes_of(&passes), options, bytes_of(&factors)];
            Ok(all.map(Vec::from).into())
        })
    }

    /// For a kernel that takes [`Buffers`] and a [`Chain`].
    pub fn with_buffers(self) -> Parameters {
        Box::new(move |at: &Addresses| {
            let mut buffers = Buffers::zeroed();
            for (reference, &matrices) in buffers.of.iter_mut().zip(&self.buffers) {
                *reference = MatricesRef::new(at, matrices)?;
            }
            Ok(vec![bytes_of(&buffers).to_vec(), bytes_of(&self.chain(at)).to_vec()])
        })
    }
}
