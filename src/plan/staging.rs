//! Cuts the kernels that use offloaded state into loads, each of which fills one slot of a ring.
//! While one load is computed, the next ones are fetched and the last ones written back.

use super::{
    ALIGNMENT_BYTES, Bank, Momentum, Place, QkClip, Role, SCALAR_BYTES, Span, StateMap, Transfer,
    Update, Work, reserve,
};
use crate::kernel::BLOCK;
use crate::options::MIN_STAGING_BYTES;

const DEFAULT_SHARE: usize = 16;
const DEFAULT_MAX_BYTES: usize = 256 << 20;
/// Long enough a copy to hide the gap between two, and short enough for the ring to fill quickly.
const GOOD_SLOT_BYTES: usize = 16 << 20;
/// One for each stream to work on, and one to absorb their differences.
const GOOD_SLOTS: usize = 4;
const MIN_SLOT_BYTES: usize = MIN_STAGING_BYTES / 2;

pub(super) struct Ring {
    map: StateMap,
    pub slots: usize,
    slot_bytes: usize,
}

/// A kernel, and the state that must be in its slot. If there is none, it takes no slot.
pub(super) struct Load {
    pub work: Work,
    pub transfers: Vec<Transfer>,
}

impl Ring {
    /// `None` if nothing is offloaded.
    pub fn new(map: StateMap, budget_bytes: Option<usize>) -> Option<Self> {
        let state_bytes = Some(map.bytes(Bank::Pinned)).filter(|&bytes| bytes > 0)?;
        let usual = (state_bytes / DEFAULT_SHARE).min(DEFAULT_MAX_BYTES);
        let bytes = budget_bytes.unwrap_or(usual).min(state_bytes).max(MIN_STAGING_BYTES);
        let slots = (bytes / GOOD_SLOT_BYTES).max(GOOD_SLOTS).min(bytes / MIN_SLOT_BYTES);
        Some(Self { map, slots, slot_bytes: bytes / slots / ALIGNMENT_BYTES * ALIGNMENT_BYTES })
    }

    pub fn bytes(&self) -> usize {
        self.slots * self.slot_bytes
    }

    /// The most matrices like this one in a batch. No slot comes free while a batch is iterated, so
    /// the link stays busy only if the ring can hold the next batch's state.
    pub fn batch_limit(&self, tensor: usize, elements: usize) -> usize {
        let bytes = elements * self.element_bytes(tensor, &Role::STATE);
        (self.bytes() / 4 * 3).checked_div(bytes).unwrap_or(usize::MAX).max(1)
    }

    fn element_bytes(&self, tensor: usize, roles: &[Role]) -> usize {
        self.map.offloaded(tensor, roles).map(|(_, home)| home.dtype.bytes()).sum()
    }

    /// `turn` counts the loads that have taken a slot before these.
    pub fn cut(&self, work: Work, turn: usize) -> Vec<Load> {
        match work {
            Work::Momentum(items) => self.loads(items, Work::Momentum, turn),
            Work::Update(items) => self.loads(items, Work::Update, turn),
            Work::AdamW(spans) => self.loads(spans, Work::AdamW, turn),
            Work::QkClip(items) => self.loads(items, Work::QkClip, turn),
            work => vec![Load { work, transfers: Vec::new() }],
        }
    }

    fn loads<T: Item>(
        &self,
        mut waiting: Vec<T>,
        work: fn(Vec<T>) -> Work,
        turn: usize,
    ) -> Vec<Load> {
        waiting.reverse();
        let mut loads = Vec::new();
        while !waiting.is_empty() {
            let (items, transfers) = self.fill((turn + loads.len()) % self.slots, &mut waiting);
            loads.push(Load { work: work(items), transfers });
        }
        loads
    }

    /// Takes items from the end of `waiting` until the slot is full, and cuts the last to fit.
    fn fill<T: Item>(&self, slot: usize, waiting: &mut Vec<T>) -> (Vec<T>, Vec<Transfer>) {
        let (mut items, mut transfers) = (Vec::new(), Vec::<Transfer>::new());
        let (mut cursor, end) = (slot * self.slot_bytes, (slot + 1) * self.slot_bytes);
        while let Some(mut item) = waiting.pop() {
            let (tensor, count) = (item.span().tensor, item.span().elements.len());
            let free_bytes = (end - cursor).saturating_sub(T::ROLES.len() * ALIGNMENT_BYTES);
            let room =
                free_bytes.checked_div(self.element_bytes(tensor, T::ROLES)).unwrap_or(count);
            if count > room {
                // Cuts fall between rows, or where there are no gaps, between the blocks of a sum.
                let unit = item.row_len().unwrap_or(BLOCK);
                if room < unit && !transfers.is_empty() {
                    waiting.push(item);
                    break;
                }
                // A row that is longer than a slot comes back alone, and then has no gaps.
                let rest = item.split_off((room / unit).max(1) * unit);
                waiting.extend([rest, item]);
                continue;
            }

            let span = item.span();
            for (index, home) in self.map.offloaded(tensor, T::ROLES) {
                let byte = |element: usize| home.start + element * home.dtype.bytes();
                let pinned = byte(span.elements.start)..byte(span.elements.end);
                let staging = reserve(&mut cursor, pinned.len());
                span.staged[index] = Some((home.dtype, staging));
                match transfers.last_mut() {
                    Some(last)
                        if (last.pinned.end, last.staging + last.pinned.len())
                            == (pinned.start, staging) =>
                    {
                        last.pinned.end = pinned.end
                    }
                    _ => transfers.push(Transfer { pinned, staging }),
                }
            }
            items.push(item);
        }
        (items, transfers)
    }
}

/// An item of a kernel that changes state.
trait Item: Clone {
    const ROLES: &[Role];

    fn span(&mut self) -> &mut Span;

    /// What it reads or writes beside the tensor's own buffers.
    fn place(&mut self) -> Option<&mut Place> {
        None
    }

    fn sums(&mut self) -> Option<&mut usize> {
        None
    }

    /// Only if it has several rows, with gaps between them.
    fn row_len(&mut self) -> Option<usize> {
        let count = self.span().elements.len();
        let place = self.place()?;
        (place.columns != place.stride && count > place.columns).then_some(place.columns)
    }

    /// Keeps the first elements, and returns the rest.
    fn split_off(&mut self, count: usize) -> Self {
        let (mut rest, row_len) = (self.clone(), self.row_len());
        rest.span().elements.start += count;
        self.span().elements.end = rest.span().elements.start;
        if let Some(place) = rest.place() {
            place.start += row_len.map_or(count, |row_len| count / row_len * place.stride);
        }
        if let Some(sums) = rest.sums() {
            *sums += count / BLOCK * SCALAR_BYTES;
        }
        rest
    }
}

impl Item for Momentum {
    const ROLES: &[Role] = &[Role::Momentum];

    fn span(&mut self) -> &mut Span {
        &mut self.span
    }

    fn place(&mut self) -> Option<&mut Place> {
        self.direction.as_mut()
    }

    fn sums(&mut self) -> Option<&mut usize> {
        self.sums.as_mut()
    }
}

impl Item for Update {
    const ROLES: &[Role] = &[Role::Master];

    fn span(&mut self) -> &mut Span {
        &mut self.span
    }

    fn place(&mut self) -> Option<&mut Place> {
        Some(&mut self.source)
    }
}

/// AdamW's.
impl Item for Span {
    const ROLES: &[Role] = &Role::STATE;

    fn span(&mut self) -> &mut Span {
        self
    }
}

impl Item for QkClip {
    const ROLES: &[Role] = &[Role::Master];

    fn span(&mut self) -> &mut Span {
        &mut self.span
    }
}
