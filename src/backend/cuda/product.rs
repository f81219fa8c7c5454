//! Writes a product's arguments.

use bytemuck::{Pod, Zeroable, cast_slice};

use crate::Result;
use crate::device::driver::{Gpu, Grid, TensorMap};
use crate::kernel::ProductShape;
use crate::plan::{Matrices, Product};

pub(super) fn simple_grid(shape: ProductShape) -> Grid {
    Grid {
        blocks: shape.batch * shape.rows.div_ceil(64) * shape.columns.div_ceil(64),
        threads: 128,
    }
}

/// As in `cuda/product.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    sizes: [u32; 3],
    alpha: f32,
    beta: f32,
    has_c: u32,
    has_shifted: u32,
    shift: f32,
}

impl Problem {
    pub fn of(product: &Product) -> Self {
        let ProductShape { rows, columns, depth, .. } = product.shape();
        let [(has_c, beta), (has_shifted, shift)] = [product.c, product.shifted]
            .map(|given| given.map_or((0, 0.0), |(number, _)| (1, number)));
        let sizes = [rows, columns, depth].map(|size| size as u32);
        Self { sizes, alpha: product.alpha, beta, has_c, has_shifted, shift }
    }
}

/// The first argument of either kernel: A, B, C, D and the shifted D. An absent one stands as zeros.
pub(super) fn operands(
    product: &Product,
    tiled: bool,
    gpu: &Gpu,
    address: impl Fn(&Matrices) -> Result<u64>,
) -> Result<Vec<u8>> {
    let optional = |given: Option<(f32, Matrices)>| given.map(|(_, matrices)| matrices);
    let all = [
        Some(product.a),
        Some(product.b),
        optional(product.c),
        Some(product.d),
        optional(product.shifted),
    ];
    let (mut maps, mut plain) = ([TensorMap::zeroed(); 5], [[0u64; 3]; 5]);
    for (index, matrices) in all.into_iter().enumerate() {
        let Some(matrices) = matrices else { continue };
        let (address, strides) =
            (address(&matrices)?, [matrices.stride, matrices.batch_stride()].map(|n| n as u64));
        if tiled {
            let sizes = [matrices.columns, matrices.rows, product.batch].map(|size| size as u64);
            maps[index] = TensorMap::new(gpu, address, sizes, strides.map(|stride| 2 * stride))?;
        } else {
            plain[index] = [address, strides[0], strides[1]];
        }
    }
    Ok(if tiled { cast_slice(&maps).to_vec() } else { cast_slice(&plain).to_vec() })
}
