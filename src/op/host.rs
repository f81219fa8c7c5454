//! What an operation's CPU body works on.

use bytemuck::Pod;
use half::bf16;

use super::{Place, Role, Span, StepScalars};
use crate::{Result, TensorCore};

/// One run's memory and numbers, as the CPU backend holds them.
pub(crate) trait Host: Sync {
    /// Whose rounding products follow.
    fn tensor_core(&self) -> TensorCore;

    fn scalars(&self, tensor: usize) -> StepScalars;

    fn clip_factor(&self, index: usize) -> f32;

    /// Whether the place's slot has any memory.
    fn is_bound(&self, place: Place) -> bool;

    /// Widens the first `count` elements of a place.
    fn load(&self, place: Place, count: usize) -> Result<Vec<f32>>;

    /// Rounds to the place's type.
    fn store(&self, place: Place, values: &[f32]) -> Result<()>;

    fn read_scratch(&self, start: usize, len: usize) -> Result<Vec<u8>>;

    fn write_scratch(&self, start: usize, bytes: &[u8]) -> Result<()>;

    /// Lowers the guard's verdict to this tensor.
    fn refuse(&self, tensor: usize) -> Result<()>;
}

impl dyn Host + '_ {
    pub fn load_span(&self, span: &Span, role: Role) -> Result<Vec<f32>> {
        self.load(span.place(role), span.elements.len())
    }

    /// `count` values from this byte of the scratch on.
    pub fn read_values<T: Pod>(&self, start: usize, count: usize) -> Result<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(&self.read_scratch(start, count * size_of::<T>())?))
    }

    /// As `Weights` in `cuda/elementwise.cuh`: reads the master copy if there is one, and writes both.
    pub fn change_weights(
        &self,
        span: &Span,
        mut new_value: impl FnMut(usize, f32) -> f32,
    ) -> Result<()> {
        let has_master = self.is_bound(span.place(Role::Master));
        let mut w = self.load_span(span, if has_master { Role::Master } else { Role::Weight })?;
        if has_master && self.scalars(span.tensor).follow_weights != 0 {
            let pairs = w.iter_mut().zip(self.load_span(span, Role::Weight)?);
            let written =
                pairs.filter(|(master, weight)| bf16::from_f32(**master).to_f32() != *weight);
            written.for_each(|(master, weight)| *master = weight);
        }
        w.iter_mut().enumerate().for_each(|(index, w)| *w = new_value(index, *w));
        if has_master {
            self.store(span.place(Role::Master), &w)?;
        }
        self.store(span.place(Role::Weight), &w)
    }
}
