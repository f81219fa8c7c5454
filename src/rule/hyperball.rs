//! Hyperball: Muon's direction, in a step that keeps each matrix at its norm.

use super::declaration::{Extent, Orthogonalized, Rule, Stage, WholePiece};
use super::muon;
use crate::op::{Hyperball, HyperballUpdate, LineSums, Work};

pub(super) static RULE: Rule = Rule { after_iteration, ..muon::RULE };
pub(super) static STAGE: Stage = Stage { state: None, scalars: None, sees_weights: true, kernels };

fn kernels(pieces: Vec<WholePiece>) -> Vec<Work> {
    let (mut summed, mut solved) = (Vec::new(), Vec::new());
    for WholePiece { tensor, piece, u, weights, scratch: sums, .. } in pieces {
        let (Some((w, factors)), lines) = (weights, Extent::Row.lines(&piece)) else { continue };
        summed.push(LineSums { u, weights: Some(w), lines, sums });
        solved.push(Hyperball { tensor, lines: lines.count(), sums, factors });
    }
    vec![Work::LineSums(summed), Work::Hyperball(solved)]
}

fn after_iteration(results: Vec<Orthogonalized>) -> Vec<Work> {
    let item = |Orthogonalized { span, source, factors, .. }| {
        factors.map(|factors| HyperballUpdate { span, source, factors })
    };
    vec![Work::HyperballUpdate(results.into_iter().filter_map(item).collect())]
}
