//! How ranks agree. Each sends all others a small record: the guard's verdict, and a digest of
//! whatever must be the same everywhere. Only when digests differ do they exchange words, to say how.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{Exchange, Message, Transport};
use crate::error::require;
use crate::util::digest;
use crate::{Device, Error, Memory, Result};

/// The verdict, and then as much of the digest as fits.
const RECORD_BYTES: usize = 32;
const VERDICT_BYTES: usize = 4;
/// Starts the only line of a rank that has failed.
const FAILED: &str = "\0";

pub(crate) struct ProcessGroup {
    transport: Option<Arc<dyn Transport>>,
    device: Device,
    rank: usize,
    size: usize,
    /// This rank's record, and then room for everyone's.
    records: Memory,
    /// Once an exchange has failed or been given up, late messages could be taken for those of the
    /// next. Not every transport refuses to go on, so the group does.
    failure: OnceLock<Error>,
}

/// What a rank says must be the same on all.
pub(crate) trait Fingerprint {
    /// Bytes that differ whenever the lines do, and are quick to make.
    fn summary(&self) -> Vec<u8> {
        self.lines().join("\n").into_bytes()
    }

    /// One fact a line, in words.
    fn lines(&self) -> Vec<String>;
}

impl Fingerprint for Vec<String> {
    fn lines(&self) -> Vec<String> {
        self.clone()
    }
}

/// What a rank is about to do, or why it cannot.
pub(crate) type Prepared<'a> = Result<&'a dyn Fingerprint, &'a Error>;

/// A rank's record, on the device and ready to be compared.
pub(crate) struct Posted(Vec<u8>);

impl ProcessGroup {
    /// The highest verdict, which says that all is well.
    pub const NO_VERDICT: u32 = crate::op::NO_BAD_TENSOR;

    /// Without a transport, the group is this rank alone.
    pub fn new(device: &Device, transport: Option<Arc<dyn Transport>>) -> Result<Self> {
        let (rank, size) = transport.as_ref().map_or((0, 1), |t| (t.rank(), t.world_size()));
        let limit = crate::layout::MAX_RANKS;
        let wanted = format!("from {} to {limit}", rank + 1);
        require("world size", size, rank < size && size <= limit, &wanted)?;
        let (transport, failure) = (transport.filter(|_| size > 1), OnceLock::new());
        let records = Memory::empty(device);
        let group = Self { transport, device: device.clone(), rank, size, records, failure };
        let records = device.allocate(Self::bytes_for(size)).inspect_err(|it| group.abort(it))?;
        Ok(Self { records, ..group })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn transport(&self) -> Option<&dyn Transport> {
        self.transport.as_deref()
    }

    /// Reports a failure of exchanges that were queued earlier.
    pub fn check(&self) -> Result<()> {
        self.transport().map_or(Ok(()), Transport::check)
    }

    /// Refuses to start an exchange after one has failed.
    pub fn check_open(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// If one of a rank's groups has failed, gives up the others. The rank may have left a call that
    /// their ranks are still in, and its next messages would be taken for that call's.
    pub fn fail_together<'a>(groups: impl Iterator<Item = &'a Self> + Clone) {
        if let Some(error) = groups.clone().find_map(|group| group.failure.get()) {
            groups.filter(|group| group.check_open().is_ok()).for_each(|group| group.abort(error));
        }
    }

    pub fn bytes_for(size: usize) -> usize {
        (1 + size) * RECORD_BYTES
    }

    pub fn bytes(&self) -> usize {
        self.records.len()
    }

    /// Writes this rank's record. `guard` may lower its verdict on the device. The host does not wait.
    pub fn post(
        &self,
        fingerprint: Prepared,
        verdict: u32,
        guard: impl FnOnce(&Memory) -> Result<()>,
    ) -> Result<Posted> {
        let summary = match (fingerprint, self.transport()) {
            (Err(error), None) => return Err(error.clone()),
            (Ok(_), None) => Vec::new(),
            (Ok(fingerprint), Some(_)) => fingerprint.summary(),
            (Err(_), Some(_)) => FAILED.into(),
        };
        let digest = digest(&[&summary]);
        let record =
            [&verdict.to_le_bytes(), &digest.as_bytes()[..RECORD_BYTES - VERDICT_BYTES]].concat();
        self.device.write(&self.records, 0, &record)?;
        guard(&self.records).map(|()| Posted(record))
    }

    /// Returns the least of all ranks' verdicts, or on every rank an error if any has failed or their
    /// fingerprints differ. The host waits once.
    pub fn collect(&self, Posted(record): Posted, fingerprint: Prepared) -> Result<u32> {
        let records = self.all_gather(&self.records, &vec![RECORD_BYTES; self.size()])?;
        if records.iter().all(|other| other[VERDICT_BYTES..] == record[VERDICT_BYTES..]) {
            let verdicts = records.iter().filter_map(|record| record.first_chunk().copied());
            let least = verdicts.map(u32::from_le_bytes).min().unwrap_or(Self::NO_VERDICT);
            return fingerprint.map(|_| least).map_err(Clone::clone);
        }

        let own = fingerprint.map(|fingerprint| fingerprint.lines().join("\n"));
        let own = own.unwrap_or_else(|error| format!("{FAILED}{error}"));
        let texts = self.share(&own)?;
        // A rank may close its transport as soon as it has its error. So none leaves before all have
        // the texts, and it does not matter how this last exchange ends.
        self.all_gather(&self.records, &vec![RECORD_BYTES; self.size]).ok();
        fingerprint.map_err(Clone::clone)?;
        Err(explain(&texts))
    }

    /// [`Self::post`] and [`Self::collect`], with no guard.
    pub fn agree(&self, fingerprint: Prepared, verdict: u32) -> Result<u32> {
        self.collect(self.post(fingerprint, verdict, |_| Ok(()))?, fingerprint)
    }

    /// This rank's result, or an error if any rank's is one, or their fingerprints differ.
    pub fn agree_on<T>(
        &self,
        result: Result<T>,
        describe: impl FnOnce(&T) -> Vec<String>,
    ) -> Result<T> {
        let lines = result.as_ref().map(describe);
        let fingerprint =
            lines.as_ref().map(|lines| lines as &dyn Fingerprint).map_err(|error| *error);
        self.agree(fingerprint, Self::NO_VERDICT).and(result)
    }

    /// This rank's result, or an error if any rank's is one.
    pub fn together<T>(&self, result: Result<T>) -> Result<T> {
        self.agree_on(result, |_| Vec::new())
    }

    /// A registered buffer, on every rank or on none.
    pub fn exchange_memory(&self, bytes: usize) -> Result<Memory> {
        let Some(transport) = self.transport() else { return self.device.allocate(bytes) };
        let memory = transport.allocate(&self.device, bytes);
        let memory = memory.and_then(|given| self.device.check_given("transport", given, bytes));
        let memory = self.agree_on(memory, |_| vec![format!("{bytes} bytes to exchange")])?;
        self.together(transport.register()).map(|()| memory)
    }

    /// Every rank's text, in rank order.
    pub fn share(&self, text: &str) -> Result<Vec<String>> {
        self.device.write(&self.records, 0, &(text.len() as u64).to_le_bytes())?;
        let lens = self.all_gather(&self.records, &vec![size_of::<u64>(); self.size()])?;
        let lens = lens.iter().filter_map(|len| len.first_chunk().copied());
        let lens: Vec<usize> = lens.map(|len| u64::from_le_bytes(len) as usize).collect();
        // A rank that cannot take part says so, or the others would wait out their time limit.
        let memory = self.device.allocate(text.len() + lens.iter().sum::<usize>());
        let memory = memory.inspect_err(|error| self.abort(error))?;
        self.device.write(&memory, 0, text.as_bytes())?;
        let texts = self.all_gather(&memory, &lens)?;
        Ok(texts.iter().map(|text| String::from_utf8_lossy(text).into()).collect())
    }

    /// Every rank's four words, in rank order. They fit a record, so this takes one exchange.
    pub fn share_words(&self, words: [u64; 4]) -> Result<Vec<[u64; 4]>> {
        if self.size == 1 {
            return Ok(vec![words]);
        }
        self.device.write(&self.records, 0, bytemuck::bytes_of(&words))?;
        let all = self.all_gather(&self.records, &vec![RECORD_BYTES; self.size])?;
        Ok(all.iter().map(|bytes| bytemuck::pod_read_unaligned(bytes)).collect())
    }

    /// Tells the other ranks that this one cannot go on.
    pub fn abort(&self, error: &Error) {
        let Some(transport) = self.transport() else { return };
        let reason = format!("rank {} failed: {error}", self.rank());
        transport.abort(&reason);
        self.failure.get_or_init(|| Error::Transport(reason));
    }

    /// Sends the first `len` bytes of the memory to all, and puts the others' after them. The host
    /// does not wait.
    pub fn spread(&self, memory: &Memory, len: usize) -> Result<()> {
        self.queue_all_gather(memory, &vec![len; self.size]).map(drop)
    }

    /// Sends the start of the memory to all, and returns everyone's. `lens` has each rank's length.
    fn all_gather(&self, memory: &Memory, lens: &[usize]) -> Result<Vec<Vec<u8>>> {
        let places = self.queue_all_gather(memory, lens)?;
        let all = self.device.read(memory, 0..lens.iter().sum());
        let all = self.noting_failure(all.and_then(|all| self.check().map(|()| all)))?;
        Ok(places.into_iter().map(|place| all[place].to_vec()).collect())
    }

    /// Returns where each rank's bytes will be.
    fn queue_all_gather(&self, memory: &Memory, lens: &[usize]) -> Result<Vec<Range<usize>>> {
        let own = 0..lens[self.rank()];
        let Some(transport) = self.transport() else { return Ok(vec![own]) };
        let mut end = own.end;
        let place = |(rank, len): (usize, &usize)| {
            if rank == self.rank() {
                return own.clone();
            }
            end += len;
            end - len..end
        };
        let places: Vec<_> = lens.iter().enumerate().map(place).collect();
        let messages = |from: &dyn Fn(usize) -> usize| -> Vec<Message> {
            let peers = (0..self.size()).filter(|&peer| peer != self.rank());
            let all = peers.map(|peer| Message { peer, bytes: places[from(peer)].clone() });
            all.filter(|message| !message.bytes.is_empty()).collect()
        };
        let (sends, receives) = (messages(&|_| self.rank()), messages(&|peer| peer));
        let (device, sends, receives) = (&self.device, &sends, &receives);
        self.check_open()?;
        self.noting_failure(transport.all_to_all(&Exchange { device, memory, sends, receives }))?;
        Ok(places)
    }

    fn noting_failure<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match self.transport {
            Some(_) => self.failure.get_or_init(|| error).clone(),
            None => error,
        })
    }
}

/// The first failure, or else the first line in which a rank differs from rank 0.
fn explain(texts: &[String]) -> Error {
    const END: &str = "nothing more";
    let failures = texts.iter().map(|text| text.strip_prefix(FAILED));
    if let Some((rank, Some(error))) = failures.enumerate().find(|(_, error)| error.is_some()) {
        return Error::Transport(format!("rank {rank} failed: {error}"));
    }
    let rank = texts.iter().position(|text| *text != texts[0]).unwrap_or(0);
    let [first, other] = [0, rank].map(|rank| texts[rank].lines().chain([END]));
    let (a, b) = first.zip(other).find(|(a, b)| a != b).unwrap_or((END, END));
    Error::Disagreement(format!("rank 0 has {a}, but rank {rank} has {b}"))
}
