//! NorMuon, cautious decay, Hyperball and stochastic rounding, alone and together, with clipping.

use std::collections::BTreeMap;

use orthostep::lab::parity::{ParityCheck, ParityTarget, Sweep, Variation};
use orthostep::lab::{Array, Model, Problem, RankRunner, reference};
use orthostep::*;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rstest::rstest;
use serde_json::{Value, json};

use crate::support::*;

/// The command's flags for each option.
const OPTIONS: [&str; 6] = [
    "--normuon",
    "--normuon --normuon-axis long --normuon-beta2 0.9",
    "--cautious-weight-decay",
    "--hyperball",
    "--stochastic-rounding --rounding-seed 7 --momentum-type bf16",
    "--max-grad-norm 0.5",
];
const COMBINATIONS: usize = 3;

/// Each option alone, and then seeded combinations of three or more, which between them have all.
pub fn variants() -> Vec<String> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let (mut all, mut unseen) = (OPTIONS.map(String::from).to_vec(), OPTIONS.to_vec());
    while all.len() < OPTIONS.len() + COMBINATIONS {
        // Of each pair, only one can be had. The rest may be left out.
        let picks = [(0, 2), (2, 2), (4, 1), (5, 1)].map(|(first, count)| {
            let pick = random.next_u32() as usize % (2 * count + 1);
            (pick < 2 * count).then(|| OPTIONS[first + pick / 2])
        });
        let picked: Vec<_> = picks.into_iter().flatten().collect();
        let new = picked.iter().filter(|option| unseen.contains(option)).count();
        if picked.len() >= 3 && new >= unseen.len().min(2) && !all.contains(&picked.join(" ")) {
            unseen.retain(|option| !picked.contains(option));
            all.push(picked.join(" "));
        }
    }
    all
}

/// What those flags mean to the library.
pub fn options_of(flags: &str) -> Options {
    let has = |flag| flags.split(' ').any(|word| word == flag);
    with(|it: &mut Options| {
        (it.normuon, it.hyperball) = (has("--normuon"), has("--hyperball"));
        it.cautious_weight_decay = has("--cautious-weight-decay");
        it.max_grad_norm = has("--max-grad-norm").then_some(0.5);
        if has("long") {
            (it.normuon_axis, it.normuon_beta2) = (NorMuonAxis::Long, 0.9);
        }
        if has("--stochastic-rounding") {
            (it.stochastic_rounding, it.rounding_seed, it.momentum_type) = (true, 7, DType::Bf16);
        }
    })
}

/// No option changes the iteration, and on a CPU that takes most of the time. So it has one step.
fn sweep(flags: &str) -> Sweep {
    let (model, settings) = (Model::built_in("tiny-moe").unwrap(), Settings::default());
    let mut options = options_of(flags);
    options.iteration.steps = 1;
    Sweep { model, options, settings, steps: 2, seed: 0 }
}

/// For each row of the sweep that has a problem of its own.
pub fn recorded(flags: &str) -> Value {
    let record: Value = serde_json::from_str(include_str!("../data/rule-digests.json")).unwrap();
    record["digests"][flags].clone()
}

/// Requires every case to equal the oracle, and returns each variation's digest.
fn digests_of_the_sweep(device: &Device, flags: &str) -> Value {
    let (sweep, runner) = (sweep(flags), RankRunner::local(device, TIME_LIMIT).shuffled(1));
    let mut check = ParityCheck::new(&sweep, &runner, ParityTarget::Oracle);
    let mut digests = BTreeMap::new();
    for case in sweep.table().unwrap().0 {
        let result = check.run(&case).unwrap().unwrap();
        assert_eq!(result.mismatch, None, "{flags}: {}", case.name);
        digests.insert(format!("{:?}", case.variation), result.digest);
    }
    json!(digests)
}

#[rstest]
fn every_case_gives_the_oracles_recorded_bits(#[values(0, 1, 2, 3, 4, 5, 6, 7, 8)] index: usize) {
    let flags = &variants()[index];
    assert_eq!(digests_of_the_sweep(&Device::cpu(), flags), recorded(flags), "{flags}");
}

#[rstest]
#[ignore = "needs a GPU"]
fn every_cuda_case_gives_the_oracles_recorded_bits(
    #[values(0, 1, 2, 3, 4, 5, 6, 7, 8)] index: usize,
) {
    let flags = &variants()[index];
    assert_eq!(digests_of_the_sweep(&gpu(), flags), recorded(flags), "{flags}");
}

#[rstest]
#[ignore = "needs a GPU"]
fn the_first_row_gives_them_on_cuda_over_nccl(#[values(0, 1, 2, 3, 4, 5, 6, 7, 8)] index: usize) {
    let flags = &variants()[index];
    let arguments = format!("parity --json --cases experts --transport nccl --ns-steps 1 {flags}");
    let records = Finished::of(&mut orthostep(&arguments)).records();
    assert_eq!(records.len(), 7);
    for record in records {
        assert!(
            record["equal"] == true && record["digest"] == recorded(flags)["Plain"],
            "{record}"
        );
    }
}

#[test]
fn the_commands_flags_give_the_recorded_bits_and_all_differ() {
    let digest = |flags: &str| {
        let step = "step --json --backend cpu --model tiny-moe --steps 2 --ns-steps 1";
        Finished::of(&mut orthostep(&format!("{step} {flags}"))).records()[0]["digest"].clone()
    };
    let mut seen = vec![digest(""), digest("--momentum-type bf16")];
    for flags in variants() {
        let found = digest(&flags);
        assert!(found == recorded(&flags)["Plain"] && !seen.contains(&found), "{flags}");
        seen.push(found);
    }
}

/// Run it by name to print a new `tests/data/rule-digests.json`.
#[test]
#[ignore = "needs a GPU"]
fn record_the_rules_digests() {
    let of = |flags: String| (flags.clone(), digests_of_the_sweep(&gpu(), &flags));
    let digests = BTreeMap::from_iter(variants().into_iter().map(of));
    println!("{:#}", json!({"digests": digests}));
}

on_each_backend!(
    awkward_shapes_and_values_equal_the_oracle,
    options_may_differ_between_groups_and_steps,
    stochastic_rounding_moves_the_mean_as_f32_would,
    hyperball_keeps_each_matrix_at_its_norm,
);

/// More lines than lanes, lines longer than a block, single lines, and matrices of zeros.
fn awkward_shapes_and_values_equal_the_oracle(device: &Device) {
    let mut model = Model::of(&[
        ("tall", &[601, 7]),
        ("wide", &[3, 4501]),
        ("row", &[1, 37]),
        ("empty", &[0, 5]),
        ("conv", &[32, 2, 3, 3]),
        ("zeros", &[8, 12]),
        ("experts.w", &[2, 3, 33, 18]),
        ("norm", &[4099]),
    ]);
    model.tensors[2].route = Route::Matrix;
    for flags in variants() {
        let problem =
            Problem::random(model.clone().with_type(DType::Bf16), &options_of(&flags), 3, 1)
                .map_gradients(|step, entry, g| match (entry.name.as_str(), step) {
                    ("zeros", 0 | 1) => Some(mapped(&g, |_, _| 0.0)),
                    ("conv", 1) => None,
                    _ => Some(g),
                });
        for layout in ["single", "fsdp2_tp2", "zero3"] {
            run(device, &problem, layout);
        }
    }
}

fn options_may_differ_between_groups_and_steps(device: &Device) {
    let mut problem = sweep("").problem(Variation::Bf16).unwrap();
    let all: Vec<_> = variants().iter().map(|flags| options_of(flags)).collect();
    for (index, entry) in problem.model.tensors.iter_mut().enumerate() {
        entry.group = index % all.len();
    }
    problem.steps.iter_mut().for_each(|step| step.options = all.clone());
    for options in &mut problem.steps[1].options {
        options.cautious_weight_decay = options.hyperball;
        options.hyperball = !options.hyperball;
        options.stochastic_rounding ^= true;
        options.max_grad_norm = options.max_grad_norm.xor(Some(0.1));
    }
    run(device, &problem, "hsdp2x2");
}

fn stochastic_rounding_moves_the_mean_as_f32_would(device: &Device) {
    // With a constant gradient AdamW moves by lr. Between 1 and 2, bf16's step is 2⁻⁷.
    let (lr, shape) = (0.1 / 128.0, [4096]);
    let mean_change = |dtype, stochastic| {
        let weight = Array::from_values(dtype, &shape, &[1.0; 4096]).upload(device).unwrap();
        let gradient = Array::from_values(dtype, &shape, &[-1.0; 4096]).upload(device).unwrap();
        let options = with(|it: &mut Options| {
            (it.lr, it.weight_decay, it.stochastic_rounding) = (lr, 0.0, stochastic)
        });
        let group = Group::new(options, vec![Parameter::new("norm", &weight)]);
        let mut optimizer = Optimizer::builder(device).group(group).build().unwrap();
        for _ in 0..1000 {
            assert_eq!(optimizer.step(&[Some(&gradient)]), Ok(Outcome::Stepped));
        }
        let values = Array::download(&weight).unwrap().values();
        values.iter().map(|&it| f64::from(it) - 1.0).sum::<f64>() / 4096.0
    };
    let (exact, rounded) = (mean_change(DType::F32, false), mean_change(DType::Bf16, true));
    println!("the mean moved by {exact} in f32, and by {rounded} in bf16");
    approx::assert_relative_eq!(exact, 1000.0 * lr, max_relative = 1e-3);
    approx::assert_relative_eq!(rounded, exact, max_relative = 0.01);
    assert_eq!(mean_change(DType::Bf16, false), 0.0);
}

fn hyperball_keeps_each_matrix_at_its_norm(device: &Device) {
    let options = with(|it: &mut Options| (it.hyperball, it.lr) = (true, 0.05));
    let problem = Problem::random(Model::of(&[("experts.w", &[3, 20, 30])]), &options, 1, 0);
    let before = problem.weight(&problem.model.tensors[0]).unwrap().values();
    let after = run(device, &problem, "fsdp2").tensors["experts.w"].weight.values();
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    for (before, after) in before.chunks(600).zip(after.chunks(600)) {
        let radius = norm(&mut before.iter().copied());
        let moved = norm(&mut before.iter().zip(after).map(|(a, b)| a - b));
        approx::assert_relative_eq!(norm(&mut after.iter().copied()), radius, max_relative = 1e-5);
        approx::assert_relative_eq!(moved, 0.05 * radius, max_relative = 0.02);
    }
}

#[rstest]
#[case("--hyperball --cautious-weight-decay", &["cautious_weight_decay", "hyperball"])]
#[case("--stochastic-rounding --master-weights", &["stochastic_rounding", "master_weights"])]
#[case("--normuon --normuon-beta2 1", &["normuon_beta2", "below 1"])]
#[case("--normuon-axis long", &["--normuon-axis", "needs --normuon"])]
#[case("--rounding-seed 1", &["--rounding-seed", "needs --stochastic-rounding"])]
#[case("--max-grad-norm 0", &["max_grad_norm", "above 0"])]
#[case("--max-grad-norm nan", &["max_grad_norm", "finite"])]
fn options_that_mean_nothing_are_refused_by_name(#[case] flags: &str, #[case] words: &[&str]) {
    let finished = Finished::of(&mut orthostep(&format!("step --model tiny-moe {flags}")));
    assert_eq!(finished.status, Some(2));
    assert_says(finished.stderr, words);
}

#[test]
fn a_resume_keeps_its_rules_under_a_preset_unless_a_flag_turns_one_off() {
    let folder = crate::command::Folder::new();
    let step = |flags: &str| {
        let finished =
            folder.run(&format!("step --json --backend cpu --model g --preset keller {flags}"));
        finished.records()[0]["digest"].clone()
    };
    let rules = "--hyperball --max-grad-norm 0.01 --normuon --normuon-beta2 0.5";
    step(&format!("--steps 2 {rules} --save ck"));
    let resumed = step("--steps 1 --resume ck");
    assert_eq!(resumed, step(&format!("--steps 3 {rules}")));
    assert_ne!(resumed, step("--steps 1 --resume ck --hyperball=false"));
    let refused = folder.run("step --model g --resume ck --normuon-axis long");
    assert_says(refused.stderr, &["--normuon", "as they were saved"]);
}

#[test]
fn normuon_cannot_be_switched_once_there_is_state() {
    let weight = Tensor::zeros(&Device::cpu(), DType::F32, &[4, 6]).unwrap();
    let mut optimizer = optimizer(&Device::cpu(), vec![Parameter::new("w", &weight)]).unwrap();
    assert_refused(optimizer.set_options(0, options_of("--normuon")), &["normuon"]);
}

#[rstest]
// On a CPU, the two larger matrices would take a minute.
#[case::cpu(Device::cpu(), 200_000)]
#[case::cuda(gpu(), usize::MAX)]
#[ignore = "needs ORTHOSTEP_DATA, and for cuda a GPU"]
fn each_rule_is_close_to_f64_on_the_reference_data(#[case] device: Device, #[case] most: usize) {
    let problem = |flags: &str| {
        let (mut problem, mut options) = (crate::reference_data::smollm2(), options_of(flags));
        options.lr = 0.02;
        problem.steps.iter_mut().for_each(|step| step.options = vec![options.clone()]);
        problem.model.tensors.retain(|entry| entry.elements() < most);
        problem
    };
    let plain = run(&device, &problem(""), "single");
    for flags in OPTIONS {
        let ours = run(&device, &problem(flags), "single");
        let truths = reference::truth(&problem(flags)).unwrap();
        let [own, other] = [&ours, &plain].map(|result| {
            let all = truths.iter().map(|(name, it)| it.error_of(&result.tensors[name].weight));
            all.max_by(f64::total_cmp).unwrap()
        });
        println!("{flags}: {own:.4} from f64, and plain Muon {other:.4}");
        assert!(own < 0.02, "{flags}");
        // In f64 random rounding has no effect, and clipping next to none, as Muon normalises.
        assert!(other > 2.0 * own || OPTIONS[4..].contains(&flags), "{flags}");
    }
}
