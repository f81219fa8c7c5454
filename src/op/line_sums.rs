//! The sum of U² over each row of a matrix, or each column. With weights, those of W·U and W² too.

use super::*;

/// The lines that a thread block takes, and the lanes that each is dealt out to.
const SIDE: usize = LANES.isqrt();

/// The rows or the columns of a matrix, as it is stored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lines {
    pub rows: usize,
    pub columns: usize,
    pub are_rows: bool,
}

impl Lines {
    pub fn count(self) -> usize {
        if self.are_rows { self.rows } else { self.columns }
    }

    pub fn elements(self) -> usize {
        self.rows * self.columns
    }

    pub fn length(self) -> usize {
        self.elements() / self.count()
    }

    /// The elements from one line to the next, and within a line.
    fn steps(self) -> [usize; 2] {
        if self.are_rows { [self.columns, 1] } else { [1, self.columns] }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LineSums {
    pub u: Place,
    pub weights: Option<Place>,
    pub lines: Lines,
    /// The byte of the scratch where the lists of sums go, one after another.
    pub sums: usize,
}

cuda_struct! {
    pub(crate) struct LineSumsItem {
        extent: BlockRange,
        u: PlaceRef,
        weights: PlaceRef,
        sums: u64,
        lines: u32,
        length: u32,
        line_step: u32,
        step: u32,
    }
}

impl Item for LineSums {
    const KERNEL: &'static str = "line_sums";
    type Arguments = LineSumsItem;

    /// As many as give it a thread block for each [`SIDE`] lines.
    fn len(&self) -> usize {
        self.lines.count().div_ceil(SIDE) * BLOCK
    }

    fn arguments(&self, extent: BlockRange) -> LineSumsItem {
        let (u, weights) = (self.u.into(), self.weights.map_or(PlaceRef::NOWHERE, PlaceRef::from));
        let [line_step, step] = self.lines.steps().map(|step| step as u32);
        let (lines, length) = (self.lines.count() as u32, self.lines.length() as u32);
        LineSumsItem { extent, u, weights, sums: self.sums as u64, lines, length, line_step, step }
    }

    fn accesses(&self, all: &mut Accesses) {
        let places = self.weights.into_iter().chain([self.u]);
        places.for_each(|place| all.place(READ, place, self.lines.elements()));
        let lists = if self.weights.is_some() { 3 } else { 1 };
        all.bytes(WRITE, Arena::Scratch, self.sums, lists * self.lines.count() * SUM_BYTES);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let (lines, [line_step, step]) = (self.lines, self.lines.steps());
        let u = host.load(self.u, lines.elements())?;
        let w = self.weights.map(|place| host.load(place, lines.elements())).transpose()?;
        let pairs = [(&u, &u)].into_iter().chain(w.iter().flat_map(|w| [(w, &u), (w, w)]));
        let sums = pairs.flat_map(|(a, b)| {
            (0..lines.count()).map(move |line| {
                let mut lanes = [0.0; SIDE];
                for k in 0..lines.length() {
                    let at = line * line_step + k * step;
                    lanes[k % SIDE] += f64::from(a[at]) * f64::from(b[at]);
                }
                add_neighbours(lanes)
            })
        });
        host.write_values(self.sums, &sums.collect::<Vec<_>>())
    }
}
