//! The oracle against f64 and against results worked out by hand.

use approx::assert_relative_eq;
use ndarray::{Array2, ArrayD, array};
use orthostep_oracle::*;
use rstest::rstest;

fn classic(method: Method, operand: Format) -> Iteration {
    let coefficients = vec![[3.4445, -4.7750, 2.0315]; 5];
    Iteration { coefficients, restarts: vec![2], method, operand, eps: 1e-15 }
}

fn noise(size: (usize, usize), mut state: u32) -> Array2<f32> {
    Array2::from_shape_simple_fn(size, || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        Format::Bf16.round((state >> 8) as f32 / (1 << 23) as f32 - 1.0)
    })
}

#[rstest]
#[case(Method::Standard, Format::F16, 0.005)]
#[case(Method::Gram, Format::F16, 0.01)]
#[case(Method::Standard, Format::Bf16, 0.04)]
fn iteration_is_close_to_f64(
    #[case] method: Method,
    #[case] operand: Format,
    #[case] bound: f64,
    #[values((48, 100), (100, 48), (33, 33))] size: (usize, usize),
) {
    let (d, iteration) = (noise(size, 1), classic(method, operand));
    let exact = truth::orthogonalize(d.mapv(f64::from).view(), &iteration);
    let error = orthogonalize(d.view(), &iteration).mapv(f64::from) - &exact;
    assert!(truth::norm(error.view()) < bound * truth::norm(exact.view()));
}

#[rstest]
fn a_power_of_two_changes_nothing(#[values(-100, -30, 17, 70, 126)] exponent: i32) {
    let iteration = Iteration { eps: 0.0, ..classic(Method::Auto, Format::F16) };
    let d = noise((8, 24), 2);
    let scaled = orthogonalize((&d * 2f32.powi(exponent)).view(), &iteration);
    assert_eq!(compare(orthogonalize(d.view(), &iteration).view(), scaled.view()), None);
}

#[test]
fn adamw_is_close_to_f64() {
    let adamw = AdamW { lr: 0.02, weight_decay: 0.1, betas: (0.9, 0.95), eps: 1e-8 };
    let values = noise((4, 9), 3).into_dyn();
    let mut exact = values.mapv(f64::from);
    let mut weight = Weight { values, format: Format::F32, master: None };
    let [mut m, mut v] = [(); 2].map(|()| ArrayD::zeros(exact.shape()));
    let [mut exact_m, mut exact_v] = [(); 2].map(|()| ArrayD::zeros(exact.shape()));
    for number in 1..=7 {
        let g = noise((4, 9), 10 + number as u32).into_dyn();
        adamw.step(number, &mut weight, (&mut m, &mut v), g.view());
        let moments = (&mut exact_m, &mut exact_v);
        truth::adamw(&adamw, number, &mut exact, moments, g.mapv(f64::from).view());
    }
    for (found, exact) in weight.values.iter().zip(&exact) {
        assert_relative_eq!(f64::from(*found), exact, epsilon = 1e-6);
    }
}

#[test]
fn a_shared_key_head_takes_the_smallest_factor() {
    let logits = [-1.0, 400.0, 100.0, 50.0];
    let (query, key) = qk_clip(Heads::Grouped { key_heads: 2, rows: 1 }, &logits, 100.0);
    assert_eq!((query, key), (vec![1.0, 0.5, 1.0, 1.0], vec![0.5, 1.0]));
}

#[test]
fn latent_heads_scale_rotary_rows_in_full_and_keep_values() {
    let heads = Heads::Latent { plain_rows: 2, rotary_rows: 1, value_rows: 1 };
    let (query, key) = qk_clip(heads, &[400.0, 3.0], 100.0);
    assert_eq!(query, [0.5, 0.5, 0.25, 1.0, 1.0, 1.0]);
    assert_eq!(key, [0.5, 0.5, 1.0, 1.0, 1.0, 1.0]);
}

#[test]
fn comparison_counts_and_locates_by_bits() {
    let expected = array![[1.0, f32::NAN, 0.0], [0.0, 2.0, 3.0]];
    let found = array![[1.0, f32::NAN, 0.0], [-0.0, 2.0, f32::NAN]];
    assert_eq!(
        compare(expected.view(), found.view()).unwrap().to_string(),
        "2 value(s) differ, first at [1, 0]: expected 0e0 (0x00000000), found -0e0 (0x80000000)"
    );
    assert!(matches!(compare(expected.view(), found.t()), Some(Difference::Shape { .. })));
}
