//! X = d / max(‖d‖, eps), rounded to the operand type.

use half::bf16;

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct Normalise {
    /// One for each matrix of a batch, or for one shard of each. X may take the very place of d.
    pub moves: Vec<Move>,
    /// Move i takes the i-th pair of factors, from this byte of the scratch on.
    pub factors: usize,
    /// The same sources, if they are a batch of bf16 that the products after this overwrite only
    /// element for element, if at all. A product kernel may then normalise as it loads.
    pub sources: Option<Matrices>,
}

impl Operation for Normalise {
    const NAME: &'static str = "normalise";

    fn layouts() -> Vec<StructLayout> {
        Vec::<Move>::layouts()
    }

    fn accesses(&self, all: &mut Accesses) {
        all.bytes(READ, Arena::Scratch, self.factors, self.moves.len() * SUM_BYTES);
        for item in &self.moves {
            let in_place = matches!(item.source.slot, Slot::Workspace(Arena::Scratch, _))
                && item.source == Place { slot: item.source.slot, ..item.target };
            if in_place { all.place(WRITE, item.target, item.count) } else { item.accesses(all) }
        }
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let factors: Vec<[f32; 2]> = host.read_values(self.factors, self.moves.len())?;
        self.moves.iter().zip(factors).try_for_each(|(item, [coarse, fine])| {
            let mut x = host.load(item.source, item.count)?;
            x.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32() * coarse * fine);
            host.store(item.target, &x)
        })
    }

    fn launch(&self, tables: &mut Tables, ops: Range<usize>) -> Option<Launch> {
        let factors = self.factors as u64;
        let factors = move |at: &Addresses| Some(at.scratch + factors);
        Some(launch_items(&self.moves, tables, ops, Self::NAME, factors))
    }
}
