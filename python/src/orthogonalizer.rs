//! The iteration alone.

use orthostep::Settings;
use pyo3::prelude::*;

use crate::device::{Device, View};
use crate::error::OrRaise;
use crate::options::GroupOptions;

/// Keeps its plans and its workspace.
#[pyclass(module = "orthostep._native")]
pub struct Orthogonalizer(orthostep::Orthogonalizer, orthostep::Device);

#[pymethods]
impl Orthogonalizer {
    #[new]
    fn new(device: &Device, options: GroupOptions) -> PyResult<Self> {
        let iteration = options.parse().or_raise()?.iteration;
        let made = orthostep::Orthogonalizer::new(&device.0, iteration, Settings::default());
        Ok(Self(made.or_raise()?, device.0.clone()))
    }

    fn run(&mut self, py: Python, input: View, output: View) -> PyResult<()> {
        let [input, output] = [input, output].map(|view| view.on(&self.1, "to orthogonalize"));
        let (input, output) = (input.or_raise()?, output.or_raise()?);
        py.detach(|| self.0.run(&input, &output)).or_raise()
    }

    fn kernels(&self) -> Vec<String> {
        self.0.product_kernels()
    }
}
