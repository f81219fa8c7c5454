//! The iteration alone, for those who write their own optimizer.

use super::programs::Programs;
use super::trial::try_kernels;
use crate::backend::{Bindings, Engine, KernelConfig};
use crate::plan::plan_orthogonalize;
use crate::{DType, Device, Error, Iteration, Options, Result, Route, Settings, Tensor};

/// Orthogonalises batches of matrices exactly as a step does, and keeps its plans and workspace.
pub struct Orthogonalizer {
    iteration: Iteration,
    settings: Settings,
    /// By the batch's size and shape, and whether products can use the input and the output as they are.
    programs: Programs<([usize; 3], [bool; 2])>,
}

impl Orthogonalizer {
    /// Of the settings, only the workspace and the kernels matter here.
    pub fn new(device: &Device, iteration: Iteration, settings: Settings) -> Result<Self> {
        let options = Options { iteration: iteration.clone(), ..Options::default() };
        if let Some(finding) = try_kernels(device, &options, &settings)? {
            eprintln!("orthostep: {finding}");
        }
        Self::trusting_kernels(device, iteration, settings)
    }

    /// For a caller that has checked any edited kernels.
    pub(crate) fn trusting_kernels(
        device: &Device,
        iteration: Iteration,
        settings: Settings,
    ) -> Result<Self> {
        Self::with_kernels(device, iteration, KernelConfig::load(&settings)?, settings)
    }

    pub(crate) fn with_kernels(
        device: &Device,
        iteration: Iteration,
        kernels: KernelConfig,
        settings: Settings,
    ) -> Result<Self> {
        iteration.validate()?;
        let programs = Programs::new(Engine::new(device, kernels, 1, 0)?);
        Ok(Self { iteration, settings, programs })
    }

    /// Rounds `input` to bf16, normalises and iterates each matrix, and rounds the result to the
    /// type of `output`. The last two axes are the matrix. There is no guard: a NaN gives NaNs.
    pub fn run(&mut self, input: &Tensor, output: &Tensor) -> Result<()> {
        let device = &self.programs.engine.device;
        if let Some(other) = [input, output].into_iter().find(|it| !device.reaches(it.memory())) {
            return Err(Error::tensor("to orthogonalize", format!("{other:?} is not on {device}")));
        }
        if input.shape() != output.shape() || input.overlaps(output) || output.overlaps_itself() {
            let reason =
                format!("{output:?} must have the shape of {input:?}, and elements of its own");
            return Err(Error::tensor("output", reason));
        }
        let matrices = Route::Stack.matrices("to orthogonalize", input.shape())?;
        let Some(first) = matrices.first() else { return Ok(()) };
        let size = [matrices.len(), first.rows, first.columns];
        let direct =
            [(input, DType::Bf16), (output, self.iteration.operand)].map(|(tensor, dtype)| {
                let aligned =
                    first.columns.is_multiple_of(8) && tensor.address().is_multiple_of(16);
                aligned && tensor.strides().is_none() && tensor.dtype() == dtype
            });

        let plan = || Ok(plan_orthogonalize(size, &self.iteration, &self.settings, direct));
        self.programs.select(&(size, direct), plan)?;
        self.programs.bind(Bindings::input_and_output(input, output))?.execute(None)
    }

    /// The product kernels of the last run.
    pub fn product_kernels(&self) -> Vec<String> {
        self.programs.product_kernels()
    }

    /// The memory held: scratch and tables.
    pub fn workspace_bytes(&self) -> usize {
        self.programs.ledger().workspace_bytes()
    }
}
