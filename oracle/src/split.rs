//! How a tensor is cut into the matrices that are orthogonalised.

use ndarray::{Array2, Axis};

/// How a tensor is cut into matrices, in the most general form.
#[derive(Clone, Debug)]
pub struct Split {
    /// The last two axes are a stored matrix. Otherwise it is (first axis, the rest).
    pub stack: bool,
    /// Each stored matrix is transposed before it is cut.
    pub transposed: bool,
    /// Its columns are dealt to the pieces, and not its rows.
    pub columns: bool,
    /// How they are dealt.
    pub bands: Bands,
}

/// Which piece each row, or each column, goes to.
#[derive(Clone, Debug)]
pub enum Bands {
    /// All to one.
    Whole,
    /// This many to the first piece, this many to the second, and so on, and then round again.
    InTurn(Vec<usize>),
    /// This many to each piece, for as many pieces as that makes.
    Blocks(usize),
}

impl Split {
    /// Each piece, as a matrix of the indices of its elements in the row-major tensor.
    pub(crate) fn pieces(&self, shape: &[usize]) -> impl Iterator<Item = Array2<usize>> {
        let (batch, matrix) = shape.split_at(if self.stack { shape.len() - 2 } else { 0 });
        let (rows, columns): (usize, usize) = (matrix[0], matrix[1..].iter().product());
        let count = if shape.contains(&0) { 0 } else { batch.iter().product() };
        (0..count).flat_map(move |index: usize| {
            let stored =
                Array2::from_shape_fn((rows, columns), |(i, j)| (index * rows + i) * columns + j);
            let whole = if self.transposed { stored.reversed_axes() } else { stored };
            let axis = Axis(self.columns.into());
            let lines = self.bands.deal(whole.len_of(axis)).into_iter();
            lines.map(move |own| whole.select(axis, &own)).filter(|piece| !piece.is_empty())
        })
    }
}

impl Bands {
    /// For each piece, which of `count` rows or columns it gets.
    fn deal(&self, count: usize) -> Vec<Vec<usize>> {
        let sizes = match self {
            Self::Whole => vec![count],
            Self::InTurn(sizes) => sizes.clone(),
            Self::Blocks(size) => vec![*size; count / size],
        };
        let turns = sizes.iter().enumerate().flat_map(|(piece, &size)| vec![piece; size]);
        let mut pieces = vec![Vec::new(); sizes.len()];
        (0..count).zip(turns.cycle()).for_each(|(line, piece)| pieces[piece].push(line));
        pieces
    }
}

#[test]
fn transposed_and_interleaved() {
    let bands = Bands::InTurn(vec![2, 1]);
    let split = Split { stack: false, transposed: true, columns: false, bands };
    let first = ndarray::array![[0, 6], [1, 7], [3, 9], [4, 10]];
    assert_eq!(Vec::from_iter(split.pieces(&[2, 6])), [first, ndarray::array![[2, 8], [5, 11]]]);
}

#[test]
fn an_empty_tensor_has_no_pieces_however_long_its_axes() {
    for (stack, shape) in [(false, &[1 << 40, 0][..]), (true, &[1 << 40, 0, 4])] {
        let split = Split { stack, transposed: true, columns: false, bands: Bands::Whole };
        assert_eq!(split.pieces(shape).count(), 0);
    }
}
