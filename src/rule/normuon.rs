//! NorMuon: each line of U is divided by its running size, and U keeps its norm.

use super::declaration::{Extent, Phase, Stage, StateBuffer, WholePiece};
use crate::op::{LineSums, NorMuon, Role, SUM_BYTES, ScaleLines, Work};
use crate::{DType, NorMuonAxis, Options};

const VARIANCE: Role = Role::State(1);

pub(super) static ROWS: Stage = stage("variance_rows", Extent::Row, |it| kernels(Extent::Row, it));
pub(super) static LONG: Stage =
    stage("variance_long", Extent::LongSide, |it| kernels(Extent::LongSide, it));

pub(super) fn of(options: &Options) -> Option<&'static Stage> {
    options.normuon.then_some(if options.normuon_axis == NorMuonAxis::Rows { &ROWS } else { &LONG })
}

const fn stage(name: &'static str, extent: Extent, kernels: Phase<WholePiece>) -> Stage {
    Stage {
        state: Some(StateBuffer { name, role: VARIANCE, dtype: |_| DType::F32, extent }),
        scalars: Some(|it| [it.normuon_beta2 as f32, (1.0 - it.normuon_beta2) as f32]),
        sees_weights: false,
        kernels,
    }
}

fn kernels(extent: Extent, pieces: Vec<WholePiece>) -> Vec<Work> {
    let (mut summed, mut averaged, mut scaled) = (Vec::new(), Vec::new(), Vec::new());
    for WholePiece { tensor, piece, u, state, scratch: sums, .. } in pieces {
        let (Some(variance), lines) = (state, extent.lines(&piece)) else { continue };
        let factors = sums + lines.count() * SUM_BYTES;
        summed.push(LineSums { u, weights: None, lines, sums });
        averaged.push(NorMuon { tensor, variance, lines, sums, factors });
        scaled.push(ScaleLines { matrix: u, lines, factors });
    }
    vec![Work::LineSums(summed), Work::NorMuon(averaged), Work::ScaleLines(scaled)]
}
