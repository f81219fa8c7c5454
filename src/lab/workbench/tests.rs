//! On the CPU backend, with faults planted in the plan. `tests/suite/workbench.rs` plants them in the kernels.

use rstest::rstest;

use super::check::KernelCheck;
use super::finding::Finding;
use crate::inspect::{BatchShape, KernelConfig, Work};
use crate::{Device, Iteration, ProductKernel};

/// Every finding, when `plant` has changed each operation that it wants to.
fn findings(size: [usize; 2], inexact: bool, plant: fn(&mut Work)) -> Vec<Finding> {
    let (device, builds) = (Device::cpu(), [KernelConfig::shipped(ProductKernel::Simple)]);
    let shape = BatchShape { batch: 3, rows: size[0], columns: size[1] };
    let check = KernelCheck::new(Some(&device), shape, &Iteration::default(), &builds).unwrap();
    let (mut comparator, mut candidates) = check.set_up(&device, inexact).unwrap();
    candidates[0].plan.ops.iter_mut().for_each(|op| plant(&mut op.work));
    let mut all = Vec::from_iter(comparator.guard(&mut candidates[0]).unwrap());
    for ops in check.test.groups() {
        comparator.advance(ops.clone()).unwrap();
        all.extend(comparator.group(&mut candidates[0], ops).unwrap());
    }
    all
}

#[rstest]
#[case("momentum", 1, |work: &mut Work| if let Work::Momentum(items) = work { items[1].span.elements.end -= 1 })]
#[case("momentum", 2, |work: &mut Work| if let Work::Momentum(items) = work { items[2].direction = None })]
#[case("momentum", 2, |work: &mut Work| if let Work::Momentum(items) = work { items[2].sums = None })]
#[case("norms", 0, |work: &mut Work| if let Work::Norms(norms) = work { norms.eps = 1e9 })]
#[case("normalise", 1, |work: &mut Work| if let Work::Normalise(it) = work { it.moves[1].source.start += 1 })]
#[case("update", 2, |work: &mut Work| if let Work::Update(items) = work { items[2].scale *= 1.01 })]
#[case("adamw", 0, |work: &mut Work| if let Work::AdamW(items) = work { items[0].span.elements.start += 1 })]
#[case("qk_clip", 0, |work: &mut Work| if let Work::QkClip(items) = work { items[0].span.elements.end -= 1 })]
#[case("copy", 1, |work: &mut Work| if let Work::Copy(moves) = work { moves[1].count -= 1 })]
#[case("transpose", 1, |work: &mut Work| if let Work::Transpose(items) = work { items[1].source.start += 1 })]
#[case("sum_squares", 1, |work: &mut Work| if let Work::SumSquares(items) = work { items[1].count -= 9 })]
#[case("reduce", 0, |work: &mut Work| if let Work::Reduce(items) = work { items[0].terms -= 1 })]
#[case("iteration 1, R = X·Xᵀ", 0, |work: &mut Work| if let Work::Product(product) = work { product.alpha *= 1.1 })]
#[case("iteration 4, T = R·Z + a·R", 0, |work: &mut Work| match work {
    Work::Product(product) if product.label == (3, "T = R·Z + a·R") => product.c = None,
    _ => {}
})]
#[case("iteration 2, X = Q·X", 0, |work: &mut Work| match work {
    Work::Product(product) if !product.form.is_symmetric() => product.alpha = 0.9,
    _ => {}
})]
fn a_fault_is_found_at_its_own_stage_and_no_other(
    #[values([30, 150], [150, 30])] size: [usize; 2],
    #[case] stage: &str,
    #[case] matrix: usize,
    #[case] plant: fn(&mut Work),
) {
    let [finding] = &findings(size, false, plant)[..] else { panic!("not one finding") };
    assert_eq!((finding.stage.as_str(), finding.elements[0].matrix), (stage, matrix), "{finding}");
    assert!(!finding.is_tolerable(), "{finding}");
    // The f64 value is that of the same formula.
    let is_exact = finding.elements.iter().all(|e| (e.expected - e.exact).abs() <= e.rounding);
    assert!(is_exact, "{finding}");
}

#[test]
fn a_change_of_rounding_is_told_from_a_bug() {
    assert!(findings([30, 150], true, |_| {}).is_empty());
    let nudged = findings([30, 150], true, |work| match work {
        Work::Product(product) => product.alpha *= 1.0 + 1e-5,
        Work::Update(items) => items[0].scale *= 1.0 + 1e-7,
        _ => {}
    });
    assert_eq!(nudged.iter().map(Finding::is_tolerable).collect::<Vec<_>>(), [true; 2]);
    assert!(
        nudged[0].accuracy.is_some() && nudged[0].to_string().contains("rounding could do that")
    );
    let broken = findings([30, 150], true, |work| match work {
        Work::Product(product) if product.label.0 == 4 => product.alpha *= 0.9,
        _ => {}
    });
    assert!(!broken[0].is_tolerable() && broken[0].accuracy.as_ref().unwrap().error[1] > 0.05);
}
