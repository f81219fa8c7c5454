//! What a seed chooses: a model and its options, and jobs that train it, each with a script and faults.

use orthostep::lab::{Entry, Model, Problem};
use orthostep::{DType, Layout, Method, Mode, NorMuonAxis, Offload, Options, Settings};

use super::random::Random;

const LAYOUTS: [&str; 13] = [
    "single",
    "dp2",
    "dp3",
    "fsdp2",
    "fsdp3",
    "hsdp2x2",
    "fsdp2_ep2",
    "fsdp4_ep2",
    "fsdp2_tp2",
    "zero2",
    "zero3",
    "pp2_single",
    "pp2_fsdp2",
];

/// More than all of a run's jobs can take.
pub const MAX_STEPS: usize = 20;

/// One run. Its jobs follow each other, as restarts do, and share one checkpoint folder.
pub struct Scenario {
    pub problem: Problem,
    pub jobs: Vec<Job>,
}

#[derive(Debug)]
pub struct Job {
    pub layout: Layout,
    pub settings: Settings,
    pub defers_state: bool,
    pub link: Link,
    /// How often a rank repeats a call that has failed, before it gives up.
    pub retries: usize,
    pub script: Vec<Action>,
    pub faults: Vec<Fault>,
    /// Once all ranks have ended, however they did.
    pub ends_with_power_cut: bool,
    /// For the order in which ranks and operations run, and for what a power cut loses.
    pub seed: u64,
}

/// How a transport behaves once something has gone wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// A failure is for good, and the other ranks see it at once, as over sockets.
    Blocking,
    /// As on a GPU: the exchange that fails seems to succeed, and `check` reports it. The other
    /// ranks wait for their time limit.
    Queued,
    /// Only `all_to_all` is implemented. It forgets a failure, and late messages still arrive.
    Bare,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Build,
    Step,
    /// A step with a NaN in one gradient, which every rank must skip.
    Skip,
    Switch(Offload),
    Save,
    /// Left out while there is no checkpoint.
    Load,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Build,
    Step,
    Switch,
    Save,
    Load,
}

/// A kind of call from the optimizer to the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Site {
    Exchange,
    Allocate,
    Write,
    Sync,
    Rename,
    Remove,
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The rank is killed, and does nothing more. Not even its destructors have any effect.
    Lost,
    /// The rank stops for longer than the time limit, and then goes on.
    Frozen,
    /// The rank stops for much less than the time limit. Nothing may come of it.
    Slow,
    /// Every rank is killed, and the disk loses some of what was not synced.
    PowerCut,
    /// The call returns an error.
    Failed(Site),
}

/// Strikes one rank during one action of the script, retries included.
#[derive(Clone, Debug)]
pub struct Fault {
    pub action: usize,
    pub rank: usize,
    pub site: Site,
    /// The calls at that site that go by first.
    pub after: usize,
    /// How many in a row it then strikes, since memory or a disk that is full tends to stay so.
    pub times: usize,
    pub kind: Kind,
}

impl Action {
    pub fn phase(self) -> Phase {
        match self {
            Self::Build => Phase::Build,
            Self::Step | Self::Skip => Phase::Step,
            Self::Switch(_) => Phase::Switch,
            Self::Save => Phase::Save,
            Self::Load => Phase::Load,
        }
    }
}

impl Phase {
    pub const ALL: [Self; 5] = [Self::Build, Self::Step, Self::Switch, Self::Save, Self::Load];

    /// The sites that it calls, each with about the most calls that one rank makes there. A step has
    /// far more exchanges with small chunks than without.
    pub fn sites(self) -> &'static [(Site, usize)] {
        use Site::*;
        match self {
            Self::Build => &[(Exchange, 12), (Allocate, 10)],
            Self::Step => &[(Exchange, 64), (Exchange, 8), (Allocate, 3)],
            Self::Switch => &[(Allocate, 4)],
            Self::Save => &[
                (Exchange, 40),
                (Allocate, 6),
                (Write, 32),
                (Sync, 6),
                (Rename, 2),
                (Remove, 5),
                (Read, 6),
            ],
            Self::Load => &[(Exchange, 18), (Allocate, 5), (Read, 96)],
        }
    }
}

impl Kind {
    /// Those that can strike at any site.
    pub const ANYWHERE: [Self; 4] = [Self::Lost, Self::Frozen, Self::Slow, Self::PowerCut];
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let random = &mut Random(seed);
        let (model, options) = (model(random), options(random));
        // Other gradients than usual need a new plan, and perhaps more memory, in mid-run. Each
        // layer's first tensor always has one, so that its step count tells how far training is.
        let absences = random.next();
        let problem = Problem::random(model, &options, MAX_STEPS, random.next());
        let problem = problem.map_gradients(move |step, entry, gradient| {
            let is_absent = Random(absences ^ (step << 16 | entry.elements()) as u64).one_in(4);
            (entry.name.ends_with("wq") || !is_absent).then_some(gradient)
        });
        let mut jobs: Vec<Job> = (0..2).map(|_| Job::with_faults(random)).collect();
        // Whatever has happened, a job with no faults must be able to go on from there.
        jobs.push(Job::new(random, vec![Action::Build, Action::Load, Action::Step, Action::Save]));
        Self { problem, jobs }
    }
}

fn model(random: &mut Random) -> Model {
    let mut tensors = Vec::new();
    for layer in 0..2 {
        for (name, axes) in [("wq", 2), ("wo", 2), ("experts.w1", 3), ("norm", 1)] {
            let mut shape: Vec<usize> = (0..axes).map(|_| 1 + random.below(12)).collect();
            if axes == 3 {
                shape[0] = 2 + random.below(3);
            }
            if name == "wq" || random.one_in(2) {
                tensors.push(Entry::new(format!("layers.{layer}.{name}"), &shape));
            }
        }
    }
    Model { tensors }.with_type(random.pick(&[DType::F32, DType::Bf16]))
}

fn options(random: &mut Random) -> Options {
    let mut options = Options::default();
    options.iteration.steps = 1 + random.below(3);
    options.iteration.method = random.pick(&[Method::Standard, Method::Gram]);
    options.momentum_type = random.pick(&[DType::F32, DType::Bf16]);
    options.master_weights = random.one_in(2);
    options.normuon = random.one_in(3);
    options.normuon_axis = random.pick(NorMuonAxis::ALL);
    options.hyperball = random.one_in(4);
    options.cautious_weight_decay = !options.hyperball && random.one_in(3);
    let can_round = !options.master_weights || options.momentum_type == DType::Bf16;
    options.stochastic_rounding = can_round && random.one_in(3);
    options.rounding_seed = random.next();
    options.max_grad_norm = random.one_in(3).then(|| random.pick(&[0.05, 10.0]));
    options
}

impl Job {
    fn new(random: &mut Random, script: Vec<Action>) -> Self {
        let mut settings = Settings::default();
        (settings.offload, settings.mode) = (random.pick(Offload::ALL), random.pick(Mode::ALL));
        settings.chunk_size = random.pick(&[None, Some(1)]);
        Self {
            layout: random.pick(&LAYOUTS).parse().unwrap(),
            settings,
            defers_state: random.one_in(3),
            link: random.pick(&[Link::Blocking, Link::Queued, Link::Bare]),
            retries: random.pick(&[0, 1, 4, 4]),
            script,
            faults: Vec::new(),
            ends_with_power_cut: false,
            seed: random.next(),
        }
    }

    fn with_faults(random: &mut Random) -> Self {
        use Action::*;
        let mut script = vec![Build, Load, Step];
        for _ in 0..2 + random.below(5) {
            let switch = Switch(random.pick(Offload::ALL));
            script.push(random.pick(&[Step, Step, Skip, switch, switch, Save, Save, Save, Load]));
        }
        // Most faults end a job, so they are few outside one phase, to let the job get there.
        let focus = random.pick(&[Build, Step, Switch(Offload::None), Save, Save, Load]);
        if matches!(focus, Save | Load) {
            script.splice(3..3, [Save, Step, focus]);
        }
        let mut job = Self::new(random, script);
        job.ends_with_power_cut = random.one_in(2);
        for action in 0..job.script.len() {
            let count = match job.script[action].phase() == focus.phase() {
                true => random.below(4),
                false => usize::from(random.one_in(8)),
            };
            for _ in 0..count {
                job.faults.push(job.fault(random, action));
            }
        }
        // No exchange can tell every rank that it has failed for one, so some learn in the next call.
        job.script.extend([Skip, Step]);
        job
    }

    fn fault(&self, random: &mut Random, action: usize) -> Fault {
        let (site, calls) = random.pick(self.script[action].phase().sites());
        let kind = match random.one_in(2) && site != Site::Exchange || random.one_in(4) {
            true => Kind::Failed(site),
            false => random.pick(&Kind::ANYWHERE),
        };
        // Rank 0 leads a save, and most actions make far fewer calls than the most.
        let rank = if random.one_in(2) { 0 } else { random.below(self.layout.world_size()) };
        let calls = if calls > 8 && random.one_in(2) { calls / 3 } else { calls };
        let times = if kind == Kind::Failed(site) { random.pick(&[1, 1, 3]) } else { 1 };
        Fault { action, rank, site, after: random.below(calls), times, kind }
    }
}
