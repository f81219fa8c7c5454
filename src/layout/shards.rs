//! The limit on shards, where a shard is one rank's part of one matrix. Planning lists them all, so
//! they are counted first, without a list.

use std::ops::Range;

use itertools::Itertools;

use super::{Block, Sharding};
use crate::model::{Matrices, Route};
use crate::{Error, Result};

/// Bounds the time and memory that planning takes.
const MAX_SHARDS: usize = 1 << 24;

impl Sharding {
    /// Refuses one optimizer's tensors, each as (name, shape, route, sharding), if they have too many.
    pub(crate) fn check_shards<'a>(
        tensors: impl Iterator<Item = (&'a str, &'a [usize], &'a Route, &'a Self)>,
    ) -> Result<()> {
        let alike =
            tensors.into_group_map_by(|&(_, shape, route, sharding)| (shape, route, sharding));
        let mut total = 0;
        for ((shape, route, sharding), same) in alike {
            let name = same[0].0;
            let own = sharding.shards(shape, route.cut(name, shape)?);
            total += same.len() * own.map_err(|error| Error::tensor(name, error))?;
            Self::check_shard_count(total)?;
        }
        Ok(())
    }

    pub(crate) fn check_shard_count(count: usize) -> Result<()> {
        let reason = "counting a matrix once for each rank that holds some of it, there are over 2^24; replicate less";
        if count <= MAX_SHARDS { Ok(()) } else { Err(Error::Layout(reason.into())) }
    }

    fn shards(&self, shape: &[usize], matrices: Matrices) -> Result<usize> {
        let Matrices { batch_axes, heights, columns, .. } = matrices;
        let mut rows = 0;
        let ends = heights.into_iter().map(|height| {
            rows += height;
            rows
        });
        let ends = ends.collect_vec();
        // Rows are numbered through the whole batch.
        let matrix_of =
            |row: usize| row / rows * ends.len() + ends.partition_point(|&end| end <= row % rows);
        let of_block = |block: Block| match block {
            _ if block.len() == 0 || ends.is_empty() => 0,
            Block::Box(ranges) => {
                let (batch, own) = (&ranges[..batch_axes], &ranges[batch_axes]);
                let met = matrix_of(own.end - 1) - matrix_of(own.start) + 1;
                batch.iter().map(Range::len).product::<usize>() * met
            }
            Block::Flat { elements, .. } => {
                matrix_of((elements.end - 1) / columns) - matrix_of(elements.start / columns) + 1
            }
        };
        (0..self.world_size()).map(|rank| self.block(shape, rank).map(of_block)).sum()
    }
}

#[test]
fn the_count_is_that_of_the_list() {
    let routes = ["adamw", "matrix", "stack", "stack:1,4", "matrix:blocks=1", "stack:transposed"];
    let layouts = ["dp3", "fsdp2", "fsdp7", "hsdp2x8_ep2_tp3", "zero4", "zero64"];
    for (route, layout) in routes.into_iter().cartesian_product(layouts) {
        let (route, shape): (Route, _) = (route.parse().unwrap(), &[3, 5, 4]);
        let sharding =
            layout.parse::<crate::Layout>().unwrap().sharding("w", shape, &route).unwrap();
        let blocks = (0..sharding.world_size()).map(|rank| sharding.block(shape, rank).unwrap());
        let listed = blocks.cartesian_product(route.matrices("w", shape).unwrap());
        let listed =
            listed.filter(|(block, matrix)| !block.local(shape, matrix.elements()).is_empty());
        let counted = sharding.shards(shape, route.cut("w", shape).unwrap());
        assert_eq!(counted, Ok(listed.count()), "{route} under {layout}");
    }
}
