//! One step, in six phases: check and bind, guard, agree, clip, launch, count.

use super::bind::bindings;
use super::fetched::Fetched;
use super::fingerprint::AtStep;
use super::function::Calls;
use super::grad_norm::GlobalNorm;
use super::{Optimizer, Rank};
use crate::backend::Run;
use crate::device::trace::in_range;
use crate::op::{NO_BAD_TENSOR, clip_factor};
use crate::transport::{Fingerprint, Posted, Prepared, ProcessGroup};
use crate::{Error, QkClip, Result, Tensor};

/// Each clipped layer's largest logit for each query head.
type Logits<'a> = Option<&'a [&'a [f32]]>;

/// One optimizer of several, with its gradients and any logits.
type Arguments<'a> = (&'a mut Optimizer, &'a [Option<&'a Tensor>], Logits<'a>);

/// The first tensor that the guard refuses, if any.
type Verdict = Result<Option<String>>;

/// What became of a step. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the step may have been skipped"]
#[non_exhaustive]
pub enum Outcome {
    /// The step was issued.
    Stepped,
    /// The guard stopped the step, and nothing was written.
    Skipped {
        /// The first tensor whose gradient, or whose layer's logit, was not usable.
        tensor: String,
    },
}

impl Optimizer {
    /// Takes one step, with a gradient or `None` for each parameter in order. Gradients are f32,
    /// bf16 or f16, have any strides, and are already reduced across ranks. A tensor without one is
    /// left alone.
    ///
    /// On a GPU this waits for the guard, and returns once the rest is queued. If it refuses its
    /// arguments, on this rank or another, nothing has changed and it may be called again.
    pub fn step(&mut self, gradients: &[Option<&Tensor>]) -> Result<Outcome> {
        Self::step_together(&mut [(self, gradients, None)])
    }

    /// [`Self::step`], and then QK-clip. `logits` holds, for each layer of the [`QkClip`], the
    /// largest attention logit of each query head. They must be the same on every rank.
    pub fn step_and_clip(
        &mut self,
        gradients: &[Option<&Tensor>],
        logits: &[&[f32]],
    ) -> Result<Outcome> {
        Self::step_together(&mut [(self, gradients, Some(logits))])
    }

    /// Steps several optimizers, each with its gradients and any logits, as one: if one skips or
    /// refuses, all do. They may differ in their devices and their ranks, as when some tensors are
    /// sharded and others are each rank's own. Ranks must list the ones that they share in one order.
    pub fn step_together(parts: &mut [Arguments]) -> Result<Outcome> {
        let skipped = step(parts, None)?;
        Ok(skipped.map_or(Outcome::Stepped, |tensor| Outcome::Skipped { tensor }))
    }

    /// Stands in for [`Self::step_together`] on a rank whose caller has found its own arguments bad.
    /// The other ranks' steps then fail at once, nothing changes, and all may try again. Returns
    /// `error`, unless the ranks could not be told.
    pub fn refuse_together(optimizers: &mut [&mut Self], error: Error) -> Error {
        let mut parts: Vec<Arguments> =
            optimizers.iter_mut().map(|it| (&mut **it, &[][..], None)).collect();
        step(&mut parts, Some(&error)).err().unwrap_or(error)
    }

    /// Waits for the steps so far, and reports a rank that failed while they ran. The host's copy of
    /// any [fetched](Self::begin_fetch) state is brought up to date.
    pub fn synchronize(&self) -> Result<()> {
        self.rank.fetched.flush(&self.rank.store)?;
        self.rank.programs.engine.device.synchronize()?;
        self.world.check().map_err(|error| stopped_part_way(&error))
    }
}

fn step(parts: &mut [Arguments], refusal: Option<&Error>) -> Verdict {
    in_range("orthostep", || run_phases(parts, refusal)).inspect_err(|_| {
        let groups = parts.iter().flat_map(|(it, ..)| it.guard_group.iter().chain([&it.world]));
        ProcessGroup::fail_together(groups)
    })
}

fn run_phases(parts: &mut [Arguments], refusal: Option<&Error>) -> Verdict {
    parts.iter().try_for_each(|(optimizer, ..)| optimizer.broken.clone().map_or(Ok(()), Err))?;

    // A rank whose checks fail goes on as far as the agreement, which is how the others learn of it.
    let steps: Vec<Step> = parts.iter_mut().map(|part| Step::bind(part, refusal)).collect();
    let guarded: Vec<_> = steps.iter().map(Step::guard).collect();
    let (mut steps, verdict) = in_range("agree", || agree(steps, guarded))?;
    let skipped = verdict?;
    let launched = global_norm(&steps).and_then(|norm| {
        steps = steps.drain(..).map(|step| step.clip(norm)).collect();
        steps.iter().filter(|_| skipped.is_none()).try_for_each(Step::launch)
    });
    if let Err(error) = launched {
        steps.iter_mut().for_each(|step| step.abort(&error));
        return Err(stopped_part_way(&error));
    }
    if skipped.is_some() {
        return Ok(skipped);
    }
    if let Err(error) = agree_on_functions(&steps).map_err(|error| stopped_part_way(&error)) {
        steps.iter_mut().for_each(|step| *step.broken = Some(error.clone()));
        return Err(error);
    }

    let stepped: Vec<Vec<bool>> = steps.into_iter().map(|step| step.fingerprint.present).collect();
    for ((optimizer, ..), stepped) in parts.iter_mut().zip(stepped) {
        let states = optimizer.rank.store.states.iter_mut().zip(stepped);
        states.for_each(|(state, stepped)| state.steps += u64::from(stepped));
        optimizer.rank.note_step();
    }
    Ok(None)
}

/// Each optimizer's own ranks agree first, and then the verdict on all goes to everyone who takes
/// part. It fails at once only if a transport has.
fn agree(unagreed: Vec<Step>, guarded: Vec<Guarded>) -> Result<(Vec<Step>, Verdict)> {
    let (mut steps, mut verdict) = (Vec::new(), Ok(None));
    for (step, guarded) in unagreed.into_iter().zip(guarded) {
        let (step, own) = step.agree(guarded)?;
        verdict = verdict.and_then(|earlier: Option<String>| Ok(earlier.or(own?)));
        steps.push(step);
    }
    // Each of these adds a round of agreement, in which all must take part.
    let rounds = [
        ("max_grad_norm", steps.iter().any(Step::clips)),
        ("function as orthogonalizer", steps.iter().any(|step| step.calls.is_some())),
    ];
    let lines = Vec::from(rounds.map(|(it, has)| format!("{} {it}", if has { "a" } else { "no" })));
    let verdict =
        others(&steps).fold(verdict, |verdict, group| share_verdict(verdict, &lines, group));
    Ok((steps, verdict))
}

/// The groups through which optimizers hear of each other.
fn others<'a>(steps: &[Step<'a>]) -> impl Iterator<Item = &'a ProcessGroup> {
    // A lone optimizer's ranks have nothing new to tell each other.
    let worlds =
        steps.iter().map(|step| step.world).filter(|world| steps.len() > 1 && world.size() > 1);
    steps.iter().filter_map(|step| step.guard_group).chain(worlds)
}

/// An error on every rank, if the caller's function has failed on any.
fn agree_on_functions(steps: &[Step]) -> Result<()> {
    let results = steps.iter().flat_map(|step| &step.calls).map(Calls::result);
    let Some(own) = results.reduce(Result::and) else { return Ok(()) };
    let worlds = steps.iter().map(|step| step.world).filter(|world| world.size() > 1);
    worlds.chain(others(steps)).fold(own, |result, group| group.together(result))
}

/// `None` if no group is clipped. Ranks have agreed on that.
fn global_norm(steps: &[Step]) -> Result<Option<f64>> {
    if !steps.iter().any(Step::clips) {
        return Ok(None);
    }
    let mut norm = GlobalNorm::default();
    for step in steps.iter().filter(|step| step.clips()) {
        norm.add(step.run.as_ref().map_err(Clone::clone)?, step.fingerprint.table, step.world)?;
    }
    others(steps).try_for_each(|group| norm.share(group)).map(|()| Some(norm.value()))
}

/// One optimizer's step, while it is under way.
struct Step<'a> {
    /// The program with its buffers, or why this rank cannot run it.
    run: Result<Run<'a>>,
    fingerprint: AtStep<'a>,
    fetched: &'a Fetched,
    /// The first tensor whose layer has a logit that cannot be used, or else [`NO_BAD_TENSOR`].
    bad_logit: u32,
    checks_gradients: bool,
    world: &'a ProcessGroup,
    guard_group: Option<&'a ProcessGroup>,
    broken: &'a mut Option<Error>,
    grad_norm: &'a mut Option<f64>,
    calls: Option<Calls<'a>>,
}

/// `None` with one rank, the guard off and no clipping, when the host need not wait.
type Guarded = Option<Result<Posted>>;

impl<'a> Step<'a> {
    fn bind((optimizer, gradients, logits): &'a mut Arguments, refusal: Option<&Error>) -> Self {
        let (Optimizer { rank, world, guard_group, broken, grad_norm, function, .. }, logits) =
            (&mut **optimizer, *logits);
        let counts = logits.map(|layers| layers.iter().map(|layer| layer.len()).collect());
        let checked =
            refusal.map_or_else(|| rank.check(gradients, counts, world), |it| Err(it.clone()));
        let present = checked.iter().flatten().map(Option::is_some).collect();
        let Rank { table, store, settings, clip, head_rows, programs, fetched, .. } = rank;

        let given = checked.as_deref().unwrap_or_default();
        let mut bindings = bindings((table, settings), (store, fetched), given);
        let mut bad_logit = NO_BAD_TENSOR;
        if let (Ok(_), Some(clip), Some(logits)) = (&checked, &*clip, logits) {
            let QkClip { threshold, layers, .. } = clip;
            let factors = head_rows.iter().map(|rows| rows.factor(logits, *threshold));
            bindings.clip_factors = factors.collect();
            // Such a logit would wipe its head out. It comes with an overflow, so it counts as one.
            let layer = logits.iter().position(|layer| !layer.iter().all(|&it| it < f32::INFINITY));
            let query = layer.and_then(|layer| table.find(&layers[layer].query.tensor));
            bad_logit = query.map_or(NO_BAD_TENSOR, |tensor| tensor as u32);
        }
        Self {
            run: checked.and_then(|_| programs.bind(bindings)),
            fingerprint: AtStep { table, present, logits },
            fetched,
            bad_logit,
            checks_gradients: settings.guard,
            world,
            guard_group: guard_group.as_ref(),
            broken,
            grad_norm,
            calls: function.as_deref().map(Calls::new),
        }
    }

    fn clips(&self) -> bool {
        self.fingerprint.table.options.iter().any(|options| options.max_grad_norm.is_some())
    }

    fn fingerprint(&self) -> Prepared<'_> {
        self.run.as_ref().map(|_| &self.fingerprint as &dyn Fingerprint)
    }

    /// Queues the guard's kernel, which leaves its verdict in this rank's record.
    fn guard(&self) -> Guarded {
        let run = self.run.as_ref().ok().filter(|_| self.checks_gradients || self.clips());
        let guard = |verdict: &_| run.map_or(Ok(()), |run| run.guard(verdict));
        let is_needed = self.checks_gradients || self.clips() || self.world.size() > 1;
        is_needed.then(|| self.world.post(self.fingerprint(), self.bad_logit, guard))
    }

    /// Waits for the verdict of this optimizer's own ranks.
    fn agree(mut self, guarded: Guarded) -> Result<(Self, Verdict)> {
        let mut agreed = match guarded {
            Some(posted) => posted.and_then(|it| self.world.collect(it, self.fingerprint())),
            None => Ok(self.bad_logit),
        };
        // Other gradients than usual can need larger exchanges. Ranks now know that all do alike.
        if agreed == Ok(NO_BAD_TENSOR) {
            self.run = self.run.and_then(|run| run.prepare_exchanges(self.world));
        }
        agreed = agreed.and_then(|bad| self.run.as_ref().map(|_| bad).map_err(Clone::clone));
        // Queued work goes on after an exchange is aborted, with whatever its buffers hold.
        if let (Err(_), Err(error)) = (&agreed, self.world.check()) {
            return Err(self.broken.insert(stopped_part_way(&error)).clone());
        }
        let specs = &self.fingerprint.table.specs;
        Ok((self, agreed.map(|bad| specs.get(bad as usize).map(|spec| spec.name.clone()))))
    }

    /// Has the gradients read with the factors that this norm gives.
    fn clip(mut self, norm: Option<f64>) -> Self {
        *self.grad_norm = norm;
        let (Some(norm), table) = (norm, self.fingerprint.table) else { return self };
        let limits = (0..table.specs.len()).map(|tensor| table.options_of(tensor).max_grad_norm);
        let factors = limits.map(|limit| limit.map_or(1.0, |limit| clip_factor(limit, norm)));
        self.run = self.run.and_then(|run| run.scale_gradients(factors));
        self
    }

    fn launch(&self) -> Result<()> {
        let run = self.run.as_ref().map_err(Clone::clone)?;
        let mut weights = self.fingerprint.table.weights.iter();
        weights.try_for_each(|weight| weight.memory().begin_change(&run.engine.device))?;
        self.fetched.join()?;
        match &self.calls {
            Some(calls) => run.execute_calling(self.world.transport(), &|d, u| calls.call(d, u)),
            None => run.execute(self.world.transport()),
        }
    }

    fn abort(&mut self, error: &Error) {
        self.guard_group.into_iter().chain([self.world]).for_each(|group| group.abort(error));
        *self.broken = Some(stopped_part_way(error));
    }
}

pub(super) fn stopped_part_way(cause: &Error) -> Error {
    let effect = "a step may have stopped part-way, so weights and state cannot be trusted";
    Error::Transport(format!("{cause}; {effect}"))
}

/// Spreads one optimizer's skip or error to the others. Tensors are not numbered alike across
/// optimizers, so a bad one travels by name.
fn share_verdict(bad: Verdict, common: &dyn Fingerprint, group: &ProcessGroup) -> Verdict {
    let own = bad.as_ref().ok().and_then(Option::as_deref);
    let verdict = if own.is_some() { group.rank() as u32 } else { NO_BAD_TENSOR };
    match group.agree(bad.as_ref().map(|_| common), verdict)? {
        NO_BAD_TENSOR => Ok(None),
        first => Ok(group.share(own.unwrap_or_default())?.into_iter().nth(first as usize)),
    }
}
