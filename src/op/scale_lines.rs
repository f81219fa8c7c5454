//! Multiplies each row of a matrix, or each column, by a factor of its own.

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct ScaleLines {
    /// In the workspace, with a 16-bit type.
    pub matrix: Place,
    pub lines: Lines,
    /// The byte of the scratch where the factors are, in f32.
    pub factors: usize,
}

cuda_struct! {
    pub(crate) struct ScaleLinesItem {
        extent: BlockRange,
        matrix: PlaceRef,
        factors: u64,
        columns: u32,
        by_rows: u32,
    }
}

impl Item for ScaleLines {
    const KERNEL: &'static str = "scale_lines";
    type Arguments = ScaleLinesItem;

    fn len(&self) -> usize {
        self.lines.elements()
    }

    fn arguments(&self, extent: BlockRange) -> ScaleLinesItem {
        let (matrix, factors) = (self.matrix.into(), self.factors as u64);
        let (columns, by_rows) = (self.lines.columns as u32, self.lines.are_rows.into());
        ScaleLinesItem { extent, matrix, factors, columns, by_rows }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.bytes(READ, Arena::Scratch, self.factors, self.lines.count() * size_of::<f32>());
        all.place(WRITE, self.matrix, self.len());
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let Lines { columns, are_rows, .. } = self.lines;
        let factors: Vec<f32> = host.read_values(self.factors, self.lines.count())?;
        let mut values = host.load(self.matrix, self.len())?;
        for (index, value) in values.iter_mut().enumerate() {
            *value *= factors[if are_rows { index / columns } else { index % columns }];
        }
        host.store(self.matrix, &values)
    }
}
