//! A pool of exchange buffers, each of which is registered once with every communicator.
//!
//! Segments have serial numbers that are never reused, and a communicator's cursor is the first
//! number that it has not seen. So freeing one hides no other, and catching up costs the same
//! whatever their number.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::options::named;
use crate::util::lock;

named! {
    /// How a communicator knows a buffer.
    "registration", enum Registration {
        /// As a window, which all ranks register together. The NCCL transport makes none.
        Window = "window",
        /// As one rank's own buffer.
        Plain = "plain",
        /// Not at all, so it copies through buffers of its own.
        None = "none",
    }
}

/// What undoes a registration.
pub(crate) type Receipt = (Registration, usize);

/// A communicator, as the pool sees it.
pub(crate) trait Registrar: Send + Sync {
    fn register(&self, addresses: Range<u64>) -> Result<Receipt>;

    fn deregister(&self, receipt: Receipt);
}

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    segments: BTreeMap<u64, Range<u64>>,
    next_segment: u64,
    /// By a number that is never reused either, so that none inherits a cursor.
    members: BTreeMap<u64, Member>,
    next_member: u64,
}

struct Member {
    registrar: Arc<dyn Registrar>,
    cursor: u64,
    receipts: HashMap<u64, Receipt>,
}

impl Member {
    /// The cursor moves with each success, so a retry starts at the segment that failed.
    fn register(&mut self, serial: u64, addresses: &Range<u64>) -> Result<()> {
        self.receipts.insert(serial, self.registrar.register(addresses.clone())?);
        self.cursor = serial + 1;
        Ok(())
    }
}

impl Pool {
    /// The memory must outlive the result.
    pub fn add(&self, addresses: Range<u64>) -> Segment {
        let mut contents = lock(&self.0);
        let serial = contents.next_segment;
        contents.next_segment += 1;
        contents.segments.insert(serial, addresses);
        Segment { pool: self.clone(), serial }
    }

    pub fn join(&self, registrar: Arc<dyn Registrar>) -> Cursor {
        let mut contents = lock(&self.0);
        let member = contents.next_member;
        contents.next_member += 1;
        contents.members.insert(member, Member { registrar, cursor: 0, receipts: HashMap::new() });
        Cursor { pool: self.clone(), member }
    }
}

/// Dropping it deregisters the segment from every communicator.
pub(crate) struct Segment {
    pool: Pool,
    serial: u64,
}

impl Drop for Segment {
    fn drop(&mut self) {
        let mut contents = lock(&self.pool.0);
        contents.segments.remove(&self.serial);
        for member in contents.members.values_mut() {
            if let Some(receipt) = member.receipts.remove(&self.serial) {
                member.registrar.deregister(receipt);
            }
        }
    }
}

/// One communicator's place in the pool. Dropping it deregisters every segment from that one.
pub(crate) struct Cursor {
    pool: Pool,
    member: u64,
}

impl Cursor {
    /// Registers the segments that are new to the communicator, oldest first.
    pub fn catch_up(&self) -> Result<()> {
        let Contents { segments, next_segment, members, .. } = &mut *lock(&self.pool.0);
        let behind = members.get_mut(&self.member).filter(|member| member.cursor < *next_segment);
        let Some(member) = behind else { return Ok(()) };
        let mut new = segments.range(member.cursor..);
        new.try_for_each(|(&serial, addresses)| member.register(serial, addresses))?;
        member.cursor = *next_segment;
        Ok(())
    }

    /// The benchmark's baseline: the same result from a snapshot of the whole pool.
    pub fn catch_up_by_snapshot(&self) -> Result<()> {
        let Contents { segments, members, .. } = &mut *lock(&self.pool.0);
        let Some(member) = members.get_mut(&self.member) else { return Ok(()) };
        let snapshot: Vec<_> = segments.iter().map(|(&serial, at)| (serial, at.clone())).collect();
        for (serial, addresses) in snapshot {
            if !member.receipts.contains_key(&serial) {
                member.register(serial, &addresses)?;
            }
        }
        Ok(())
    }

    /// The weakest among the segments. `None` if it has none.
    pub fn registration(&self) -> Option<Registration> {
        let contents = lock(&self.pool.0);
        contents.members.get(&self.member)?.receipts.values().map(|receipt| receipt.0).max()
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // Locked throughout, so that no segment is freed before it is deregistered.
        let mut contents = lock(&self.pool.0);
        if let Some(Member { registrar, receipts, .. }) = contents.members.remove(&self.member) {
            let in_order: BTreeMap<_, _> = receipts.into_iter().collect();
            in_order.into_values().for_each(|receipt| registrar.deregister(receipt));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    /// Notes +start for each registration and -start for each deregistration.
    #[derive(Default)]
    struct Log {
        calls: Mutex<Vec<i64>>,
        refuses_once: Mutex<Option<u64>>,
    }

    impl Registrar for Log {
        fn register(&self, addresses: Range<u64>) -> Result<Receipt> {
            if lock(&self.refuses_once).take_if(|start| *start == addresses.start).is_some() {
                return Err(Error::driver("register", "refused"));
            }
            lock(&self.calls).push(addresses.start as i64);
            Ok((Registration::Plain, addresses.start as usize))
        }

        fn deregister(&self, receipt: Receipt) {
            lock(&self.calls).push(-(receipt.1 as i64));
        }
    }

    fn join(pool: &Pool) -> (Arc<Log>, Cursor) {
        let log = Arc::new(Log::default());
        (log.clone(), pool.join(log))
    }

    #[test]
    fn freeing_a_segment_hides_no_other() {
        let pool = Pool::default();
        let (log, cursor) = join(&pool);
        let [first, _second] = [1, 2].map(|start| pool.add(start..start + 1));
        cursor.catch_up().unwrap();
        drop(first);
        // The pool is as large as before, and has the same addresses.
        let _again = pool.add(1..2);
        drop(pool.add(3..4));
        cursor.catch_up().and_then(|()| cursor.catch_up()).unwrap();
        assert_eq!(*lock(&log.calls), [1, 2, -1, 1]);
    }

    #[test]
    fn each_communicator_has_a_cursor_of_its_own() {
        let pool = Pool::default();
        let ((old_log, old), (late_log, late)) = (join(&pool), join(&pool));
        let segments = [1, 2].map(|start| pool.add(start..start + 1));
        old.catch_up().unwrap();
        drop(old);
        let (new_log, new) = join(&pool);
        new.catch_up().and_then(|()| late.catch_up()).unwrap();
        drop(segments);
        for log in [old_log, late_log, new_log] {
            assert_eq!(*lock(&log.calls), [1, 2, -1, -2]);
        }
    }

    #[test]
    fn a_retry_registers_nothing_twice() {
        let pool = Pool::default();
        let (log, cursor) = join(&pool);
        let _segments = [1, 2, 3].map(|start| pool.add(start..start + 1));
        *lock(&log.refuses_once) = Some(2);
        cursor.catch_up().unwrap_err();
        cursor.catch_up().unwrap();
        assert_eq!(*lock(&log.calls), [1, 2, 3]);
    }
}
