//! The caller's own function, in place of the normalisation and the iteration. It has no kernel.

use super::*;

/// One call, on a batch of whole matrices in the scratch. U may take the very place of d.
#[derive(Clone, Debug)]
pub(crate) struct FunctionCall {
    pub count: usize,
    /// bf16, with no gaps between rows, however long they are.
    pub d: Matrices,
    pub u: Matrices,
}

impl Operation for FunctionCall {
    const NAME: &'static str = "function";

    fn accesses(&self, all: &mut Accesses) {
        let in_place = self.d.start == self.u.start;
        for (writes, batch) in [(READ, self.d), (WRITE, self.u)].into_iter().skip(in_place.into()) {
            let len = batch.rows * batch.columns;
            (0..self.count).for_each(|index| all.place(writes, batch.matrix(index), len));
        }
    }
}
