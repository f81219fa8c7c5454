//! The arguments of the product kernels, as `cuda/chain.cuh` and `cuda/product.cuh` have them.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use crate::Result;
use crate::device::driver::{Gpu, TensorMap};
use crate::kernel::{Form, MAX_PRODUCTS, ProductShape};
use crate::plan::{Matrices, Product};

/// An iteration has at most 11: d, two of X, the output, and seven places of symmetric matrices.
const MAX_BUFFERS: usize = 12;
const NONE: u8 = 0xff;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Link {
    sizes: [u32; 3],
    alpha: f32,
    beta: f32,
    shift: f32,
    buffers: [u8; 5],
    form: u8,
    unused: u16,
    tiles_before: u32,
    tiles: u32,
    first_tile: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    links: [Link; MAX_PRODUCTS],
    count: u16,
    fold_bits: u16,
    batch: u32,
    window: u32,
    kept: u32,
    addresses: Addresses,
}

/// Those that are not of matrices.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Addresses {
    pub tiles: u64,
    pub counters: u64,
    pub factors: u64,
    pub spare: u64,
}

/// The products of one launch.
pub(super) struct Chain {
    arguments: Arguments,
    buffers: Vec<Matrices>,
    /// The byte of the scratch where the factors are, if the kernel normalises.
    pub factors: Option<usize>,
}

fn index_in(list: &mut Vec<Matrices>, matrices: Matrices) -> u8 {
    let index = list.iter().position(|other| *other == matrices).unwrap_or(list.len());
    list.extend((index == list.len()).then_some(matrices));
    index as u8
}

impl Chain {
    /// `index` gives an operand's number, from the product's and from its place among A, B, C, D and
    /// the shifted D.
    fn new(products: &[&Product], mut index: impl FnMut(usize, usize, Matrices) -> u8) -> Self {
        let mut arguments = Arguments { kept: NONE.into(), ..Zeroable::zeroed() };
        for (number, (product, link)) in products.iter().zip(&mut arguments.links).enumerate() {
            let ProductShape { batch, rows, columns, depth, .. } = product.shape();
            let [(beta, c), (shift, shifted)] = [product.c, product.shifted].map(|given| {
                given.map_or((0.0, None), |(number, matrices)| (number, Some(matrices)))
            });
            let operands = [Some(product.a), Some(product.b), c, Some(product.d), shifted];
            let buffers = std::array::from_fn(|place| {
                operands[place].map_or(NONE, |matrices| index(number, place, matrices))
            });
            let (sizes, form) =
                ([rows, columns, depth].map(|size| size as u32), product.form as u8);
            *link = Link {
                sizes,
                alpha: product.alpha,
                beta,
                shift,
                buffers,
                form,
                ..Zeroable::zeroed()
            };
            (arguments.count, arguments.batch) = (arguments.count + 1, batch as u32);
        }
        Self { arguments, buffers: Vec::new(), factors: None }
    }

    /// `lists` has, for each product, where its tiles are listed and how many there are. All the
    /// launches of an iteration must agree on whether its symmetric matrices are `folded`.
    pub fn tiled(
        products: &[&Product],
        lists: &[(usize, usize)],
        window: usize,
        folded: bool,
    ) -> Self {
        let (mut buffers, mut tiles_before) = (Vec::new(), 0);
        let mut chain = Self::new(products, |_, _, matrices| index_in(&mut buffers, matrices));
        for (link, &(first_tile, tiles)) in chain.arguments.links.iter_mut().zip(lists) {
            *link =
                Link { tiles_before, tiles: tiles as u32, first_tile: first_tile as u32, ..*link };
            tiles_before += link.tiles;
        }
        chain.arguments.window = window as u32;
        chain.arguments.fold_bits = if folded { 8 } else { 30 };
        Self { buffers, ..chain }
    }

    /// With `normalised`, the first X is read from these sources, with the factors at this byte.
    pub fn resident(products: &[&Product], normalised: Option<(Matrices, usize)>) -> Self {
        let (mut buffers, mut squares) = (Vec::new(), Vec::new());
        let first_apply = products.iter().position(|product| !product.form.is_symmetric());
        let mut chain = Self::new(products, |number, place, matrices| {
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
            index_in(
                &mut buffers,
                normalised.filter(|_| is_first_x).map_or(matrices, |(sources, _)| sources),
            )
        });
        if let Some(last) = products.last().filter(|last| last.form.is_symmetric()) {
            chain.arguments.kept = index_in(&mut buffers, last.d).into();
        }
        Self { buffers, factors: normalised.map(|(_, factors)| factors), ..chain }
    }

    /// For `product.cu` and `resident.cu`.
    pub fn hopper_arguments(
        &self,
        gpu: &Gpu,
        address: impl Fn(&Matrices) -> Result<u64>,
        addresses: Addresses,
    ) -> Result<[Vec<u8>; 2]> {
        let mut maps = [TensorMap::zeroed(); MAX_BUFFERS];
        for (map, matrices) in maps.iter_mut().zip(&self.buffers) {
            let sizes =
                [matrices.columns as u64, matrices.rows as u64, self.arguments.batch.into()];
            let strides_bytes =
                [matrices.stride, matrices.batch_stride].map(|stride| 2 * stride as u64);
            *map = TensorMap::new(gpu, address(matrices)?, sizes, strides_bytes)?;
        }
        Ok([
            cast_slice(&maps).to_vec(),
            bytes_of(&Arguments { addresses, ..self.arguments }).to_vec(),
        ])
    }

    /// For `product_simple.cu`, which takes one product. An absent operand stands as zeros.
    pub fn simple_arguments(
        &self,
        address: impl Fn(&Matrices) -> Result<u64>,
    ) -> Result<[Vec<u8>; 2]> {
        let (link, mut operands) = (&self.arguments.links[0], [[0u64; 3]; 5]);
        for (operand, index) in operands.iter_mut().zip(link.buffers) {
            if let Some(matrices) = self.buffers.get(usize::from(index)) {
                *operand =
                    [address(matrices)?, matrices.stride as u64, matrices.batch_stride as u64];
            }
        }
        Ok([cast_slice(&operands).to_vec(), bytes_of(link).to_vec()])
    }
}
