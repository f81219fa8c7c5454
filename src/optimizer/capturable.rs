//! A step that the host does not wait for, and that a CUDA graph can capture.
//!
//! The host launches every step. The device holds the verdict, the counts, the rates and the clip
//! factors, and its kernels do nothing to the tensors in a step that is skipped. These calls are for the
//! Python package, and not part of the API.

use std::time::Duration;

use super::bind::bindings;
use super::fingerprint::AtStep;
use super::parameters::{Gradient, ParameterTable};
use super::step::stopped_part_way;
use super::{Optimizer, Rank};
use crate::backend::Decider;
use crate::device::driver::Event;
use crate::device::trace::in_range;
use crate::op::{Fault, NO_INDEX, StepOptions, TensorRates};
use crate::transport::Fingerprint;
use crate::util::digest;
use crate::{Error, Result, Tensor};

impl Optimizer {
    /// Each group's rate as the bytes of an f64, and the layers' logits end to end, which the caller
    /// writes before a step. The third starts with the last step's norm.
    #[doc(hidden)]
    pub fn device_numbers(&self) -> Result<[Tensor; 3]> {
        decider(&self.rank)?.shared()
    }

    /// Queues a step. `device_rates` says which groups take their rates from the device. A fault that
    /// only the device can see skips its step, and is the error of a later call.
    #[doc(hidden)]
    pub fn queue_step(
        &mut self,
        gradients: &[Gradient],
        device_rates: &[bool],
        has_logits: bool,
    ) -> Result<()> {
        self.check_earlier_steps()?;
        let logits = has_logits.then(|| self.rank.query_heads().unwrap_or_default());
        let gradients = match self.rank.check(gradients, logits, &self.world) {
            Ok(gradients) => gradients,
            Err(error) => return Err(self.refuse_queued(error)),
        };
        match in_range("orthostep", || self.launch(&gradients, device_rates, has_logits)) {
            Ok(None) => {
                self.rank.note_step();
                Ok(())
            }
            Ok(Some(fault)) => Err(self.report(fault)),
            Err(error) => Err(self.give_up(&error)),
        }
    }

    /// Stands in for [`Self::queue_step`] on a rank whose arguments are bad, and returns the error.
    /// Other ranks do not wait to hear of it, so unless they all refuse too, none can go on.
    #[doc(hidden)]
    pub fn refuse_queued(&mut self, error: Error) -> Error {
        let is_captured = self.rank.programs.engine.device.is_capturing() == Ok(true);
        if self.world.size() == 1 || is_captured || self.broken.is_some() {
            return error;
        }
        if decider(&self.rank).and_then(|decider| decider.refuse(&self.world)) != Ok(true) {
            self.give_up(&error);
        }
        error
    }

    /// Waits for the steps so far, and takes their counts from the device. Returns the tensor that made
    /// the guard skip the last, if one did, and how many it has skipped.
    #[doc(hidden)]
    pub fn read_back(&mut self) -> Result<(Option<String>, u64)> {
        // After a fault, exchanges may be queued that no other rank answers. Reporting it ends them.
        let end =
            self.rank.programs.engine.device.record_event()?.filter(|_| self.world.size() > 1);
        while end.as_ref().map_or(Ok(true), Event::is_done) == Ok(false) {
            self.check_earlier_steps()?;
            std::thread::sleep(Duration::from_micros(50));
        }
        let (status, counts) = decider(&self.rank)?.read()?;
        self.check_earlier_steps()?;
        let states = self.rank.store.states.iter_mut();
        states.zip(counts).for_each(|(state, steps)| state.steps = steps);
        let bad = self.rank.table.specs.get(status.verdict as usize);
        Ok((bad.map(|spec| spec.name.clone()), status.skipped_steps))
    }

    /// Returns a fault, if the host has come to know of one before the plan is launched.
    fn launch(
        &mut self,
        gradients: &[Gradient],
        device_rates: &[bool],
        has_logits: bool,
    ) -> Result<Option<Fault>> {
        let Self { rank, world, captured, .. } = self;
        let Rank { table, store, settings, programs, fetched, decider, .. } = rank;
        let decider = decider.as_mut().ok_or_else(not_capturable)?;
        let mut run = programs.bind(bindings((table, settings), (store, fetched), gradients))?;

        let present = gradients.iter().map(Option::is_some).collect();
        let fingerprint = AtStep { table, present, logits: has_logits.then_some(&[]) };
        let digest = if world.size() > 1 { short_digest(&fingerprint) } else { 0 };
        let tensors = tensor_rates(table, &fingerprint.present, device_rates);
        decider.vote((&run, world), &tensors, digest, has_logits)?;

        // Growing the exchanges is collective, so this once the host waits to see that all will.
        let must_stop = run.lacks_exchanges() && !decider.is_faultless()?;
        if run.lacks_exchanges() && !must_stop {
            run = run.prepare_exchanges(world)?;
        }
        decider.decide(&mut run, has_logits)?;
        let device = &run.engine.device;
        if must_stop {
            device.synchronize()?;
        }
        // A GPU's fault is left for a later call, as the other ranks may have launched by now.
        if (must_stop || device.stream().is_none())
            && let Some(fault) = decider.fault()?
        {
            return Ok(Some(fault));
        }

        if device.is_capturing()? {
            captured.extend(run.workspace().map(|memory| (memory.address(), memory.clone())));
        }
        table.weights.iter().try_for_each(|weight| weight.memory().begin_change(device))?;
        fetched.join()?;
        run.execute(world.transport()).map(|()| None)
    }

    fn check_earlier_steps(&mut self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)?;
        if self.rank.programs.engine.device.is_capturing()? {
            return Ok(());
        }
        // A rank that has seen a fault gives up its transport, so the fault is the cause to name.
        decider(&self.rank)?.fault()?.map_or(Ok(()), |fault| Err(self.report(fault)))?;
        self.world.check().map_err(|error| self.give_up(&error))
    }

    /// Ranks learn of a fault at different steps, so several cannot go on after one.
    fn report(&mut self, fault: Fault) -> Error {
        let effect = "so a step was not taken";
        let error = match fault {
            Fault::BadRate => {
                Error::option("lr", format!("a tensor's rate was negative or not finite, {effect}"))
            }
            Fault::Disagreement => Error::Disagreement(format!(
                "they had other rates or options, or gradients for other parameters, {effect}"
            )),
            Fault::Refusal => {
                Error::Transport(format!("a rank's arguments were refused, {effect}"))
            }
        };
        if self.world.size() > 1 {
            self.world.abort(&error);
            return self.broken.insert(error).clone();
        }
        decider(&self.rank).and_then(Decider::forget_fault).err().unwrap_or(error)
    }

    fn give_up(&mut self, error: &Error) -> Error {
        self.world.abort(error);
        self.broken.insert(stopped_part_way(error)).clone()
    }
}

fn decider(rank: &Rank) -> Result<&Decider> {
    rank.decider.as_ref().ok_or_else(not_capturable)
}

fn not_capturable() -> Error {
    Error::option("capturable", "the optimizer was built without it")
}

fn short_digest(fingerprint: &AtStep) -> u64 {
    u64::from_str_radix(&digest(&[&fingerprint.summary()])[..16], 16).unwrap_or_default()
}

fn tensor_rates(
    table: &ParameterTable,
    present: &[bool],
    device_rates: &[bool],
) -> Vec<TensorRates> {
    let of_tensor = |(tensor, &is_present): (usize, &bool)| {
        let (spec, options, group) =
            (&table.specs[tensor], table.options_of(tensor), table.groups[tensor]);
        TensorRates {
            rates: (spec.rule.rates)(options),
            rate_index: if device_rates.get(group) == Some(&true) {
                group as u64
            } else {
                NO_INDEX
            },
            max_grad_norm: options.max_grad_norm.unwrap_or(0.0),
            rounding_base: StepOptions::rounding_base(options, &spec.name),
            has_gradient: is_present.into(),
        }
    };
    present.iter().enumerate().map(of_tensor).collect()
}
