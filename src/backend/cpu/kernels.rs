//! The elementwise kernels, each named as in `cuda/`.

use bytemuck::Pod;
use half::bf16;

use crate::backend::{Bindings, Workspace};
use crate::kernel::{BLOCK, LANES};
use crate::plan::{
    Arena, Momentum, Move, Norms, Place, QkClip, Reduce, Role, SCALAR_BYTES, Slot, Span,
    SumSquares, Update,
};
use crate::{Memory, Result, Tensor};

pub(super) struct Kernels<'a> {
    pub bindings: &'a Bindings<'a>,
    pub workspace: &'a Workspace,
}

impl Kernels<'_> {
    pub fn momentum(&self, Momentum { span, direction, sums }: &Momentum) -> Result<()> {
        let rates = self.bindings.rates[span.tensor];
        let mut m = self.load_span(span, Role::Momentum)?;
        let mut d = self.load_span(span, Role::Gradient)?;
        for (m, d) in m.iter_mut().zip(&mut d) {
            let taken = rates.gain * *d;
            *m = rates.mu.mul_add(*m, taken);
            *d = if rates.nesterov != 0 { rates.mu.mul_add(*m, taken) } else { *m };
        }
        self.store_span(span, Role::Momentum, &m)?;
        direction.map_or(Ok(()), |direction| self.store(direction, &d))?;
        sums.map_or(Ok(()), |sums| self.write_scalars(sums, &block_sums(&d)))
    }

    pub fn sum_squares(&self, item: &SumSquares) -> Result<()> {
        self.write_scalars(item.sums, &block_sums(&self.load(item.source, item.count)?))
    }

    pub fn norms(&self, norms: &Norms) -> Result<()> {
        let sums: Vec<f64> = self.read_scalars(norms.sums, norms.matrices * norms.blocks)?;
        let factors = sums.chunks(norms.blocks).map(|sums| {
            let size = tree_sum(sums.iter().map(|&sum| [sum])).sqrt();
            let divisor = if size > norms.eps { size } else { norms.eps };
            let limit = (1u128 << 64) as f64;
            let coarse = if divisor > limit {
                1.0 / limit
            } else if divisor < 1.0 / limit {
                limit
            } else {
                1.0
            };
            [coarse as f32, if size == 0.0 { 0.0 } else { (1.0 / (divisor * coarse)) as f32 }]
        });
        self.write_scalars(norms.factors, &factors.collect::<Vec<_>>())
    }

    pub fn normalise(&self, moves: &[Move], factors: usize) -> Result<()> {
        let factors: Vec<[f32; 2]> = self.read_scalars(factors, moves.len())?;
        moves.iter().zip(factors).try_for_each(|(item, [coarse, fine])| {
            let mut x = self.load(item.source, item.count)?;
            x.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32() * coarse * fine);
            self.store(item.target, &x)
        })
    }

    pub fn copy(&self, item: &Move) -> Result<()> {
        self.store(item.target, &self.load(item.source, item.count)?)
    }

    pub fn update(&self, Update { span, source, scale }: &Update) -> Result<()> {
        let rates = self.bindings.rates[span.tensor];
        let rate = (rates.lr * scale) as f32;
        let u = self.load(*source, span.elements.len())?;
        self.change_weights(span, |index, w| (-rate).mul_add(u[index], w * rates.decay))
    }

    pub fn adamw(&self, span: &Span) -> Result<()> {
        let rates = self.bindings.rates[span.tensor];
        let g = self.load_span(span, Role::Gradient)?;
        let mut m = self.load_span(span, Role::Momentum)?;
        let mut v = self.load_span(span, Role::Variance)?;
        self.change_weights(span, |i, w| {
            m[i] = rates.gain.mul_add(g[i] - m[i], m[i]);
            v[i] = (rates.gain2 * g[i]).mul_add(g[i], rates.beta2 * v[i]);
            let u = m[i] / (v[i].sqrt() / rates.correction + rates.eps);
            (-rates.lr as f32).mul_add(u, w * rates.decay)
        })?;
        self.store_span(span, Role::Momentum, &m)?;
        self.store_span(span, Role::Variance, &v)
    }

    pub fn qk_clip(&self, item: &QkClip) -> Result<()> {
        match self.bindings.clip_factors[item.factor] {
            1.0 => Ok(()),
            factor => self.change_weights(&item.span, |_, w| w * factor),
        }
    }

    pub fn reduce(&self, reduce: &Reduce) -> Result<()> {
        let Reduce { source, stride, terms, divisor, target, count } = *reduce;
        let mut sums = self.load(source, count)?;
        for rank in 1..terms {
            let term = self.load(Place { start: source.start + rank * stride, ..source }, count)?;
            sums.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
        }
        sums.iter_mut().for_each(|sum| *sum /= divisor);
        self.store(target, &sums)
    }

    /// Reads the master copy if there is one, and writes both.
    fn change_weights(&self, span: &Span, mut new: impl FnMut(usize, f32) -> f32) -> Result<()> {
        let has_master = self.tensor(span.place(Role::Master).slot).is_ok();
        let mut w = self.load_span(span, if has_master { Role::Master } else { Role::Weight })?;
        w.iter_mut().enumerate().for_each(|(index, w)| *w = new(index, *w));
        if has_master {
            self.store_span(span, Role::Master, &w)?;
        }
        self.store_span(span, Role::Weight, &w)
    }
}

/// Memory access.
impl Kernels<'_> {
    fn tensor(&self, slot: Slot) -> Result<Tensor> {
        match slot {
            Slot::Tensor(tensor, role) => self.bindings.get(tensor, role).cloned(),
            Slot::Workspace(arena, dtype) => {
                let memory = &self.workspace[arena as usize];
                Tensor::view(memory, dtype, 0, &[memory.len() / dtype.bytes()], None)
            }
        }
    }

    fn scratch(&self) -> &Memory {
        &self.workspace[Arena::Scratch as usize]
    }

    pub(super) fn load(&self, place: Place, count: usize) -> Result<Vec<f32>> {
        let (tensor, mut values) = (self.tensor(place.slot)?, Vec::with_capacity(count));
        place.runs(count).try_for_each(|run| tensor.load(run, &mut values)).map(|()| values)
    }

    /// Rounds to the place's type.
    pub(super) fn store(&self, place: Place, values: &[f32]) -> Result<()> {
        let (tensor, mut done) = (self.tensor(place.slot)?, 0);
        place.runs(values.len()).try_for_each(|run| {
            done += run.len();
            tensor.store(run.start, &values[done - run.len()..done])
        })
    }

    fn load_span(&self, span: &Span, role: Role) -> Result<Vec<f32>> {
        self.load(span.place(role), span.elements.len())
    }

    fn store_span(&self, span: &Span, role: Role, values: &[f32]) -> Result<()> {
        self.store(span.place(role), values)
    }

    fn read_scalars<T: Pod>(&self, start: usize, count: usize) -> Result<Vec<T>> {
        self.scratch().with_host(start..start + count * SCALAR_BYTES, bytemuck::pod_collect_to_vec)
    }

    fn write_scalars<T: Pod>(&self, start: usize, scalars: &[T]) -> Result<()> {
        self.scratch().device().write(self.scratch(), start, bytemuck::cast_slice(scalars))
    }
}

fn block_sums(d: &[f32]) -> Vec<f64> {
    let square = |&d: &f32| bf16::from_f32(d).to_f64() * bf16::from_f32(d).to_f64();
    d.chunks(BLOCK)
        .map(|block| tree_sum(block.chunks(4).map(|quad| quad.iter().map(square))))
        .collect()
}

/// Each lane in turn adds one run of values, and then neighbours are added in pairs.
fn tree_sum(runs: impl Iterator<Item = impl IntoIterator<Item = f64>>) -> f64 {
    let mut lanes = [0.0; LANES];
    for (turn, run) in runs.enumerate() {
        run.into_iter().for_each(|value| lanes[turn % LANES] += value);
    }
    for distance in (0..LANES.ilog2()).map(|level| 1 << level) {
        (0..LANES).step_by(2 * distance).for_each(|lane| lanes[lane] += lanes[lane + distance]);
    }
    lanes[0]
}
