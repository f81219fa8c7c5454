//! A whole tensor, or a block of one, on the host.

use ndarray::ArrayD;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::inspect::mix;
use crate::{Block, DType, Device, Result, Tensor};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Row-major and little-endian.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn from_values(dtype: DType, shape: &[usize], values: &[f32]) -> Self {
        Self { dtype, shape: shape.into(), bytes: dtype.to_bytes(values) }
    }

    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        let bytes = vec![0; shape.iter().product::<usize>() * dtype.bytes()];
        Self { dtype, shape: shape.into(), bytes }
    }

    /// Nearly Gaussian values with this standard deviation, the same on every platform.
    pub fn noise(dtype: DType, shape: &[usize], seed: u64, deviation: f32) -> Self {
        const RUN: usize = 1 << 14;
        /// The standard deviation of the sum of four uniform 16-bit integers.
        const SUM_DEVIATION: f32 = 37_837.2;
        let value = |index: usize| {
            let draws: [i16; 4] = bytemuck::cast(mix(mix(seed).wrapping_add(index as u64)));
            (draws.map(i32::from).iter().sum::<i32>() + 2) as f32 * (deviation / SUM_DEVIATION)
        };
        let mut array = Self::zeros(dtype, shape);
        array.bytes.par_chunks_mut(RUN * dtype.bytes()).enumerate().for_each(|(run, bytes)| {
            let values: Vec<f32> =
                (run * RUN..).take(bytes.len() / dtype.bytes()).map(value).collect();
            dtype.encode(&values, bytes);
        });
        array
    }

    pub fn values(&self) -> Vec<f32> {
        self.dtype.to_values(&self.bytes)
    }

    pub fn is_finite(&self) -> bool {
        self.values().iter().all(|value| value.is_finite())
    }

    pub fn to_ndarray(&self) -> ArrayD<f32> {
        let mut values = self.values().into_iter();
        ArrayD::from_shape_simple_fn(self.shape.as_slice(), || values.next().unwrap_or(f32::NAN))
    }

    pub fn from_ndarray(dtype: DType, values: &ArrayD<f32>) -> Self {
        Self::from_values(dtype, values.shape(), &values.iter().copied().collect::<Vec<_>>())
    }

    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        Tensor::from_bytes(device, self.dtype, &self.shape, &self.bytes)
    }

    pub fn download(tensor: &Tensor) -> Result<Self> {
        Ok(Self { dtype: tensor.dtype(), shape: tensor.shape().into(), bytes: tensor.to_bytes()? })
    }

    /// One rank's block of this whole tensor. Padding is zero.
    pub fn block(&self, block: &Block) -> Self {
        let size = self.dtype.bytes();
        let (mut shard, mut done) = (Self::zeros(self.dtype, &block.shape()), 0);
        for run in block.runs(&self.shape, 0..block.len()) {
            shard.bytes[done..][..run.len() * size]
                .copy_from_slice(&self.bytes[run.start * size..run.end * size]);
            done += run.len() * size;
        }
        shard
    }

    /// The reverse of [`Self::block`].
    pub fn set_block(&mut self, block: &Block, shard: &Self) {
        let (size, mut done) = (self.dtype.bytes(), 0);
        for run in block.runs(&self.shape, 0..block.len()) {
            self.bytes[run.start * size..run.end * size]
                .copy_from_slice(&shard.bytes[done..][..run.len() * size]);
            done += run.len() * size;
        }
    }
}
