//! Where each rank's block lands in a gather. Only the ranks of one replica exchange.

use std::ops::Range;

use crate::layout::Stripe;
use crate::transport::Message;
use crate::{Block, Result, Sharding};

/// All ranges are bytes of the buffer that the exchange uses.
pub(super) struct Paths {
    /// The number of shards times the largest.
    pub buffer_bytes: usize,
    pub own: Range<usize>,
    pub sends: Vec<Message>,
    pub receives: Vec<Message>,
    /// Empty if every block is one run of the whole, and so lands in its place. Otherwise the blocks
    /// land side by side, and these are spread from there. Their `local` counts from the buffer.
    pub stripes: Vec<Stripe>,
}

impl Paths {
    pub fn new(
        shape: &[usize],
        sharding: &Sharding,
        rank: usize,
        element_bytes: usize,
    ) -> Result<Self> {
        let replica_of = |rank| sharding.replica_and_piece(rank).0;
        let members =
            (0..sharding.world_size()).filter(|&other| replica_of(other) == replica_of(rank));
        let blocks = members.map(|member| Ok((member, sharding.block(shape, member)?)));
        let blocks = blocks.collect::<Result<Vec<(usize, Block)>>>()?;
        let largest = blocks.iter().map(|(_, block)| block.len()).max().unwrap_or(0);
        let in_place =
            blocks.iter().all(|(_, block)| block.runs(shape, 0..block.len()).nth(1).is_none());

        let (mut landings, mut stripes) = (Vec::new(), Vec::new());
        for (index, (member, block)) in blocks.iter().enumerate().filter(|(_, (_, b))| b.len() > 0)
        {
            let start = if in_place { block.whole_index(shape, 0) } else { index * largest };
            let bytes = start * element_bytes..(start + block.len()) * element_bytes;
            landings.push(Message { peer: *member, bytes });
            if !in_place {
                let own = block.stripes(shape, 0..block.len()).into_iter();
                stripes.extend(own.map(|stripe| Stripe { local: start + stripe.local, ..stripe }));
            }
        }

        let own = landings.extract_if(.., |landing| landing.peer == rank).next();
        let own = own.map_or(0..0, |landing| landing.bytes);
        let peers =
            blocks.iter().map(|&(peer, _)| peer).filter(|&peer| peer != rank && !own.is_empty());
        let sends = peers.map(|peer| Message { peer, bytes: own.clone() }).collect();
        let buffer_bytes = blocks.len() * largest * element_bytes;
        Ok(Self { buffer_bytes, own, sends, receives: landings, stripes })
    }
}
