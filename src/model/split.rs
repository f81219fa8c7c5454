//! Cuts of a stored matrix whose pieces are not simply runs of its rows.

use std::fmt;

/// How each matrix of a tensor is turned and cut into pieces, each of which is orthogonalised as a
/// weight of its own would be. It is made by parsing a [`Route`](crate::Route).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Split {
    pub(crate) stack: bool,
    /// The matrix is stored as (inputs, outputs). Rows and columns below are those of its transpose.
    pub(crate) transposed: bool,
    /// The cut divides the columns, and not the rows.
    pub(crate) columns: bool,
    pub(crate) cut: Cut,
}

/// How the rows or the columns are dealt to the pieces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cut {
    Whole,
    /// One band of each size.
    Sizes(Vec<usize>),
    /// Bands of these sizes, over and over. Piece i is made of every i-th band.
    Interleaved(Vec<usize>),
    /// As many bands of this size as there is room for.
    Blocks(usize),
}

/// One piece of a stored matrix. Its elements are runs of `run` that are `period` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub start: usize,
    pub run: usize,
    pub period: usize,
    /// Its shape as it is stored.
    pub rows: usize,
    pub columns: usize,
    pub transposed: bool,
}

impl Piece {
    /// The rows and columns that it is orthogonalised with.
    pub fn size(&self) -> [usize; 2] {
        if self.transposed { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }
}

impl Split {
    /// From the words after `matrix` or `stack`.
    pub(super) fn parse(stack: bool, words: &[&str]) -> Option<Self> {
        let mut words = words.iter().map(|word| word.trim()).peekable();
        let [transposed, columns] =
            ["transposed", "columns"].map(|flag| words.next_if_eq(&flag).is_some());
        let sizes = |list: &str| -> Option<Vec<usize>> {
            list.split(',').map(|size| size.trim().parse().ok()).collect()
        };
        let cut = match words.next().map(|word| word.split_once('=').unwrap_or(("", word))) {
            None if columns => return None,
            None => Cut::Whole,
            Some(("", list)) => Cut::Sizes(sizes(list)?),
            Some(("interleaved", list)) => Cut::Interleaved(sizes(list)?),
            Some(("blocks", size)) => Cut::Blocks(size.trim().parse().ok()?),
            Some(_) => return None,
        };
        words.next().is_none().then_some(Self { stack, transposed, columns, cut })
    }

    /// Whether each piece is a run of the tensor, which needs no rearranging.
    pub(super) fn is_contiguous(&self) -> bool {
        !self.transposed && !self.columns && !matches!(self.cut, Cut::Interleaved(_))
    }

    /// The non-empty pieces of a stored matrix, or why it cannot be cut in this way.
    pub(super) fn pieces(&self, rows: usize, columns: usize) -> Result<Vec<Piece>, String> {
        let (transposed, across) = (self.transposed, self.columns != self.transposed);
        let len = if across { columns } else { rows };
        let axis = if self.columns { "columns" } else { "rows" };
        let total = |sizes: &[usize]| sizes.iter().copied().fold(0, usize::saturating_add);
        let sizes = match &self.cut {
            Cut::Whole => vec![len],
            Cut::Sizes(sizes) if total(sizes) == len => sizes.clone(),
            Cut::Sizes(sizes) => {
                return Err(format!("fused {axis} {sizes:?} do not add up to its {len} {axis}"));
            }
            Cut::Interleaved(sizes) if len.is_multiple_of(total(sizes)) => sizes.clone(),
            Cut::Interleaved(sizes) => {
                return Err(format!("its {len} {axis} are not whole repeats of {sizes:?}"));
            }
            &Cut::Blocks(size) if size == 0 || !len.is_multiple_of(size) => {
                return Err(format!("its {len} {axis} are not whole blocks of {size}"));
            }
            &Cut::Blocks(size) if len / size > MAX_MATRICES => {
                return Err(format!("its {len} {axis} are more than 2^22 blocks of {size}"));
            }
            &Cut::Blocks(size) => vec![size; len / size],
        };
        let (period, unit, mut end) = (total(&sizes), if across { 1 } else { columns }, 0);
        let piece = |size: usize| {
            let (start, own) = (end * unit, size * (len / period));
            end += size;
            let (rows, columns) = if across { (rows, own) } else { (own, columns) };
            Piece { start, run: size * unit, period: period * unit, rows, columns, transposed }
        };
        Ok(sizes.into_iter().filter(|&size| size > 0 && len > 0).map(piece).collect())
    }
}

/// The most matrices in one tensor.
pub(super) const MAX_MATRICES: usize = 1 << 22;

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = |sizes: &[usize]| sizes.iter().map(usize::to_string).collect::<Vec<_>>();
        f.write_str(if self.stack { "stack" } else { "matrix" })?;
        f.write_str(if self.transposed { ":transposed" } else { "" })?;
        f.write_str(if self.columns { ":columns" } else { "" })?;
        match &self.cut {
            Cut::Whole => Ok(()),
            Cut::Sizes(sizes) => write!(f, ":{}", list(sizes).join(",")),
            Cut::Interleaved(sizes) => write!(f, ":interleaved={}", list(sizes).join(",")),
            Cut::Blocks(size) => write!(f, ":blocks={size}"),
        }
    }
}
