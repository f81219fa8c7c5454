//! The model against results recorded on the cards, and its fast form against its plain one.

use std::path::{Path, PathBuf};

use half::{bf16, f16};
use ndarray::{Array2, ArrayD, Ix2, s};
use orthostep_oracle::tensor_core::{Part, Simd, TensorCore, block, dot, product_with};
use orthostep_oracle::{Format, compare};
use proptest::prelude::*;
use rstest::rstest;
use safetensors::{Dtype, SafeTensors};

fn widen(format: Format, bits: u16) -> f32 {
    if format == Format::F16 { f16::from_bits(bits).into() } else { bf16::from_bits(bits).into() }
}

fn read(file: &SafeTensors, name: &str, format: Format) -> ArrayD<f32> {
    let tensor = file.tensor(name).unwrap();
    let values = if tensor.dtype() == Dtype::F32 {
        tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    } else {
        tensor.data().as_chunks().0.iter().map(|&b| widen(format, u16::from_le_bytes(b))).collect()
    };
    ArrayD::from_shape_vec(tensor.shape(), values).unwrap()
}

fn assert_fast_gives(expected: &Array2<f32>, a: &Array2<f32>, b: &Array2<f32>, format: Format) {
    for simd in Simd::supported() {
        let found = product_with(simd, a.view(), b.t(), format, Part::Whole);
        assert_eq!(compare(expected.view(), found.view()), None, "{}", simd.name());
    }
}

fn plain_product(a: &Array2<f32>, b: &Array2<f32>, format: Format) -> Array2<f32> {
    Array2::from_shape_fn((a.nrows(), b.nrows()), |(i, j)| dot(a.row(i), b.row(j), format))
}

/// Holds each instruction set to the plain model, under each generation's rounding.
fn assert_fast_equals_plain(a: &Array2<f32>, b: &Array2<f32>, format: Format) {
    for core in [TensorCore::Hopper, TensorCore::Ampere] {
        let plain = |(i, j)| core.dot(a.row(i), b.row(j), format);
        let expected = Array2::from_shape_fn((a.nrows(), b.nrows()), plain);
        for simd in Simd::supported() {
            let found = core.product(simd, a.view(), b.t(), format, Part::Whole);
            assert_eq!(compare(expected.view(), found.view()), None, "{core:?}, {}", simd.name());
        }
    }
}

fn reference_data() -> PathBuf {
    let folder = PathBuf::from(std::env::var_os("ORTHOSTEP_DATA").expect("ORTHOSTEP_DATA is set"));
    folder.join("tensor-core")
}

/// Returns how many recorded values were compared.
fn check_recording(folder: &Path, name: &str, format: Format) -> usize {
    let bytes = std::fs::read(folder.join(format!("h100-{name}.safetensors"))).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| read(&file, name, format));
    let modelled = ArrayD::from_shape_fn(d.raw_dim(), |at| {
        let a = std::array::from_fn(|k| a[[at[0], at[1], at[2], k]]);
        let b = std::array::from_fn(|k| b[[at[0], at[1], at[3], k]]);
        block(&a, &b, c[at], format)
    });
    assert_eq!(compare(d.view(), modelled.view()), None);

    // The fast form always starts from zero, so it meets these operands through the plain one.
    for (kind, trial) in ndarray::indices((a.shape()[0], a.shape()[1])) {
        let [a, b] = [&a, &b].map(|x| x.slice(s![kind, trial, .., ..]).to_owned());
        assert_fast_equals_plain(&a, &b, format);
    }

    let [a, b, chain] = ["chain_a", "chain_b", "chain_d"]
        .map(|name| read(&file, name, format).into_dimensionality::<Ix2>().unwrap());
    assert_eq!(compare(chain.view(), plain_product(&a, &b, format).view()), None);
    assert_fast_gives(&chain, &a, &b, format);
    d.len() + chain.len()
}

#[rstest]
#[case("f16", Format::F16)]
#[case("bf16", Format::Bf16)]
fn matches_the_kept_recordings(#[case] name: &str, #[case] format: Format) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    assert_eq!(check_recording(&folder, name, format), 2057);
}

#[rstest]
#[case("f16", Format::F16)]
#[case("bf16", Format::Bf16)]
#[ignore = "needs ORTHOSTEP_DATA"]
fn reference_data_matches_in_full(#[case] name: &str, #[case] format: Format) {
    assert_eq!(check_recording(&reference_data(), name, format), 82_944);
}

/// Khattak and Mikaitis's results (arXiv 2512.07004), each of one instruction.
#[rstest]
#[case("a100", TensorCore::Ampere, TensorCore::Hopper)]
#[case("ada", TensorCore::Ampere, TensorCore::Hopper)]
#[case("h100", TensorCore::Hopper, TensorCore::Ampere)]
#[case("b200", TensorCore::Hopper, TensorCore::Ampere)]
#[ignore = "needs ORTHOSTEP_DATA"]
fn reference_data_of_published_cards_matches_in_full(
    #[case] card: &str,
    #[case] own: TensorCore,
    #[case] other: TensorCore,
    #[values(("f16", Format::F16), ("bf16", Format::Bf16))] (name, format): (&str, Format),
) {
    let path = reference_data().join(format!("published/{card}-{name}.safetensors"));
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| read(&file, name, format));
    let modelled = |core: TensorCore| {
        ArrayD::from_shape_fn(d.raw_dim(), |at| {
            let padded =
                |x: &ArrayD<f32>| std::array::from_fn(|k| *x.get([at[0], k]).unwrap_or(&0.0));
            core.block(&padded(&a), &padded(&b), c[&at], format)
        })
    };
    assert_eq!(d.len(), 5000);
    assert_eq!(compare(d.view(), modelled(own).view()), None);
    let missed = modelled(other).iter().zip(&d).filter(|(found, d)| found != d).count();
    println!("{card}, {name}: {own:?} gives all {} values, and {other:?} misses {missed}", d.len());
    assert!(missed > 0);
}

#[rstest]
// Beside 1 − 1, Hopper keeps 2^-25, and Ampere only 2^-24.
#[case(2, -24, [true, true])]
#[case(2, -25, [true, false])]
#[case(7, -26, [false, false])]
// Ampere adds the last eight products to what the first eight left, which is zero.
#[case(8, -26, [false, true])]
fn generations_keep_different_terms(
    #[case] k: usize,
    #[case] exponent: i32,
    #[case] kept: [bool; 2],
) {
    let (mut a, small) = ([0.0; 16], 2f32.powi(exponent));
    (a[0], a[1], a[k]) = (1.0, -1.0, small);
    let sums = [TensorCore::Hopper, TensorCore::Ampere]
        .map(|core| core.block(&a, &[1.0; 16], 0.0, Format::Bf16));
    assert_eq!(sums, kept.map(|kept| if kept { small } else { 0.0 }));
}

#[rstest]
fn seventeen_large_terms_do_not_overflow(#[values(1.0, -1.0)] sign: f32) {
    // The first block leaves c just under 2 and the second adds 16 products just under 4.
    let large = Format::F16.round(1.999);
    let mut a = Array2::from_elem((1, 32), sign * large);
    a.slice_mut(s![0, ..15]).fill(0.0);
    let mut b = Array2::from_elem((1, 32), large);
    b[[0, 15]] = 1.0;
    let expected = plain_product(&a, &b, Format::F16);
    assert!(expected[[0, 0]].abs() > 64.0);
    assert_fast_gives(&expected, &a, &b, Format::F16);
    assert_fast_equals_plain(&a, &b, Format::F16);
}

/// The other tests run on each of these.
#[test]
fn the_default_is_the_last_of_the_supported_instructions() {
    let names: Vec<_> = Simd::supported().map(Simd::name).collect();
    println!("compared with the plain model: {}", names.join(", "));
    assert!(["portable", "AVX2", "AVX-512"].starts_with(&names));
    assert_eq!(names.last(), Some(&Simd::detect().name()));
}

#[rstest]
fn the_ends_of_the_fast_range_meet_zeros_and_each_other(
    #[values(-51, -50, 40, 41)] first: i32,
    #[values(-51, -50, 40, 41)] second: i32,
) {
    let operand = |exponent, period: usize| {
        Array2::from_shape_fn((17, 48), |(row, k)| match (row + k) % period {
            0 => 0.0,
            1 if row % 2 == 0 => -2f32.powi(-50),
            step => Format::Bf16.round((2.0 - step as f32 / 9.0) * 2f32.powi(exponent)),
        })
    };
    let (a, b) = (operand(first, 3), operand(second, 7));
    assert_fast_equals_plain(&a, &b, Format::Bf16);
}

/// Bit patterns whose exponents stay within a random window, with some zeros.
fn operands(rows: usize, depth: usize) -> impl Strategy<Value = Array2<u16>> {
    (0..0x8000u16, 6..16u32).prop_flat_map(move |(lowest, window_bits)| {
        let sized = any::<u16>().prop_map(move |bits| {
            (bits & 0x8000) | ((lowest + (bits & ((1 << window_bits) - 1))) & 0x7fff)
        });
        prop::collection::vec(prop_oneof![5 => sized, 1 => Just(0)], rows * depth)
            .prop_map(move |bits| Array2::from_shape_vec((rows, depth), bits).unwrap())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, failure_persistence: None, ..<_>::default() })]
    #[test]
    fn fast_equals_plain(
        format in prop_oneof![Just(Format::F16), Just(Format::Bf16)],
        (a, b) in (1..20usize, 1..20usize, 0..70usize)
            .prop_flat_map(|(m, n, k)| (operands(m, k), operands(n, k))),
    ) {
        let [a, b] = [a, b].map(|bits| bits.mapv(|bits| widen(format, bits)));
        assert_fast_equals_plain(&a, &b, format);
    }
}
