//! What a user may say about a batch's product kernel and its launch.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{ProductKernel, Result};

/// As a tuning table or `launch.json` has it. What is not given goes by the default heuristic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with kernel, stages, cluster, band_rows, window, blocks, tile or depth"
)]
pub(crate) struct Choice {
    pub kernel: Option<ProductKernel>,
    pub stages: Option<usize>,
    pub cluster: Option<usize>,
    pub band_rows: Option<usize>,
    /// The matrices that go through a chain's products together. 0 is a launch for each product.
    pub window: Option<usize>,
    /// The most in a grid.
    pub blocks: Option<usize>,
    /// The side of the `mma.sync` kernel's tiles.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tile: Option<usize>,
    /// How much of K one of its stages holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depth: Option<usize>,
}

impl Choice {
    pub fn of(kernel: ProductKernel) -> Self {
        Self { kernel: (kernel != ProductKernel::Auto).then_some(kernel), ..Self::default() }
    }

    /// Takes what is not given from another choice, unless that is one for another kernel.
    pub fn or(self, other: Self) -> Self {
        if self.kernel.zip(other.kernel).is_some_and(|(own, other)| own != other) {
            return self;
        }
        Self {
            kernel: self.kernel.or(other.kernel),
            stages: self.stages.or(other.stages),
            cluster: self.cluster.or(other.cluster),
            band_rows: self.band_rows.or(other.band_rows),
            window: self.window.or(other.window),
            blocks: self.blocks.or(other.blocks),
            tile: self.tile.or(other.tile),
            depth: self.depth.or(other.depth),
        }
    }

    pub fn validate(self) -> Result<()> {
        for (name, value, least, most) in [
            ("stages", self.stages, 2, 32),
            ("cluster", self.cluster, 1, 2),
            ("band_rows", self.band_rows, 64, 1 << 31),
            ("window", self.window, 0, 1 << 22),
            ("blocks", self.blocks, 1, 1 << 16),
        ] {
            let value = value.unwrap_or(least);
            let wanted = format!("from {least} to {most}");
            require(name, value, (least..=most).contains(&value), &wanted)?;
        }
        for (name, value) in [("tile", self.tile), ("depth", self.depth)] {
            let value = value.unwrap_or(32);
            require(name, value, [32, 64, 128].contains(&value), "32, 64 or 128")?;
        }
        Ok(())
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { kernel, stages, cluster, band_rows, window, blocks, tile, depth } = self;
        let names = ["tile", "depth", "stages", "cluster", "band_rows", "window", "blocks"];
        let numbers = Vec::from_iter(
            names.iter().zip([tile, depth, stages, cluster, band_rows, window, blocks]),
        );
        write!(f, "{}", kernel.unwrap_or(ProductKernel::Auto))?;
        let mut given = numbers.iter().filter_map(|&(name, value)| Some((name, (*value)?)));
        given.try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}
