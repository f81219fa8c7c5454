//! Transposes matrices within the scratch. A source and its target have the same 16-bit type.

use super::*;

/// Of the tile that a thread block takes.
const SIDE: usize = BLOCK.isqrt();

#[derive(Clone, Debug)]
pub(crate) struct Transpose {
    pub source: Place,
    pub target: Place,
    /// The source's rows and columns.
    pub size: [usize; 2],
}

cuda_struct! {
    pub(crate) struct TransposeItem {
        extent: BlockRange,
        source: PlaceRef,
        target: PlaceRef,
        rows: u32,
        columns: u32,
    }
}

impl Item for Transpose {
    const KERNEL: &'static str = "transpose";
    type Arguments = TransposeItem;

    /// Counting whole tiles.
    fn len(&self) -> usize {
        self.size.iter().map(|side| side.next_multiple_of(SIDE)).product()
    }

    fn arguments(&self, extent: BlockRange) -> TransposeItem {
        let (source, target) = (self.source.into(), self.target.into());
        let [rows, columns] = self.size.map(|side| side as u32);
        TransposeItem { extent, source, target, rows, columns }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.place(READ, self.source, self.size.iter().product());
        all.place(WRITE, self.target, self.size.iter().product());
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let [rows, columns] = self.size;
        let values = host.load(self.source, rows * columns)?;
        let turned = (0..values.len()).map(|index| values[index % rows * columns + index / rows]);
        host.store(self.target, &turned.collect::<Vec<_>>())
    }
}
