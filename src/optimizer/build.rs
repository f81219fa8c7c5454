//! Builds an optimizer: checks, reserves all memory, plans, and has the ranks compare notes.

use std::sync::Arc;

use super::function::Function;
use super::{Group, Optimizer, Rank, fingerprint, try_kernels};
use crate::backend::Arithmetic;
use crate::transport::{ProcessGroup, Transport};
use crate::{Device, QkClip, Result, Settings};

/// The parts of an [`Optimizer`], from [`Optimizer::builder`].
#[must_use]
pub struct Builder {
    device: Device,
    groups: Vec<Group>,
    settings: Settings,
    clip: Option<QkClip>,
    transport: Option<Arc<dyn Transport>>,
    guard_group: Option<Arc<dyn Transport>>,
    defers: bool,
    is_capturable: bool,
    tries_kernels: bool,
    function: Option<Box<Function>>,
}

impl Optimizer {
    /// Starts an optimizer whose weights are on this device, and whose work goes on its stream.
    pub fn builder(device: &Device) -> Builder {
        Builder {
            device: device.clone(),
            groups: Vec::new(),
            settings: Settings::default(),
            clip: None,
            transport: None,
            guard_group: None,
            defers: false,
            is_capturable: false,
            tries_kernels: true,
            function: None,
        }
    }
}

impl Builder {
    /// Adds a group of parameters.
    pub fn group(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }

    /// Replaces the default settings.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Names the attention layers that [`Optimizer::step_and_clip`] clips.
    pub fn qk_clip(self, clip: QkClip) -> Self {
        Self { clip: Some(clip), ..self }
    }

    /// Makes this one of several ranks. All must build and step alike.
    pub fn transport(self, transport: Arc<dyn Transport>) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Joins the ranks of several optimizers, such as pipeline stages, so that when one skips or
    /// refuses a step, all do.
    pub fn guard_group(self, transport: Arc<dyn Transport>) -> Self {
        Self { guard_group: Some(transport), ..self }
    }

    /// Leaves the state for [`Optimizer::allocate_state`], or for the first call that writes to it.
    /// Until then there is none to view, save or snapshot.
    pub fn defer_state(self) -> Self {
        Self { defers: true, ..self }
    }

    /// Calls this in place of the normalisation and the iteration, and marks the results inexact.
    /// It is for the Python package, and not part of the API.
    #[doc(hidden)]
    pub fn orthogonalizer(self, function: Box<Function>) -> Self {
        Self { function: Some(function), ..self }
    }

    /// Makes it step by [`Optimizer::queue_step`]. It is for the Python package, and not part of the API.
    #[doc(hidden)]
    pub fn capturable(self) -> Self {
        Self { is_capturable: true, ..self }
    }

    /// For a caller that has checked any edited kernels, or is about to compare their results itself.
    pub(crate) fn trusting_kernels(self) -> Self {
        Self { tries_kernels: false, ..self }
    }

    /// Reserves state and workspace and compiles the kernels. If one rank fails, or ranks differ in
    /// tensors, layout, options or tensor cores, every rank gets an error that says how.
    pub fn build(self) -> Result<Optimizer> {
        let Self { device, groups, mut settings, clip, transport, guard_group, function, .. } =
            self;
        settings.capturable = self.is_capturable;
        settings.calls_function = function.is_some();
        settings.inexact |= function.is_some();
        let world = ProcessGroup::new(&device, transport);
        let guard_group = guard_group.map(|it| ProcessGroup::new(&device, Some(it))).transpose();
        if let Some(error) = world.as_ref().err().or(guard_group.as_ref().err()) {
            world.iter().chain(guard_group.iter().flatten()).for_each(|group| group.abort(error));
        }
        let (world, guard_group) = (world?, guard_group?);

        let built = Rank::new(&device, groups, settings, clip, &world).and_then(|mut rank| {
            for options in rank.table.options.iter().filter(|_| self.tries_kernels) {
                if let Some(finding) = try_kernels(&device, options, &rank.settings)? {
                    eprintln!("orthostep: {finding}, so checkpoints are marked inexact");
                    rank.settings.inexact = true;
                }
            }
            if !self.defers {
                rank.allocate_state()?;
            }
            let lines = match world.size() {
                1 => Vec::new(),
                _ => fingerprint::at_start(&rank, Arithmetic::of(&device)?.describe()?),
            };
            Ok((rank, lines))
        });
        let built = world.agree_on(built, |(_, lines)| lines.clone());
        let built =
            built.and_then(|(mut rank, _)| rank.programs.prepare_exchanges(&world).map(|()| rank));
        let rank = match &guard_group {
            Some(group) => group.together(built),
            None => built,
        };
        ProcessGroup::fail_together(guard_group.iter().chain([&world]));
        let rank = rank?;
        let (inexact, broken, grad_norm) = (rank.settings.inexact, None, None);
        let captured = Default::default();
        Ok(Optimizer { rank, world, guard_group, broken, inexact, grad_norm, function, captured })
    }
}
