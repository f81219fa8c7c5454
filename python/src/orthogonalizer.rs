//! The iteration alone, and the trial of edited kernels.

use std::path::PathBuf;

use orthostep::Settings;
use pyo3::prelude::*;

use crate::device::Device;
use crate::error::OrRaise;
use crate::options::{GroupOptions, RunSettings};
use crate::views::Views;

/// Keeps its plans and its workspace.
#[pyclass(module = "orthostep._native")]
pub struct Orthogonalizer(orthostep::Orthogonalizer, orthostep::Device);

#[pymethods]
impl Orthogonalizer {
    /// The package has tried any edited kernels itself.
    #[new]
    fn new(device: &Device, options: GroupOptions, kernel_dir: Option<PathBuf>) -> PyResult<Self> {
        let (iteration, mut settings) =
            (options.parse().or_raise()?.iteration, Settings::default());
        (settings.kernel_dir, settings.inexact) = (kernel_dir, true);
        let made = orthostep::Orthogonalizer::new(&device.0, iteration, settings);
        Ok(Self(made.or_raise()?, device.0.clone()))
    }

    fn run(&mut self, py: Python, input: Bound<PyAny>, output: Bound<PyAny>) -> PyResult<()> {
        let views = Views::new(vec![Some(input), Some(output)])?;
        let both = views.tensors(py, &self.1, &["to orthogonalize"; 2]).or_raise()?;
        py.detach(|| self.0.run(&both[0], &both[1])).or_raise()
    }

    fn kernels(&self) -> Vec<String> {
        self.0.product_kernels()
    }
}

/// What to tell a caller whose edited kernels change the bits under a group's options.
#[pyfunction]
pub fn try_kernels(
    py: Python,
    device: &Device,
    options: GroupOptions,
    settings: RunSettings,
) -> PyResult<Option<String>> {
    py.detach(|| orthostep::try_kernels(&device.0, &options.parse()?, &settings.parse()?))
        .or_raise()
}
