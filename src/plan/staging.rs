//! Offloaded state passes through a ring of staging buffers on the device. This cuts each kernel that
//! uses such state into loads, each of which fills one buffer. While one load is computed, the next
//! ones are fetched and the last ones written back.

use super::graph::{ALIGNMENT_BYTES, reserve};
use super::state::{Bank, StateMap};
use crate::op::{Arena, BLOCK, Place, Slot, Span, StateUse, Transfer, Work};
use crate::options::MIN_STAGING_BYTES;

const DEFAULT_SHARE: usize = 16;
const DEFAULT_MAX_BYTES: usize = 256 << 20;
/// Long enough a copy to hide the gap between two, and short enough for the ring to fill quickly.
const GOOD_BUFFER_BYTES: usize = 16 << 20;
/// One for each stream to work on, and one to absorb their differences.
const GOOD_BUFFERS: usize = 4;
const MIN_BUFFER_BYTES: usize = MIN_STAGING_BYTES / 2;

pub(super) struct StagingRing {
    map: StateMap,
    /// In rising order, the tensors whose state is on the device already, and so is not staged.
    fetched: Vec<usize>,
    pub buffers: usize,
    buffer_bytes: usize,
}

/// A kernel, and the state that must be staged for it. If there is none, it takes no buffer.
pub(super) struct Load {
    pub work: Work,
    pub transfers: Vec<Transfer>,
}

/// Some elements of one of a kernel's items, with that item's index.
type ItemSpan = (usize, Span);

impl StagingRing {
    /// `None` if nothing is offloaded.
    pub fn new(map: StateMap, budget_bytes: Option<usize>) -> Option<Self> {
        let state_bytes = Some(map.bytes[Bank::Pinned as usize]).filter(|&bytes| bytes > 0)?;
        let usual = (state_bytes / DEFAULT_SHARE).min(DEFAULT_MAX_BYTES);
        let bytes = budget_bytes.unwrap_or(usual).min(state_bytes).max(MIN_STAGING_BYTES);
        let buffers = (bytes / GOOD_BUFFER_BYTES).max(GOOD_BUFFERS).min(bytes / MIN_BUFFER_BYTES);
        let buffer_bytes = bytes / buffers / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        Some(Self { map, fetched: Vec::new(), buffers, buffer_bytes })
    }

    pub fn passing_over(self, fetched: &[usize]) -> Self {
        Self { fetched: fetched.into(), ..self }
    }

    pub fn bytes(&self) -> usize {
        self.buffers * self.buffer_bytes
    }

    /// The fewest that all the state takes.
    pub fn loads(&self) -> usize {
        self.map.bytes[Bank::Pinned as usize].div_ceil(self.buffer_bytes)
    }

    /// The most matrices like this one in a batch. No buffer comes free while a batch is iterated, so
    /// the link stays busy only if the ring can hold the next batch's state.
    pub fn batch_limit(&self, tensor: usize, elements: usize) -> usize {
        let bytes: usize = self.map.offloaded(tensor).map(|it| elements * it.dtype.bytes()).sum();
        (self.bytes() / 4 * 3).checked_div(bytes).unwrap_or(usize::MAX).max(1)
    }

    /// `turn` counts the loads that have taken a buffer before these.
    pub fn cut(&self, work: Work, turn: usize) -> Vec<Load> {
        let uses = work.state();
        if uses.is_empty() {
            return vec![Load { work, transfers: Vec::new() }];
        }
        let mut waiting: Vec<ItemSpan> =
            uses.iter().map(|it| it.span.clone()).enumerate().rev().collect();
        let mut loads = Vec::new();
        while !waiting.is_empty() {
            let (parts, transfers) =
                self.fill((turn + loads.len()) % self.buffers, &uses, &mut waiting);
            loads.push(Load { work: work.select(parts), transfers });
        }
        loads
    }

    /// Takes parts from the end of `waiting` until the buffer is full, and cuts the last to fit.
    fn fill(
        &self,
        buffer: usize,
        uses: &[StateUse],
        waiting: &mut Vec<ItemSpan>,
    ) -> (Vec<ItemSpan>, Vec<Transfer>) {
        let (mut parts, mut transfers) = (Vec::new(), Vec::<Transfer>::new());
        let (mut cursor, end) = (buffer * self.buffer_bytes, (buffer + 1) * self.buffer_bytes);
        while let Some((item, mut span)) = waiting.pop() {
            let (StateUse { roles, row_len, .. }, count) = (&uses[item], span.elements.len());
            let is_staged = self.fetched.binary_search(&span.tensor).is_err();
            let staged = self.map.offloaded(span.tensor);
            let staged = staged.filter(|it| is_staged && roles.contains(&it.buffer.role));
            let element_bytes = staged.clone().map(|it| it.dtype.bytes()).sum();
            let free_bytes = (end - cursor).saturating_sub(roles.len() * ALIGNMENT_BYTES);
            let room = free_bytes.checked_div(element_bytes).unwrap_or(count);
            if count > room {
                // Cuts fall between rows, or where there are no gaps, between the blocks of a sum.
                let unit = row_len.filter(|&row_len| count > row_len).unwrap_or(BLOCK);
                if room < unit && !transfers.is_empty() {
                    waiting.push((item, span));
                    break;
                }
                // A row that is longer than a buffer comes back alone, and then has no gaps.
                let middle = span.elements.start + (room / unit).max(1) * unit;
                let halves = [middle..span.elements.end, span.elements.start..middle];
                waiting.extend(halves.map(|elements| (item, Span::new(span.tensor, elements))));
                continue;
            }

            for location in staged {
                let size = location.dtype.bytes();
                let byte = |element: usize| location.start + element * size;
                let pinned = byte(span.elements.start)..byte(span.elements.end);
                let staging = reserve(&mut cursor, pinned.len());
                let slot = Slot::Workspace(Arena::Staging, location.dtype);
                span.staged.push((location.buffer.role, Place::consecutive(slot, staging / size)));
                let joins = |last: &&mut Transfer| {
                    last.pinned.end == pinned.start && last.staging + last.pinned.len() == staging
                };
                match transfers.last_mut().filter(joins) {
                    Some(last) => last.pinned.end = pinned.end,
                    None => transfers.push(Transfer { pinned, staging }),
                }
            }
            parts.push((item, span));
        }
        (parts, transfers)
    }
}
