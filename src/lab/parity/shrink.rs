//! Cuts a model down until a sweep is affordable, keeping every mesh and every distinct placement.

use std::collections::HashSet;

use super::cases::{Case, Sweep};
use super::cost::Cost;
use crate::Result;
use crate::lab::model::{Entry, Model};

/// The cost to shrink to: a minute or two on two cores. It is fixed and not measured, because every
/// rank must arrive at the same model.
const TARGET: Cost = Cost { flops: 1e12, elements: 4e9, host_bytes: 4 << 30 };
/// No axis is cut below this.
const SMALLEST_AXIS: usize = 16;

/// Changes the sweep's model, and returns a note for each thing left out.
pub fn shrink(sweep: &mut Sweep, cases: &[Case]) -> Result<Vec<String>> {
    let fits = |sweep: &Sweep| {
        let Cost { flops, elements, host_bytes } = sweep.cost(cases, true)?;
        let is_quick = flops <= TARGET.flops && elements <= TARGET.elements;
        Result::<bool>::Ok(is_quick && host_bytes <= TARGET.host_bytes)
    };
    let mut notes = Vec::new();
    // Even planning the largest models for every case takes a while, and they never fit.
    if sweep.model.parameters() < 1 << 30 && fits(sweep)? {
        return Ok(vec!["the model is small enough, and is kept whole".into()]);
    }

    let before = sweep.model.tensors.len();
    let distinct = without_repeats(&sweep.model, cases)?;
    let gone = format!("{} of {before} tensors", before - distinct.tensors.len());
    notes.push(format!("left out {gone}, which repeat others in all but their numbers"));

    let ranks = cases.iter().map(|case| case.layout.stage_size()).max().unwrap_or(1);
    let longest =
        distinct.tensors.iter().flat_map(|entry| entry.shape.iter().copied()).max().unwrap_or(0);
    let mut divisor = 1;
    sweep.model = distinct.clone();
    while !fits(sweep)? && divisor * SMALLEST_AXIS < longest {
        divisor *= 2;
        sweep.model.tensors =
            distinct.tensors.iter().map(|entry| divided(entry, divisor, ranks)).collect();
    }
    if divisor > 1 {
        notes.push(format!("divided rows and columns by {divisor} (to no fewer than {SMALLEST_AXIS}), and kept at most {ranks} experts a stack"));
    }
    Ok(notes)
}

/// Keeps one tensor of each kind from each stage of each layout.
fn without_repeats(model: &Model, cases: &[Case]) -> Result<Model> {
    let mut kept = vec![false; model.tensors.len()];
    for case in cases {
        let mut seen = HashSet::new();
        for (index, place) in model.place(&case.layout)?.into_iter().enumerate() {
            let entry = &model.tensors[index];
            let kind = (entry.pattern(), &entry.shape, &entry.route, place.stage, place.sharding);
            kept[index] |= seen.insert(kind);
        }
    }
    let tensors = model.tensors.iter().zip(kept).filter(|&(_, kept)| kept);
    Ok(Model { tensors: tensors.map(|(entry, _)| entry.clone()).collect() })
}

/// A stack's placement depends on whether it has fewer experts than there are shards, so a stack
/// with at least `ranks` keeps that many, and a smaller one keeps all.
fn divided(entry: &Entry, divisor: usize, ranks: usize) -> Entry {
    let rows_axis = if entry.route.is_stack() { entry.shape.len() - 2 } else { 0 };
    let size = |(axis, &size): (usize, &usize)| match axis {
        _ if axis < rows_axis => size.min(ranks),
        _ if entry.route.cuts(axis, entry.shape.len()) => size,
        _ => size.div_ceil(divisor).max(size.min(SMALLEST_AXIS)),
    };
    Entry { shape: entry.shape.iter().enumerate().map(size).collect(), ..entry.clone() }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::{Options, Settings};

    #[rstest]
    #[case("deepseek-v3", "pp2_fsdp16_ep4_tp2")]
    #[case("qwen3-30b-a3b", "fsdp256_ep8")]
    fn every_distinct_placement_survives(#[case] name: &str, #[case] layout: &str) {
        let (whole, layout) = (Model::built_in(name).unwrap(), layout.parse().unwrap());
        let (options, settings) = (Options::default(), Settings::default());
        let mut sweep = Sweep { model: whole.clone(), options, settings, steps: 2, seed: 0 };
        let cases = [sweep.case(&layout)];
        let notes = shrink(&mut sweep, &cases).unwrap();
        assert!(notes[0].starts_with("left out") && notes[1].starts_with("divided"), "{notes:?}");
        assert!(sweep.model.parameters() < whole.parameters() / 200);

        let placements = |model: &Model| -> HashSet<_> {
            let placed = model.tensors.iter().zip(model.place(&layout).unwrap());
            placed.map(|(entry, placed)| (entry.pattern(), placed.sharding)).collect()
        };
        assert_eq!(placements(&sweep.model), placements(&whole));
    }
}
