//! What an operation's CPU body works on.

use bytemuck::Pod;
use half::bf16;

use super::{Place, Role, Span, StepOptions, StepScalars, Stream};
use crate::{DType, Result, TensorCore};

/// One run's memory and numbers, as the CPU backend holds them.
pub(crate) trait Host: Sync {
    /// Whose rounding products follow.
    fn tensor_core(&self) -> TensorCore;

    fn scalars(&self, tensor: usize) -> StepScalars;

    fn options(&self, tensor: usize) -> StepOptions;

    /// Where each of these elements is in the whole tensor.
    fn positions(&self, span: &Span) -> Vec<usize>;

    fn clip_factor(&self, index: usize) -> f32;

    /// `None` if the place's slot has no memory.
    fn dtype(&self, place: Place) -> Option<DType>;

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

    pub fn write_values<T: Pod>(&self, start: usize, values: &[T]) -> Result<()> {
        self.write_scratch(start, bytemuck::cast_slice(values))
    }

    /// The gradient, as clipping leaves it.
    pub fn load_gradient(&self, span: &Span) -> Result<Vec<f32>> {
        let factor = self.options(span.tensor).gradient_factor;
        Ok(self.load_span(span, Role::Gradient)?.into_iter().map(|g| g * factor).collect())
    }

    /// As `Positions` in `cuda/positions.cuh`, for values that are about to be stored in this buffer.
    pub fn round_if_stochastic(&self, span: &Span, role: Role, stream: Stream, values: &mut [f32]) {
        let options = self.options(span.tensor);
        if options.stochastic != 0 && self.dtype(span.place(role)) == Some(DType::Bf16) {
            for (value, position) in values.iter_mut().zip(self.positions(span)) {
                *value = options.round_stochastically(*value, stream, position);
            }
        }
    }

    /// As `Weights` in `cuda/elementwise.cuh`: reads the master copy if there is one, and writes both.
    pub fn change_weights(&self, span: &Span, new: impl FnMut(usize, f32) -> f32) -> Result<()> {
        self.store_weights(span, &self.changed_weights(span, new)?)
    }

    /// The same for a rule's update, which may round stochastically.
    pub fn update_weights(&self, span: &Span, new: impl FnMut(usize, f32) -> f32) -> Result<()> {
        let mut w = self.changed_weights(span, new)?;
        self.round_if_stochastic(span, self.precise(span), Stream::Weight, &mut w);
        self.store_weights(span, &w)
    }

    /// The buffer that a step reads the weight from.
    fn precise(&self, span: &Span) -> Role {
        self.dtype(span.place(Role::Master)).map_or(Role::Weight, |_| Role::Master)
    }

    fn changed_weights(
        &self,
        span: &Span,
        mut new: impl FnMut(usize, f32) -> f32,
    ) -> Result<Vec<f32>> {
        let mut w = self.load_span(span, self.precise(span))?;
        if self.precise(span) == Role::Master && self.scalars(span.tensor).follow_weights != 0 {
            let pairs = w.iter_mut().zip(self.load_span(span, Role::Weight)?);
            let written =
                pairs.filter(|(master, weight)| bf16::from_f32(**master).to_f32() != *weight);
            written.for_each(|(master, weight)| *master = weight);
        }
        Ok(w.into_iter().enumerate().map(|(index, w)| new(index, w)).collect())
    }

    fn store_weights(&self, span: &Span, w: &[f32]) -> Result<()> {
        if self.precise(span) == Role::Master {
            self.store(span.place(Role::Master), w)?;
        }
        self.store(span.place(Role::Weight), w)
    }
}
