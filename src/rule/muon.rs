//! Muon: momentum, the iteration, and a scaled update.

use super::declaration::{Direction, Orthogonalized, Rule, StateBuffer};
use crate::op::{Momentum, MomentumScalars, NO_INDEX, Rates, Role, StepScalars, Update, Work};
use crate::{MomentumForm, Options};

const MOMENTUM: Role = Role::State(0);
const GUARD_LIMIT: f32 = 1e30;

pub(super) static RULE: Rule = Rule {
    state: &[StateBuffer::per_element("momentum", MOMENTUM, |options| options.momentum_type)],
    rates,
    scalars,
    before_iteration,
    after_iteration,
};

fn rates(&Options { lr, weight_decay, .. }: &Options) -> Rates {
    Rates { lr, weight_decay, beta1: 0.0, beta2: 0.0, correction_word: NO_INDEX }
}

fn scalars(options: &Options, step: u64) -> StepScalars {
    let average = options.momentum_form == MomentumForm::Average;
    let gain = if average { (1.0 - options.momentum) as f32 } else { 1.0 };
    let own =
        MomentumScalars { mu: options.momentum as f32, gain, nesterov: options.nesterov.into() };
    StepScalars::new(rates(options), step, GUARD_LIMIT, own)
}

fn before_iteration(directions: Vec<Direction>) -> Vec<Work> {
    let state = MOMENTUM;
    let item = |Direction { span, target, sums }| Momentum { span, state, direction: target, sums };
    vec![Work::Momentum(directions.into_iter().map(item).collect())]
}

fn after_iteration(results: Vec<Orthogonalized>) -> Vec<Work> {
    let item = |Orthogonalized { span, source, scale, .. }| Update { span, source, scale };
    vec![Work::Update(results.into_iter().map(item).collect())]
}
