//! What one matrix's iteration costs, and the buffers that it needs.

use super::graph::{HALF_BYTES, reserve};
use crate::Iteration;
use crate::op::{Arena, BLOCK, Matrices, SUM_BYTES, Slot};

/// Up to this short side, the kernels that keep a whole iteration in shared memory can be used.
pub(super) const MAX_RESIDENT_SIDE: usize = 128;

/// The copy engine needs a row's stride to be a multiple of this many elements.
const LEAST_STRIDE: usize = 8;
/// The elements of a cache line, and of one of its sectors. Products of rows that start inside a sector
/// take about 5% longer.
const LINE: usize = 64;
const SECTOR: usize = 16;

/// What matrices must share to be iterated in one launch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MatrixClass<'a> {
    pub rows: usize,
    pub columns: usize,
    pub iteration: &'a Iteration,
}

impl MatrixClass<'_> {
    fn short(&self) -> usize {
        self.rows.min(self.columns)
    }

    pub fn is_gram(&self) -> bool {
        self.iteration.uses_gram(self.rows, self.columns)
    }

    /// R and Z, and for the Gram method Q and T too.
    fn squares(&self) -> usize {
        if self.is_gram() { 4 } else { 2 }
    }

    /// Short rows get the least padding if a kernel can then normalise as it loads, or if they are whole sectors.
    fn x_stride(&self) -> usize {
        let is_resident = self.short() <= MAX_RESIDENT_SIDE;
        let may_stay = is_resident || self.columns.is_multiple_of(SECTOR);
        self.columns.next_multiple_of(if may_stay && self.columns <= 512 {
            LEAST_STRIDE
        } else {
            LINE
        })
    }

    /// The smallest squares never leave shared memory.
    fn square_stride(&self) -> usize {
        self.short().next_multiple_of(if self.short() <= 32 { LEAST_STRIDE } else { LINE })
    }

    fn x_len(&self) -> usize {
        self.rows * self.x_stride()
    }

    pub fn square_len(&self) -> usize {
        self.short() * self.square_stride()
    }

    /// The next X's buffer is idle until the product that fills it, which reads one square only. So
    /// the others live there, as many as fit, and these are the rest.
    fn own_squares(&self) -> usize {
        self.squares().saturating_sub(self.x_len() / self.square_len()).max(1)
    }

    /// What one matrix adds to a batch's buffers.
    pub fn bytes(&self) -> usize {
        let halves = 2 * self.x_len() + self.own_squares() * self.square_len();
        halves * HALF_BYTES + (self.blocks() + 1) * SUM_BYTES
    }

    /// What one matrix adds to each of the three regions of [`Batch::in_regions`].
    pub fn region_bytes(&self) -> usize {
        let squares = self.own_squares() * self.square_len() * HALF_BYTES;
        self.x_len() * HALF_BYTES + squares.max((self.blocks() + 1) * SUM_BYTES)
    }

    /// Whether `cuda/passes.cuh` can take such a matrix, and its products are likely to run there.
    pub fn can_overlap(&self) -> bool {
        let len = self.rows * self.columns;
        self.short() > MAX_RESIDENT_SIDE && self.x_len() == len && len.is_multiple_of(BLOCK)
    }

    /// Whether U ends in the buffer where the first X was.
    pub fn ends_in_first_x(&self) -> bool {
        let applies =
            if self.is_gram() { self.iteration.segments().len() } else { self.iteration.steps };
        applies.is_multiple_of(2)
    }

    pub fn blocks(&self) -> usize {
        (self.rows * self.columns).div_ceil(BLOCK)
    }

    /// Floating-point operations in one matrix's products, counting half of a symmetric one.
    pub fn cost(&self) -> u128 {
        let (short, long) = (self.short() as u128, self.rows.max(self.columns) as u128);
        let steps = self.iteration.steps as u128;
        let (oblong, square) = if self.is_gram() {
            let segments = self.iteration.segments().len() as u128;
            (3 * segments, 4 * steps - 3 * segments)
        } else {
            (3 * steps, steps)
        };
        short * short * (oblong * long + square * short)
    }

    /// The most in a batch, each of which may be padded to its alignment.
    pub fn buffers(&self) -> usize {
        self.squares() + 5
    }

    fn reserve(
        &self,
        cursor: &mut usize,
        count: usize,
        [rows, columns, stride]: [usize; 3],
    ) -> Matrices {
        let slot = Slot::Workspace(Arena::Scratch, self.iteration.operand);
        let start = reserve(cursor, count * rows * stride * HALF_BYTES) / HALF_BYTES;
        Matrices::packed(slot, start, rows, columns, stride)
    }

    pub fn reserve_x(&self, cursor: &mut usize, count: usize) -> Matrices {
        self.reserve(cursor, count, [self.rows, self.columns, self.x_stride()])
    }

    pub fn reserve_squares(&self, cursor: &mut usize, count: usize) -> Vec<Matrices> {
        let size = [self.short(), self.short(), self.square_stride()];
        (0..self.own_squares()).map(|_| self.reserve(cursor, count, size)).collect()
    }

    /// The bytes where the block sums and the factors start.
    pub fn reserve_norms(&self, cursor: &mut usize, count: usize) -> [usize; 2] {
        [count * self.blocks(), count].map(|sums| reserve(cursor, sums * SUM_BYTES))
    }
}
