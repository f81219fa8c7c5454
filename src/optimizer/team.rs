//! How ranks agree. Each sends all others a small record: the guard's verdict, and a digest of
//! whatever must be the same everywhere. Only when digests differ do they exchange words, to say how.

use std::sync::Arc;

use crate::backend::NO_BAD_TENSOR;
use crate::transport::{Exchange, Message, Transport};
use crate::{Device, Error, Memory, Result, digest};

/// The verdict, and then as much of the digest as fits.
const RECORD_BYTES: usize = 32;
const VERDICT_BYTES: usize = 4;
/// Starts the only line of a rank that has failed.
const FAILED: &str = "\0";

pub(super) struct Team {
    transport: Option<Arc<dyn Transport>>,
    device: Device,
    /// This rank's record, and then room for everyone's.
    records: Memory,
}

/// What a rank says must be the same on all.
pub(super) trait Claim {
    /// Bytes that differ whenever the lines do, and are quick to make.
    fn summary(&self) -> Vec<u8> {
        self.lines().join("\n").into_bytes()
    }

    /// One fact a line, in words.
    fn lines(&self) -> Vec<String>;
}

impl Claim for Vec<String> {
    fn lines(&self) -> Vec<String> {
        self.clone()
    }
}

impl Team {
    /// Without a transport, the team is this rank alone.
    pub fn new(device: &Device, transport: Option<Arc<dyn Transport>>) -> Result<Self> {
        let (rank, size) = transport.as_ref().map_or((0, 1), |t| (t.rank(), t.world_size()));
        let limit = crate::layout::MAX_RANKS;
        crate::options::require(
            "world size",
            size,
            rank < size && size <= limit,
            &format!("from {} to {limit}", rank + 1),
        )?;
        let records = device.allocate((1 + size) * RECORD_BYTES)?;
        Ok(Self { transport: transport.filter(|_| size > 1), device: device.clone(), records })
    }

    pub fn rank(&self) -> usize {
        self.transport().map_or(0, Transport::rank)
    }

    pub fn size(&self) -> usize {
        self.transport().map_or(1, Transport::world_size)
    }

    pub fn transport(&self) -> Option<&dyn Transport> {
        self.transport.as_deref()
    }

    /// Reports a failure of exchanges that were queued earlier.
    pub fn check(&self) -> Result<()> {
        self.transport().map_or(Ok(()), Transport::check)
    }

    pub fn bytes(&self) -> usize {
        self.records.len()
    }

    /// Returns the least of all ranks' verdicts, or on every rank an error if any has failed or
    /// their claims differ. `guard` may lower this rank's verdict on the device. The host waits once.
    pub fn agree(
        &self,
        claim: Result<&dyn Claim, &Error>,
        verdict: u32,
        guard: impl FnOnce(&Memory) -> Result<()>,
    ) -> Result<u32> {
        let summary = match (claim, self.transport()) {
            (Err(error), None) => return Err(error.clone()),
            (Ok(_), None) => Vec::new(),
            (Ok(claim), Some(_)) => claim.summary(),
            (Err(_), Some(_)) => FAILED.into(),
        };
        let record = [
            &verdict.to_le_bytes(),
            &digest(&[&summary]).as_bytes()[..RECORD_BYTES - VERDICT_BYTES],
        ]
        .concat();
        self.device.write(&self.records, 0, &record)?;
        guard(&self.records)?;
        let records = self.all_gather(&self.records, RECORD_BYTES)?;
        if records.iter().all(|other| other[VERDICT_BYTES..] == record[VERDICT_BYTES..]) {
            let verdicts = records
                .iter()
                .filter_map(|record| record.first_chunk().copied().map(u32::from_le_bytes));
            return claim.map(|_| verdicts.min().unwrap_or(NO_BAD_TENSOR)).map_err(Clone::clone);
        }

        let own =
            claim.map_or_else(|error| format!("{FAILED}{error}"), |claim| claim.lines().join("\n"));
        let texts = self.share(&own)?;
        claim.map_err(Clone::clone)?;
        Err(explain(&texts))
    }

    /// Every rank's text, in rank order.
    pub fn share(&self, text: &str) -> Result<Vec<String>> {
        self.device.write(&self.records, 0, &(text.len() as u64).to_le_bytes())?;
        let lens = self.all_gather(&self.records, size_of::<u64>())?;
        let lens: Vec<usize> = lens
            .iter()
            .filter_map(|len| Some(u64::from_le_bytes(*len.first_chunk()?) as usize))
            .collect();
        let longest = lens.iter().copied().fold(1, usize::max);
        let memory = self.device.allocate(longest.saturating_mul(1 + self.size()))?;
        self.device.fill(&memory, 0)?;
        self.device.write(&memory, 0, text.as_bytes())?;
        let texts = self.all_gather(&memory, longest)?;
        Ok(texts
            .iter()
            .zip(lens)
            .map(|(text, len)| String::from_utf8_lossy(&text[..len]).into())
            .collect())
    }

    /// Sends the first `len` bytes to all, and returns everyone's.
    fn all_gather(&self, memory: &Memory, len: usize) -> Result<Vec<Vec<u8>>> {
        let Some(transport) = self.transport() else {
            return Ok(vec![self.device.read(memory, 0..len)?]);
        };
        let place = |rank: usize| {
            if rank == self.rank() { 0..len } else { (1 + rank) * len..(2 + rank) * len }
        };
        let peers = (0..self.size()).filter(|&peer| peer != self.rank());
        let sends: Vec<_> = peers.clone().map(|peer| Message { peer, bytes: 0..len }).collect();
        let receives: Vec<_> = peers.map(|peer| Message { peer, bytes: place(peer) }).collect();
        transport.all_to_all(&Exchange {
            device: &self.device,
            memory,
            sends: &sends,
            receives: &receives,
        })?;
        let all = self.device.read(memory, 0..(1 + self.size()) * len)?;
        transport.check()?;
        Ok((0..self.size()).map(|rank| all[place(rank)].to_vec()).collect())
    }
}

/// The first failure, or else the first line in which a rank differs from rank 0.
fn explain(texts: &[String]) -> Error {
    if let Some((rank, error)) =
        texts.iter().enumerate().find_map(|(rank, text)| Some((rank, text.strip_prefix(FAILED)?)))
    {
        return Error::Transport(format!("rank {rank} failed: {error}"));
    }
    let rank = texts.iter().position(|text| *text != texts[0]).unwrap_or(0);
    let [mut first, mut other] = [0, rank].map(|rank| texts[rank].lines());
    loop {
        match (first.next(), other.next()) {
            (a, b) if a.is_some() && a == b => {}
            (a, b) => {
                let [a, b] = [a, b].map(|line| line.unwrap_or("nothing more"));
                return Error::Disagreement(format!("rank 0 has {a}, but rank {rank} has {b}"));
            }
        }
    }
}
