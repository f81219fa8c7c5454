//! One rank's part of a tensor, and how its elements map to the whole tensor's.
//!
//! A block keeps its elements in the whole tensor's row-major order. So whatever is one run of the
//! whole tensor, such as a matrix or a head, is one run of the block.

use std::fmt;
use std::ops::Range;

use crate::model::Matrix;

/// The part of a tensor that one rank holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Block {
    /// A range of each dimension.
    Box(Vec<Range<usize>>),
    /// A range of the flattened tensor, followed by padding that a step leaves alone.
    Flat {
        /// The range.
        elements: Range<usize>,
        /// The length of the rank's vector, padding included.
        padded_len: usize,
    },
}

/// A rectangle of a matrix whose elements are consecutive in a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rectangle {
    /// Its first element in the block.
    pub start: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Rectangle {
    pub fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// Runs of a whole tensor that are equally long and equally far apart, and consecutive in a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stripe {
    /// Its first element in the block, and in the whole tensor.
    pub local: usize,
    pub whole: usize,
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

impl Block {
    /// The shape of the rank's own tensor.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Box(ranges) => ranges.iter().map(Range::len).collect(),
            Self::Flat { padded_len, .. } => vec![*padded_len],
        }
    }

    /// Whether a tensor of this shape can be the block. PyTorch gives an empty shard whichever empty
    /// shape comes to hand.
    pub(crate) fn is_held_by(&self, shape: &[usize]) -> bool {
        shape == self.shape() || (self.len() == 0 && shape.contains(&0))
    }

    /// The number of elements, without padding.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Box(ranges) => ranges.iter().map(Range::len).product(),
            Self::Flat { elements, .. } => elements.len(),
        }
    }

    /// Whether all of it is inside a tensor of this shape.
    pub(crate) fn fits(&self, shape: &[usize]) -> bool {
        match self {
            Self::Box(ranges) => {
                ranges.len() == shape.len()
                    && ranges.iter().zip(shape).all(|(range, &size)| range.end <= size)
            }
            Self::Flat { elements, .. } => elements.end <= shape.iter().product(),
        }
    }

    /// False only if the two have no element in common.
    pub(crate) fn may_meet(&self, other: &Self, shape: &[usize]) -> bool {
        match (self, other) {
            (Self::Box(own), Self::Box(other)) => {
                own.iter().zip(other).all(|(a, b)| a.start.max(b.start) < a.end.min(b.end))
            }
            (Self::Flat { elements, .. }, other) | (other, Self::Flat { elements, .. }) => {
                !other.local(shape, elements.clone()).is_empty()
            }
        }
    }

    /// The block's elements that lie in a run of the whole tensor.
    pub(crate) fn local(&self, shape: &[usize], whole: Range<usize>) -> Range<usize> {
        self.count_before(shape, whole.start)..self.count_before(shape, whole.end)
    }

    fn count_before(&self, shape: &[usize], mut index: usize) -> usize {
        let ranges = match self {
            _ if self.len() == 0 => return 0,
            Self::Flat { elements, .. } => {
                return index.clamp(elements.start, elements.end) - elements.start;
            }
            Self::Box(ranges) => ranges,
        };
        let (mut whole_step, mut step) = (shape.iter().product::<usize>(), self.len());
        if index >= whole_step {
            return step;
        }
        let mut count = 0;
        for (range, size) in ranges.iter().zip(shape) {
            (whole_step, step) = (whole_step / size, step / range.len());
            let coordinate = index / whole_step;
            count += (coordinate.clamp(range.start, range.end) - range.start) * step;
            if !range.contains(&coordinate) {
                break;
            }
            index %= whole_step;
        }
        count
    }

    /// Where one of the block's elements is in the whole tensor.
    pub(crate) fn whole_index(&self, shape: &[usize], mut local: usize) -> usize {
        match self {
            Self::Flat { elements, .. } => elements.start + local,
            Self::Box(ranges) => {
                let (mut index, mut step) = (0, 1);
                for (range, size) in ranges.iter().zip(shape).rev() {
                    index += (range.start + local % range.len()) * step;
                    (local, step) = (local / range.len(), step * size);
                }
                index
            }
        }
    }

    /// The runs of the whole tensor that these elements of the block are, in order.
    pub(crate) fn runs<'a>(
        &'a self,
        shape: &'a [usize],
        mut local: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let run_len = match self {
            Self::Flat { elements, .. } => elements.len(),
            Self::Box(ranges) => {
                let split = ranges.iter().zip(shape).rposition(|(range, &size)| range.len() < size);
                ranges[split.unwrap_or(0)..].iter().map(Range::len).product()
            }
        };
        std::iter::from_fn(move || {
            (!local.is_empty()).then(|| {
                let start = self.whole_index(shape, local.start);
                let len = local.len().min(run_len - local.start % run_len);
                local.start += len;
                start..start + len
            })
        })
    }

    pub(crate) fn is_one_run(&self, shape: &[usize]) -> bool {
        self.runs(shape, 0..self.len()).nth(1).is_none()
    }

    /// [`Self::runs`], in few pieces.
    pub(crate) fn stripes(&self, shape: &[usize], elements: Range<usize>) -> Vec<Stripe> {
        /// Kernels reach within a stripe with 32 bits, and the driver limits a stride's bytes to 31.
        const MAX_REACH: usize = 1 << 28;
        let (mut all, mut local) = (Vec::<Stripe>::new(), elements.start);
        for run in self.runs(shape, elements) {
            let (whole, columns) = (run.start, run.len());
            match all.last_mut().filter(|s| s.columns == columns && run.end - s.whole <= MAX_REACH)
            {
                Some(last) if last.rows == 1 || whole == last.whole + last.rows * last.stride => {
                    last.stride = (whole - last.whole) / last.rows;
                    last.rows += 1;
                }
                _ => all.push(Stripe { local, whole, rows: 1, columns, stride: columns }),
            }
            local += columns;
        }
        all
    }

    /// The block's part of a matrix, in order.
    pub(crate) fn rectangles(&self, shape: &[usize], matrix: &Matrix) -> Vec<Rectangle> {
        let local = self.local(shape, matrix.elements());
        let mut start = local.start;
        let mut all: Vec<Rectangle> = Vec::new();
        for run in self.runs(shape, local) {
            let (mut index, end) = (run.start - matrix.start, run.end - matrix.start);
            while index < end {
                let (row, column) = (index / matrix.columns, index % matrix.columns);
                let width = (end - index).min(matrix.columns - column);
                let height = if width == matrix.columns { (end - index) / width } else { 1 };
                let columns = column..column + width;
                match all.last_mut() {
                    Some(last) if last.rows.end == row && last.columns == columns => {
                        last.rows.end += height
                    }
                    _ => all.push(Rectangle { start, rows: row..row + height, columns }),
                }
                (index, start) = (index + width * height, start + width * height);
            }
        }
        all
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            _ if self.len() == 0 => f.write_str("empty"),
            Self::Box(ranges) => write!(f, "{ranges:?}"),
            Self::Flat { elements, .. } => write!(f, "flat {elements:?}"),
        }
    }
}
