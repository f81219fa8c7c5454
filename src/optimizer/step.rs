//! One step: check, guard, agree, and issue the plan.

use super::claims::AtStep;
use super::{Optimizer, ProgramKey, Rank, rates};
use crate::backend::{Bindings, NO_BAD_TENSOR};
use crate::plan::{Bank, Request, Schedule};
use crate::transport::{Claim, Team};
use crate::{Error, Result, Route, Tensor};

/// Each clipped layer's largest logit for each query head.
type Logits<'a> = Option<&'a [&'a [f32]]>;

/// The first tensor that the guard refuses, if any.
type Verdict = Result<Option<String>>;

/// One optimizer of several, with its gradients and any logits.
pub(super) type Part<'a> = (&'a mut Optimizer, &'a [Option<&'a Tensor>], Logits<'a>);

/// Guards each part and then, as the calls return, steps each. `teams` and `earlier` are of the parts
/// that are guarded already.
pub(super) fn step_all(parts: &mut [Part], teams: &[&Team], earlier: Verdict) -> Verdict {
    let Some(((optimizer, gradients, logits), rest)) = parts.split_first_mut() else {
        // A lone optimizer's ranks have agreed already.
        let others = teams.iter().filter(|team| teams.len() > 1 && team.size() > 1);
        return others.fold(earlier, |verdict, team| share_verdict(team, verdict));
    };
    optimizer.take_step(gradients, *logits, &mut |team, own| {
        let verdict = earlier.clone().and_then(|earlier| Ok(earlier.or(own?)));
        step_all(rest, &[teams, &[team]].concat(), verdict)
    })
}

impl Optimizer {
    /// `gate` gets the verdict of this optimizer's ranks, and has the last word.
    fn take_step(
        &mut self,
        gradients: &[Option<&Tensor>],
        logits: Logits,
        gate: &mut dyn FnMut(&Team, Verdict) -> Verdict,
    ) -> Verdict {
        self.broken.clone().map_or(Ok(()), Err)?;
        let Self { rank, team, guard_group, broken, .. } = self;
        let checked = rank.prepare(gradients, logits, team);
        let Rank { roster, store, settings, clip, head_rows, programs } = &mut *rank;

        let mut bindings =
            Bindings { pinned: Some(store.bank(Bank::Pinned)), ..Bindings::default() };
        let mut verdict = NO_BAD_TENSOR;
        for (tensor, gradient) in checked.iter().flatten().enumerate() {
            let (state, options) = (&store.states[tensor], roster.options_of(tensor));
            // Kernels find offloaded state in the staging ring.
            let [master, momentum, variance] = state
                .positions()
                .map(|buffer| buffer.filter(|buffer| !buffer.memory().is_pinned()));
            bindings.tensors.push([
                Some(&roster.weights[tensor]),
                *gradient,
                master,
                momentum,
                variance,
            ]);
            bindings.rates.push(match roster.specs[tensor].route {
                Route::AdamW => rates::adamw(options, state.steps + 1),
                _ => rates::muon(options),
            });
        }
        if let (Ok(_), Some(clip), Some(logits)) = (&checked, &clip, logits) {
            bindings.clip_factors =
                head_rows.iter().map(|rows| rows.factor(logits, clip.threshold)).collect();
            // Such a logit would wipe its head out. It comes with an overflow, so it counts as one.
            let overflowed = |layer: &usize| {
                logits[*layer].iter().any(|logit| logit.is_nan() || *logit == f32::INFINITY)
            };
            let query = (0..logits.len())
                .find(overflowed)
                .and_then(|layer| roster.find(&clip.layers[layer].query.tensor));
            verdict = query.map_or(verdict, |tensor| tensor as u32);
        }
        let present: Vec<bool> = checked.iter().flatten().map(Option::is_some).collect();
        let (device, lacks_exchanges) = (programs.device().clone(), programs.lacks_exchanges());
        let run = checked.and_then(|_| programs.bind(&bindings));

        // With nobody to ask and nothing to look at, the host need not wait at all.
        let agreed = if settings.guard || team.size() > 1 {
            let claim = AtStep { roster, present: &present, logits };
            let guard = |word: &_| {
                run.iter().filter(|_| settings.guard).try_for_each(|run| run.guard(word))
            };
            team.agree(run.as_ref().map(|_| &claim as &dyn Claim), verdict, guard)
        } else {
            run.as_ref().map(|_| verdict).map_err(Clone::clone)
        };
        // Other gradients than usual can need larger exchanges. Ranks now know that all do alike.
        let run = if lacks_exchanges && agreed == Ok(NO_BAD_TENSOR) {
            programs.prepare_exchanges(team).and_then(|()| programs.bind(&bindings))
        } else {
            run
        };
        let agreed = agreed.and_then(|verdict| run.as_ref().map(|_| verdict).map_err(Clone::clone));
        // Queued work goes on after an exchange is aborted, with whatever its buffers hold.
        if let (Err(_), Err(error)) = (&agreed, team.check()) {
            return Err(broken.insert(stopped_part_way(&error)).clone());
        }
        let bad =
            agreed.map(|verdict| roster.specs.get(verdict as usize).map(|spec| spec.name.clone()));
        let bad = guard_group.as_ref().map_or(bad.clone(), |group| share_verdict(group, bad));
        if let Some(tensor) = gate(team, bad)? {
            return Ok(Some(tensor));
        }

        let run = run?;
        let begun =
            roster.weights.iter().try_for_each(|weight| weight.memory().begin_change(&device));
        if let Err(error) = begun.and_then(|()| run.execute(team.transport())) {
            [Some(&*team), guard_group.as_ref()]
                .into_iter()
                .flatten()
                .for_each(|team| team.abort(&error));
            return Err(broken.insert(stopped_part_way(&error)).clone());
        }
        store
            .states
            .iter_mut()
            .zip(present)
            .for_each(|(state, present)| state.steps += u64::from(present));
        Ok(None)
    }
}

pub(super) fn stopped_part_way(cause: &Error) -> Error {
    Error::Transport(format!(
        "{cause}; a step may have stopped part-way, so weights and state cannot be trusted"
    ))
}

/// Spreads one optimizer's skip or error to the others. Tensors are not numbered alike across
/// optimizers, so a bad one travels by name.
fn share_verdict(group: &Team, bad: Verdict) -> Verdict {
    let (nothing, own): (&dyn Claim, _) =
        (&Vec::new(), bad.as_ref().ok().and_then(Option::as_deref));
    let verdict = if own.is_some() { group.rank() as u32 } else { NO_BAD_TENSOR };
    match group.agree(bad.as_ref().map(|_| nothing), verdict, |_| Ok(()))? {
        NO_BAD_TENSOR => Ok(None),
        first => Ok(group.share(own.unwrap_or_default())?.into_iter().nth(first as usize)),
    }
}

impl Rank {
    /// Checks the step's arguments and selects its program. Returns each tensor's gradient.
    fn prepare<'a>(
        &mut self,
        gradients: &[Option<&'a Tensor>],
        logits: Logits,
        team: &Team,
    ) -> Result<Vec<Option<&'a Tensor>>> {
        let gradients = self.roster.gradients(gradients, self.programs.device())?;
        if let Some(logits) = logits {
            let clip = self.clip.as_ref().ok_or_else(|| {
                Error::option("logits", "the optimizer was built without QK-clip")
            })?;
            let heads: Vec<usize> =
                clip.layers.iter().map(|layer| layer.heads.query_heads()).collect();
            let given: Vec<usize> = logits.iter().map(|layer| layer.len()).collect();
            if given != heads {
                return Err(Error::option(
                    "logits",
                    format!(
                        "the layers have {heads:?} query heads, but {given:?} logits were given"
                    ),
                ));
            }
        }
        self.select_program(
            &(gradients.iter().map(Option::is_some).collect(), logits.is_some()),
            team,
        )?;
        Ok(gradients)
    }

    pub(super) fn select_program(&mut self, key: &ProgramKey, team: &Team) -> Result<()> {
        let (present, clipped) = key;
        let clip = if *clipped { self.head_rows.as_slice() } else { &[] };
        let request = Request {
            tensors: &self.roster.specs,
            present,
            clip,
            settings: &self.settings,
            world_size: team.size(),
        };
        self.programs.select(key, || Ok(Schedule::new(request)?.plan(team.rank())))
    }
}
