//! The jobs, and what tells two records of one job apart.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{
    doctor::Doctor,
    memory::{Host, Memory, Pinning},
    parity::Parity,
    parse::fields,
    quality::Quality,
    ranking::Ranking,
    timeline::Timeline,
    timing::{Kernel, Layout, OffloadTiming, Segments, Timing},
    training::Training,
    training_step::TrainingStep,
};
use crate::drawing::units::{bytes, counted};

macro_rules! jobs {
    ($($variant:ident($fields:ty) = $word:literal,)+) => {
        #[derive(Debug)]
        pub enum Job {
            $($variant($fields)),+
        }

        impl Job {
            pub const NAMES: &[&str] = &[$($word),+];

            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $word),+
                }
            }

            pub(super) fn parse(name: &str, value: &Value) -> Result<Self, String> {
                let job = match name {
                    $($word => Self::$variant(fields(value)?),)+
                    _ => {
                        let known = Self::NAMES.join(", ");
                        return Err(format!("unknown job {name:?}, expected one of {known}"));
                    }
                };
                job.check().map(|()| job)
            }
        }
    };
}

jobs! {
    Orthogonalize(Timing) = "orthogonalize",
    Step(Timing) = "step",
    Oracle(IgnoredAny) = "oracle",
    Offload(OffloadTiming) = "offload",
    Segments(Segments) = "segments",
    Memory(Memory) = "memory",
    Host(Host) = "host",
    Pinning(Pinning) = "pinning",
    Timeline(Timeline) = "timeline",
    Layout(Layout) = "layout",
    Parity(Parity) = "parity",
    Quality(Quality) = "quality",
    Ranking(Ranking) = "ranking",
    Kernel(Kernel) = "kernel",
    Training(Training) = "training",
    Doctor(Doctor) = "doctor",
    TrainingStep(TrainingStep) = "training-step",
}

impl Job {
    /// The rules that span more than one field.
    fn check(&self) -> Result<(), String> {
        match self {
            Self::Memory(memory) => memory.check(),
            Self::Host(host) => host.check(),
            Self::Timeline(timeline) => timeline.check(),
            Self::Quality(quality) => quality.check(),
            Self::Ranking(ranking) => ranking.check(),
            Self::Training(training) => training.check(),
            Self::Doctor(doctor) => doctor.check(),
            Self::TrainingStep(step) => step.check(),
            _ => Ok(()),
        }
    }

    /// Whether another program made it, which need not know orthostep's version.
    pub(super) fn is_from_peer(&self) -> bool {
        match self {
            Self::Orthogonalize(timing) | Self::Step(timing) => !timing.is_ours(),
            Self::Training(training) => !training.is_ours(),
            _ => false,
        }
    }

    /// The fields that say what was measured, worded for a reader.
    pub fn identity(&self) -> Vec<String> {
        macro_rules! parts {
            ($($part:expr),*) => { vec![$($part.to_string()),*] };
        }
        match self {
            Self::Orthogonalize(it) | Self::Step(it) => parts![it.workload, it.peer],
            Self::Oracle(_) => parts![],
            Self::Offload(it) => parts![it.workload, it.weights, it.offload.label()],
            Self::Segments(it) => parts![counted(it.segments.0, "segment"), it.setting()],
            Self::Memory(it) => parts![it.workload, it.layout, it.offload.label(), it.types()],
            Self::Host(it) => parts![it.workload, counted(it.ranks.0, "rank")],
            // The rounded size alone would make two sizes one.
            Self::Pinning(it) => parts![bytes(it.bytes.0), format!("{} bytes", it.bytes.0)],
            Self::Timeline(it) => parts![it.setting(), format!("rank {}", it.rank)],
            Self::Layout(it) => parts![it.workload, it.layout, it.mode.name()],
            Self::Parity(it) => parts![it.case, it.model, it.backend, it.transport, it.against],
            Self::Quality(it) => parts![it.input, it.size(), it.setting()],
            Self::Ranking(it) => [parts![it.input, it.coefficients], it.setting()].concat(),
            Self::Kernel(it) => parts![it.workload, it.kernel, it.build.name()],
            Self::Training(it) => parts![it.model, it.optimizer, format!("seed {}", it.seed)],
            Self::TrainingStep(it) => parts![it.workload, it.setting],
            Self::Doctor(it) => parts![
                counted(it.ranks.0, "rank"),
                counted(it.gpus as usize, "GPU"),
                it.backend,
                it.transport
            ],
        }
    }
}
