//! The optimizer of the tensors that share a device and a set of ranks.

use std::collections::HashMap;

use orthostep::{Error, Group, Optimizer, Outcome, Parameter, State, Tensor};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::device::{Device, StateBuffer};
use crate::error::{OrRaise, call_back};
use crate::model::{Axis, Layer, qk_clip, sharding};
use crate::options::{GroupOptions, RunSettings};
use crate::transport::Transport;
use crate::views::Views;

/// A name, a route, the whole shape, the mesh's axes and the rank at each position.
#[derive(FromPyObject)]
pub struct ParameterSpec(String, String, Vec<usize>, Vec<Axis>, Vec<usize>);

impl ParameterSpec {
    fn with_weight(self, weight: &Tensor) -> Result<Parameter, Error> {
        let Self(name, route, shape, axes, ranks) = self;
        let sharding = sharding(&axes).and_then(|sharding| sharding.with_ranks(&ranks));
        let sharding = sharding
            .map_err(|error| Error::Tensor { name: name.clone(), reason: error.to_string() })?;
        Ok(Parameter::new(name, weight).route(route.parse()?).sharded(&shape, sharding))
    }
}

/// An optimizer, with its parameters' names in the order of a step's gradients.
#[pyclass(module = "orthostep._native")]
pub struct Engine {
    optimizer: Optimizer,
    device: orthostep::Device,
    names: Vec<String>,
}

impl Engine {
    fn state_of(&self, name: &str) -> PyResult<&State> {
        self.optimizer.state(name).ok_or_else(|| PyKeyError::new_err(name.to_owned()))
    }

    fn gradients(&self, py: Python, views: &Views) -> Result<Vec<Option<Tensor>>, Error> {
        views.optional_tensors(py, &self.device, &self.names)
    }
}

#[pymethods]
impl Engine {
    /// `weights` has this rank's block of each parameter, group by group. `function` takes a batch's directions
    /// and the buffer for their updates.
    #[new]
    #[pyo3(signature = (device, groups, weights, settings, clip, transport, defers_state, function = None))]
    #[expect(clippy::too_many_arguments, reason = "one for each of the builder's parts")]
    fn new(
        py: Python,
        device: &Device,
        groups: Vec<(GroupOptions, Vec<ParameterSpec>)>,
        weights: &Views,
        settings: RunSettings,
        clip: Option<(f64, Vec<Layer>)>,
        transport: Option<&Transport>,
        defers_state: bool,
        function: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let device = device.0.clone();
        let names: Vec<_> =
            groups.iter().flat_map(|group| &group.1).map(|given| given.0.clone()).collect();
        let weights = weights.tensors(py, &device, &names);
        let build = || {
            let mut builder = Optimizer::builder(&device);
            if settings.capturable {
                builder = builder.capturable();
            }
            builder = builder.settings(settings.parse()?);
            let mut weights = weights?.into_iter();
            // The builder validates the options, and tells the other ranks if they are bad.
            for (options, given) in groups {
                let parameters = given.into_iter().zip(&mut weights);
                let parameters = parameters.map(|(given, weight)| given.with_weight(&weight));
                builder = builder
                    .group(Group::new(options.translate()?, parameters.collect::<Result<_, _>>()?));
            }
            if let Some((threshold, layers)) = clip {
                builder = builder.qk_clip(qk_clip(threshold, layers));
            }
            if defers_state {
                builder = builder.defer_state();
            }
            if let Some(function) = function {
                builder = builder.orthogonalizer(Box::new(move |d, u| call(&function, d, u)));
            }
            transport
                .into_iter()
                .fold(builder, |builder, transport| builder.transport(transport.0.clone()))
                .build()
        };
        let optimizer = py.detach(build).or_raise()?;
        Ok(Self { optimizer, device, names })
    }

    fn allocate_state(&mut self, py: Python) -> PyResult<()> {
        py.detach(|| self.optimizer.allocate_state()).or_raise()
    }

    fn set_options(&mut self, group: usize, options: GroupOptions) -> PyResult<()> {
        options.parse().and_then(|options| self.optimizer.set_options(group, options)).or_raise()
    }

    fn set_offload(&mut self, py: Python, mode: &str) -> PyResult<()> {
        py.detach(|| self.optimizer.set_offload(mode.parse()?)).or_raise()
    }

    fn begin_fetch(&mut self, py: Python, names: Vec<String>) -> PyResult<()> {
        py.detach(|| self.optimizer.begin_fetch(&borrowed(&names))).or_raise()
    }

    fn begin_write_back(&mut self, py: Python, names: Vec<String>) -> PyResult<()> {
        py.detach(|| self.optimizer.begin_write_back(&borrowed(&names))).or_raise()
    }

    /// Of these parameters, or of all.
    #[pyo3(signature = (names = None))]
    fn finish_write_back(&mut self, py: Python, names: Option<Vec<String>>) -> PyResult<()> {
        let names = borrowed(names.as_ref().unwrap_or(&self.names));
        py.detach(|| self.optimizer.finish_write_back(&names)).or_raise()
    }

    fn set_early_write_back(&mut self, names: Vec<String>) -> PyResult<()> {
        self.optimizer.set_early_write_back(&borrowed(&names)).or_raise()
    }

    fn fetched_bytes(&self) -> usize {
        self.optimizer.fetched_bytes()
    }

    /// The rates, the logits and the status of a capturable engine.
    fn device_numbers(&self) -> PyResult<[StateBuffer; 3]> {
        Ok(self.optimizer.device_numbers().or_raise()?.map(StateBuffer))
    }

    fn queue_step(
        &mut self,
        py: Python,
        views: &Views,
        device_rates: Vec<bool>,
        has_logits: bool,
    ) -> PyResult<()> {
        let (tensors, optimizer) = (self.gradients(py, views), &mut self.optimizer);
        py.detach(|| {
            let tensors = tensors.as_ref().map_err(|it| optimizer.refuse_queued(it.clone()))?;
            let gradients: Vec<_> = tensors.iter().map(Option::as_ref).collect();
            optimizer.queue_step(&gradients, &device_rates, has_logits)
        })
        .or_raise()
    }

    /// Stands in for `queue_step` on a rank that found bad input. The caller raises its own exception.
    fn refuse_queued(&mut self, py: Python, reason: String) {
        py.detach(|| self.optimizer.refuse_queued(Error::Transport(reason)));
    }

    /// The tensor that made the guard skip the last step, and how many steps it has skipped.
    fn read_back(&mut self, py: Python) -> PyResult<(Option<String>, u64)> {
        py.detach(|| self.optimizer.read_back()).or_raise()
    }

    fn move_weights(&mut self, py: Python, views: &Views) -> PyResult<()> {
        let weights = views.tensors(py, &self.device, &self.names).or_raise()?;
        let moved = Vec::from_iter(borrowed(&self.names).into_iter().zip(weights));
        self.optimizer.move_weights(&moved).or_raise()
    }

    /// A parameter's buffers, under the library's names for them.
    fn state(&self, name: &str) -> PyResult<HashMap<&'static str, StateBuffer>> {
        let buffers = self.state_of(name)?.buffers();
        Ok(buffers.map(|(name, buffer)| (name, StateBuffer(buffer.clone()))).collect())
    }

    fn steps(&self, name: &str) -> PyResult<u64> {
        Ok(self.state_of(name)?.steps)
    }

    fn set_steps(&mut self, name: &str, steps: u64) -> PyResult<()> {
        self.optimizer.set_steps(name, steps).or_raise()
    }

    fn grad_norm(&self) -> Option<f64> {
        self.optimizer.grad_norm()
    }

    fn refresh_masters(&mut self, py: Python) -> PyResult<()> {
        py.detach(|| self.optimizer.refresh_masters()).or_raise()
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.optimizer.synchronize()).or_raise()
    }

    fn kernels(&self) -> Vec<String> {
        self.optimizer.product_kernels()
    }

    /// The bytes of state on the device, of workspace and staging, and of pinned state.
    fn ledger(&self) -> (usize, usize, usize) {
        let ledger = self.optimizer.ledger();
        (ledger.state_bytes, ledger.device_bytes() - ledger.state_bytes, ledger.pinned_bytes)
    }
}

fn borrowed(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

fn call(function: &Py<PyAny>, directions: &Tensor, updates: &Tensor) -> Result<(), Error> {
    let buffers = (StateBuffer(directions.clone()), StateBuffer(updates.clone()));
    let batch = directions.shape();
    call_back(
        |py| function.call1(py, buffers).map(drop),
        |reason| Error::Driver { call: format!("the orthogonalizer on {batch:?}"), reason },
    )
}

type StepArguments<'py> = (PyRefMut<'py, Engine>, PyRef<'py, Views>, Option<Vec<Vec<f32>>>);

/// Steps all the engines or none. Returns the tensor that made the guard skip the step, if one did.
#[pyfunction]
pub fn step(py: Python, parts: Vec<StepArguments>) -> PyResult<Option<String>> {
    let (mut engines, mut tensors, mut logits) = (Vec::new(), Vec::new(), Vec::new());
    for (engine, views, layers) in parts {
        tensors.push(engine.gradients(py, &views));
        engines.push(engine);
        logits.push(layers);
    }
    let tensors: Result<Vec<Vec<Option<Tensor>>>, Error> = tensors.into_iter().collect();
    let tensors = tensors.map_err(|error| refuse_together(py, &mut engines, error)).or_raise()?;
    let gradients: Vec<Vec<_>> =
        tensors.iter().map(|own| own.iter().map(Option::as_ref).collect()).collect();
    let logits: Vec<Option<Vec<&[f32]>>> =
        logits.iter().map(|own| Some(own.as_ref()?.iter().map(Vec::as_slice).collect())).collect();
    let arguments = engines.iter_mut().zip(&gradients).zip(&logits);
    let mut parts: Vec<_> = arguments
        .map(|((engine, gradients), logits)| {
            (&mut engine.optimizer, &gradients[..], logits.as_deref())
        })
        .collect();
    match py.detach(|| Optimizer::step_together(&mut parts)).or_raise()? {
        Outcome::Skipped { tensor } => Ok(Some(tensor)),
        _ => Ok(None),
    }
}

/// Stands in for [`step`] on a rank that found bad input, and makes the other ranks' steps fail.
/// The caller raises its own exception.
#[pyfunction]
pub fn refuse(py: Python, mut engines: Vec<PyRefMut<Engine>>, reason: String) {
    // This kind of error adds no words to the reason. If the other ranks cannot be told, the
    // transport has failed, and the next step says so.
    refuse_together(py, &mut engines, Error::Transport(reason));
}

fn refuse_together(py: Python, engines: &mut [PyRefMut<Engine>], error: Error) -> Error {
    let mut optimizers: Vec<_> = engines.iter_mut().map(|it| &mut it.optimizer).collect();
    py.detach(|| Optimizer::refuse_together(&mut optimizers, error))
}
