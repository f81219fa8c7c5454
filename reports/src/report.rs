//! The families of pictures, and the jobs that each is drawn from.

/// A family of pictures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// Where the bytes go: the jobs `memory`, `host` and `pinning`.
    Memory,
    /// Where the time goes: `orthogonalize`, `step`, `offload`, `timeline`, `layout`, `segments`,
    /// `doctor`, `training-step`.
    Timing,
    /// Which cases give the same bits: the job `parity`.
    Parity,
    /// Which iteration ends nearest to the polar factor: the jobs `quality` and `ranking`.
    Quality,
    /// Loss curves, with the optimizer's time and the peak memory: the job `training`.
    Training,
}

impl Report {
    pub(crate) fn jobs(self) -> &'static [&'static str] {
        match self {
            Self::Memory => &["memory", "host", "pinning"],
            Self::Timing => &[
                "orthogonalize",
                "step",
                "offload",
                "timeline",
                "layout",
                "segments",
                "doctor",
                "training-step",
            ],
            Self::Parity => &["parity"],
            Self::Quality => &["quality", "ranking"],
            Self::Training => &["training"],
        }
    }
}
