//! One rank's training loop. Like a real one, it knows only what its own calls return. After each call
//! it holds the optimizer to what the manual promises.

use std::sync::Arc;

use orthostep::lab::{Array, RankRunner};
use orthostep::transport::Transport;
use orthostep::{Device, Error, Group, Optimizer, Outcome, Parameter, Result, Tensor};

use super::checkpoint::Checkpoint;
use super::expected::{Expected, Shard};
use super::scenario::{Action, Job, Link, Site};
use super::world::{Attempt, INJECTED, SimulatedMemory, World};

/// Whether each call that ranks make together succeeded.
pub type Log = Vec<(Attempt, bool)>;

pub struct Trainer<'a> {
    pub world: &'a Arc<World>,
    pub job: &'a Job,
    pub expected: &'a Expected<'a>,
    pub checkpoint: &'a Checkpoint,
    pub rank: usize,
    /// To its pipeline stage, and to all ranks.
    pub transports: [Arc<dyn Transport>; 2],
    pub shards: Vec<Shard<'a>>,
    pub optimizer: Option<Optimizer>,
    /// The steps that its weights have taken.
    pub steps: usize,
    /// Those of the checkpoint, if there is one.
    pub saved: Option<usize>,
}

impl Trainer<'_> {
    /// Follows the script until it ends, the rank is lost, or a call keeps failing.
    pub fn run(mut self) -> Result<Log, String> {
        let mut log = Log::new();
        for (index, &action) in self.job.script.iter().enumerate() {
            if action == Action::Load && self.saved.is_none() {
                continue;
            }
            // A new optimizer cannot know that its transport has late messages, so that must not.
            let is_final = (action, self.job.link) == (Action::Build, Link::Bare);
            for retry in 0..=if is_final { 0 } else { self.job.retries } {
                let attempt = Attempt { action: index, retry };
                self.world.state().attempts[self.rank] = attempt;
                let result = self.perform(action);
                if self.world.state().lost[self.rank] {
                    return Ok(log);
                }
                self.check_cause(attempt, &result)?;
                self.check_state(result.as_ref().err())?;
                // A switch concerns this rank alone, which can do without it.
                if !matches!(action, Action::Switch(_)) {
                    log.push((attempt, result.is_ok()));
                }
                if result.is_ok() {
                    break;
                }
            }
            if log.last().is_some_and(|(_, succeeded)| !succeeded) {
                break;
            }
        }
        Ok(log)
    }

    fn perform(&mut self, action: Action) -> Result<()> {
        let Some(optimizer) = &mut self.optimizer else {
            return self.build().map(|built| self.optimizer = Some(built));
        };
        match action {
            Action::Build => unreachable!("a script builds once"),
            Action::Step | Action::Skip => self.step(action == Action::Skip),
            Action::Switch(wanted) => {
                let (before, result) = (optimizer.offload(), optimizer.set_offload(wanted));
                if !self.world.state().lost[self.rank] {
                    let promised = if result.is_ok() { wanted } else { before };
                    assert_eq!(optimizer.offload(), promised, "the mode after {result:?}");
                }
                result
            }
            Action::Save => {
                self.checkpoint.save(optimizer, self.steps).map(|()| self.saved = Some(self.steps))
            }
            Action::Load => {
                optimizer.load(&self.checkpoint.path).map(|()| self.steps = self.saved.unwrap())
            }
        }
    }

    fn build(&self) -> Result<Optimizer> {
        let (Self { job, rank, transports: [stage, all], .. }, world) = (self, self.world.clone());
        // This device runs each plan in an order of its own, on poisoned scratch.
        let runner = RankRunner::local(&Device::cpu(), Default::default());
        let device = runner.shuffled(job.seed ^ *rank as u64).device;
        let device = device.with_allocator(Arc::new(SimulatedMemory { world, rank: *rank }));
        let parameter = |Shard { entry, sharding, weight, .. }: &Shard| {
            Parameter::new(&entry.name, weight).sharded(&entry.shape, sharding.clone())
        };
        let options = self.expected.problem.options()[0].clone();
        let mut builder = Optimizer::builder(&device)
            .group(Group::new(options, self.shards.iter().map(parameter).collect()))
            .settings(job.settings.clone())
            .transport(stage.clone());
        if job.layout.stages() > 1 {
            builder = builder.guard_group(all.clone());
        }
        if job.defers_state { builder.defer_state() } else { builder }.build()
    }

    fn step(&mut self, with_nan: bool) -> Result<()> {
        let problem = self.expected.problem;
        let first = &problem.model.tensors[0];
        let gradient = |shard: &Shard| {
            let whole = problem.gradient(self.steps, shard.entry).unwrap()?;
            let mut values = whole.values();
            if with_nan && shard.entry == first {
                values[0] = f32::NAN;
            }
            let whole = Array::from_values(whole.dtype, &whole.shape, &values);
            Some(shard.block_of(&whole).upload(&Device::cpu()).unwrap())
        };
        let gradients: Vec<Option<Tensor>> = self.shards.iter().map(gradient).collect();
        let optimizer = self.optimizer.as_mut().unwrap();
        let outcome = optimizer.step(&Vec::from_iter(gradients.iter().map(Option::as_ref)))?;
        if with_nan {
            assert_eq!(outcome, Outcome::Skipped { tensor: first.name.clone() });
        } else {
            let norm = self.expected.after(self.steps + 1).grad_norms[self.steps];
            assert_eq!((outcome, optimizer.grad_norm()), (Outcome::Stepped, norm));
            self.steps += 1;
        }
        Ok(())
    }

    /// An error needs a fault, which every rank's message names. And no failed write may be ignored.
    fn check_cause(&self, attempt: Attempt, result: &Result<()>) -> Result<(), String> {
        let state = self.world.state();
        let mut sites = state.failures.iter().filter(|it| it.0 == attempt).map(|it| it.1);
        match result {
            Ok(()) if sites.any(|site| [Site::Write, Site::Sync, Site::Rename].contains(&site)) => {
                Err("it succeeded, though the disk failed".into())
            }
            Ok(()) => Ok(()),
            Err(_) if state.severed => Ok(()),
            Err(error) if sites.next().is_some() && error.to_string().contains(INJECTED) => Ok(()),
            Err(error) => Err(format!("this error names no fault of this call: {error}")),
        }
    }

    /// The state is the oracle's, unless the optimizer says that it may not be, and won't copy it.
    fn check_state(&self, error: Option<&Error>) -> Result<(), String> {
        let Some(optimizer) = &self.optimizer else { return Ok(()) };
        let disowns = |error: &Error| error.to_string().contains("cannot be trusted");
        match optimizer.snapshot() {
            Err(refusal)
                if disowns(&refusal) && (error.is_some() || self.world.state().severed) =>
            {
                Ok(())
            }
            Ok(_) if error.is_some_and(disowns) => Err("it copies state that it disowns".into()),
            _ => self.expected.compare(optimizer, &self.shards, self.steps),
        }
    }
}
