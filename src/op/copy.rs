//! Moves rectangles between matrices and exchange buffers, or to the caller's output.

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct Move {
    pub source: Place,
    pub target: Place,
    pub count: usize,
}

cuda_struct! {
    pub(crate) struct MoveItem {
        extent: BlockRange,
        source: PlaceRef,
        target: PlaceRef,
    }
}

impl Item for Move {
    const KERNEL: &'static str = "copy";
    type Arguments = MoveItem;

    fn len(&self) -> usize {
        self.count
    }

    fn arguments(&self, extent: BlockRange) -> MoveItem {
        MoveItem { extent, source: self.source.into(), target: self.target.into() }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.place(READ, self.source, self.count);
        all.place(WRITE, self.target, self.count);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        host.store(self.target, &host.load(self.source, self.count)?)
    }
}
