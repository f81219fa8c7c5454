//! Edited kernels and tuning tables, as a researcher meets them.

use std::fs;

use rstest::rstest;
use serde_json::{Value, json};

use crate::command::Folder;
use crate::support::*;

/// With the kernels in `k`, and some of their text replaced.
fn edited(edits: &[(&str, &str, &str)]) -> Folder {
    let folder = Folder::new();
    folder.run("kernels export k --json").records();
    for (file, old, new) in edits {
        let path = folder.path("k").join(file);
        let text = fs::read_to_string(&path).unwrap();
        assert_says(&text, &[old]);
        fs::write(path, text.replacen(old, new, 1)).unwrap();
    }
    folder
}

#[track_caller]
fn assert_fails(finished: Finished, words: &[&str]) {
    assert_says(finished.stderr, words);
    assert_eq!(finished.status, Some(2));
}

#[test]
fn an_export_never_overwrites_an_edit() {
    let folder = edited(&[]);
    folder.run("kernels export k --json").records();
    fs::write(folder.path("k/update.cu"), "mine").unwrap();
    assert_fails(folder.run("kernels export k"), &["update.cu", "would be lost"]);
    assert_eq!(folder.read("k/update.cu"), b"mine");
}

#[test]
fn edited_kernels_are_never_passed_over_in_silence() {
    let folder = edited(&[]);
    for backend in ["cpu", "oracle"] {
        assert_fails(
            folder.run(&format!("step --model tiny-moe --kernel-dir k --backend {backend}")),
            &["cuda"],
        );
    }
    fs::remove_file(folder.path("k/norms.cu")).unwrap();
    assert_fails(folder.run("kernels check --kernel-dir k"), &["norms.cu", "missing"]);
}

#[rstest]
#[case(r#""stages": null"#, r#""stages": 1"#, "from 2 to 32")]
#[case(r#""stages""#, r#""stage""#, "unknown field `stage`")]
#[case(r#""kernel": null"#, r#""kernel": "9x9""#, "not one of")]
#[case(r#""version": 1"#, r#""version": 2"#, "version 2")]
#[case("{", "", "line")]
fn a_bad_launch_file_is_named(#[case] old: &str, #[case] new: &str, #[case] cause: &str) {
    assert_fails(
        edited(&[("launch.json", old, new)]).run("kernels check --kernel-dir k"),
        &["launch.json", cause],
    );
}

/// A table in the first format. Every release must read it.
const TABLE: &str = r#"{"format": "orthostep-tuning", "version": 1, "entries": [
    {"shape": [2, 1024, 1024], "choice": {"kernel": "64x64", "stages": 4, "cluster": 2, "band_rows": 512, "window": 1, "blocks": null},
     "ms": 1.0, "default_ms": 2.0, "device": "a card"}
]}"#;

#[test]
fn a_tuning_table_changes_the_launches_however_it_was_saved() {
    let folder = Folder::new();
    fs::write(folder.path("model.json"), r#"{"experts.w": [3, 1024, 1024]}"#).unwrap();
    let tables = |flags: &str| {
        folder.run(&format!("plan --json --model model.json {flags}")).records()[1]["ledger"]["table_bytes"].clone()
    };
    let windows = format!("\u{feff}{}", TABLE.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let found = [TABLE.as_bytes(), windows.as_bytes(), &utf16].map(|bytes| {
        fs::write(folder.path("table"), bytes).unwrap();
        tables("--tuning table")
    });
    assert!(found.iter().all(|bytes| *bytes == found[0] && *bytes != tables("")));
}

#[rstest]
#[case("\"cluster\": 2", "\"cluster\": 3", "from 1 to 2")]
#[case("[2, 1024, 1024]", "[0, 1024, 1024]", "at least 1")]
#[case("[2, 1024, 1024]", "[1024, 1024]", "length")]
#[case("orthostep-tuning", "other", "its format")]
#[case("\n]}", "", "EOF")]
fn a_bad_tuning_table_is_named(#[case] old: &str, #[case] new: &str, #[case] cause: &str) {
    let folder = Folder::new();
    fs::write(folder.path("table.json"), TABLE.replace(old, new)).unwrap();
    assert_fails(
        folder.run("step --model tiny-moe --backend cpu --tuning table.json"),
        &["table.json", cause],
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_edits_with_no_gpu_and_names_their_faults() {
    let run = |folder: &Folder| {
        let mut command = orthostep("kernels check --json 4x64x64 --kernel-dir k");
        Finished::of(command.current_dir(folder.path("")).env("CUDA_VISIBLE_DEVICES", ""))
    };
    let records = run(&edited(&[(
        "launch.json",
        r#""extra_shared_bytes": 0"#,
        r#""extra_shared_bytes": 512"#,
    )]))
    .records();
    assert!(
        records
            .iter()
            .all(|record| record["verdict"] == "not run" && record["registers"].as_u64() > Some(8))
    );
    let resident = records.iter().filter(|record| record["kernel"] == "resident");
    assert_eq!(
        resident.map(|record| record["shared_bytes"].clone()).collect::<Vec<_>>(),
        [74_752, 75_264]
    );
    assert_fails(
        run(&edited(&[("tree_sum.cuh", "#pragma once", "oops")])),
        &["k/tree_sum.cuh(2)", "error"],
    );
}

/// The edited kernels whose verdict is not "equal".
fn findings(finished: &Finished) -> Vec<Value> {
    let records = finished.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    records.filter(|record| record["verdict"] != "equal").collect()
}

#[rstest]
#[case("guard", "fabsf(g[i])", "g[i]", "guard")]
#[case(
    "momentum",
    "fmaf(scalars.mu, m[i], taken) :",
    "fmaf(scalars.mu, taken, m[i]) :",
    "momentum"
)]
#[case("sum_squares", "squares.add(d);", "squares.add(fmaxf(d, 0));", "sum_squares")]
#[case("norms", "block < blocks;", "block + 1 < blocks;", "norms")]
#[case("normalise", "factors[matrix]", "factors[0]", "normalise")]
#[case("copy", "canonical(values[i])", "fabsf(values[i])", "copy")]
#[case("transpose", "= tile[row][column];", "= tile[row][column ^ 1];", "transpose")]
#[case("update", "w[i] * rates.decay", "w[i]", "update")]
#[case("adamw", "sqrtf(v[i])", "v[i]", "adamw")]
#[case("qk_clip", "w[i] *= factor", "w[i] /= factor", "qk_clip")]
#[case("reduce", "u32 rank = 1", "u32 rank = 2", "reduce")]
#[case(
    "product",
    "product, sums[i]);",
    "product, sums[i]);\n if (product.form == APPLY) outbox.pieces[0][0] = 0;",
    "iteration 2, X = Q·X"
)]
#[case(
    "resident",
    "write_to(shared.squares[product.d], -0.0f)",
    "write_to(shared.squares[product.d], product.shift)",
    "iteration 1, Z = c·(R·R) + b·R"
)]
#[case(
    "thin",
    "write_to(square(product.d));",
    "d[0] ^= product.c != NONE;\n write_to(square(product.d));",
    "iteration 1, Z = c·(R·R) + b·R"
)]
#[case(
    "product_mma",
    "shifted_by(product.shift,",
    "shifted_by(-product.shift,",
    "iteration 1, Z = c·(R·R) + b·R"
)]
#[case("product_simple", "+ product.shift", "- product.shift", "iteration 1, Z = c·(R·R) + b·R")]
#[ignore = "needs a GPU"]
fn cuda_locates_a_fault_in_each_kernel(
    #[case] kernel: &str,
    #[case] old: &str,
    #[case] new: &str,
    #[case] stage: &str,
) {
    let folder = edited(&[(&format!("{kernel}.cu"), old, new)]);
    let shape = match kernel {
        "product" => "40x512x1024",
        "product_simple" => "3x100x200 --product simple",
        "product_mma" => "3x100x200 --product mma",
        "thin" => "3x24x200",
        _ => "3x100x200",
    };
    let finished = folder.run(&format!("kernels check --json --kernel-dir k {shape}"));
    let [found] = &findings(&finished)[..] else {
        panic!("{}{}", finished.stdout, finished.stderr)
    };
    assert_eq!(
        [&found["build"], &found["kernel"], &found["finding"]["stage"]],
        ["edited", kernel, stage]
    );
    assert_eq!(finished.status, Some(1));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_finds_a_fault_in_the_passes() {
    let folder = edited(&[("passes.cuh", "fmaf(-rate,", "fmaf(rate,")]);
    let finished = folder.run("kernels check --kernel-dir k 3x100x200");
    assert_says(&finished.stderr, &["passes.cuh differs", "experts."]);
    assert_eq!(finished.status, Some(1));
    assert_fails(folder.run("step --model tiny-moe --kernel-dir k"), &["--inexact", "passes.cuh"]);
}

#[rstest]
#[case("grad_norm.cu", "if (k < KEPT)", "if (k < KEPT - 1)")]
#[case("line_sums.cu", "of[1] = fma(w, u, of[1])", "of[1] = fma(w, w, of[1])")]
#[case("scale_lines.cu", "index / columns", "0")]
#[case("options.cuh", "u * w < 0.0f", "u * w > 0.0f")]
#[ignore = "needs a GPU"]
fn cuda_finds_a_fault_in_a_rule(#[case] file: &str, #[case] old: &str, #[case] new: &str) {
    let folder = edited(&[(file, old, new)]);
    let finished = folder.run("kernels check --kernel-dir k 3x100x200");
    assert_says(&finished.stderr, &["the other rules differs"]);
    assert_eq!(finished.status, Some(1));
    assert_fails(folder.run("step --model tiny-moe --kernel-dir k"), &["--inexact", "other rules"]);
}

#[test]
fn the_thin_kernels_numbers_are_its_own() {
    let plan = |stages: usize, shape: &str| {
        let choice = format!(r#""kernel": "thin", "stages": {stages}"#);
        let folder = Folder::new();
        let entry = format!(r#"{{"shape": {shape}, "choice": {{{choice}}}}}"#);
        let table =
            format!(r#"{{"format": "orthostep-tuning", "version": 1, "entries": [{entry}]}}"#);
        fs::write(folder.path("table.json"), table).unwrap();
        fs::write(folder.path("model.json"), format!(r#"{{"experts.w": {shape}}}"#)).unwrap();
        folder.run("plan --model model.json --tuning table.json")
    };
    assert_fails(plan(32, "[4, 16, 512]"), &["a block of thin", "shared memory"]);
    assert_eq!([plan(4, "[4, 16, 512]").status, plan(32, "[4, 512, 512]").status], [Some(0); 2]);
}

/// The launch tables of a forecast tell which kernels would run.
fn table_bytes(folder: &Folder, model: &str) -> u64 {
    let records = folder.run(&format!("plan --json --model {model} --kernel-dir k")).records();
    records.iter().find_map(|it| it["ledger"]["table_bytes"].as_u64()).unwrap()
}

#[test]
fn a_product_kernel_from_before_strips_has_every_tile_listed() {
    let folders = [edited(&[]), edited(&[("product.cu", "#include \"strips.cuh\"", "")])];
    let [strips, tiles] = folders.map(|folder| {
        fs::write(folder.path("model.json"), r#"{"experts.w": [40, 136, 8192]}"#).unwrap();
        table_bytes(&folder, "model.json")
    });
    assert!(strips < tiles, "{strips}, {tiles}");
}

#[test]
fn an_edit_to_a_pass_is_never_hidden_by_fusing() {
    let tables = |folder: Folder| table_bytes(&folder, "gpt2-small");
    let (fused, earlier) = (tables(edited(&[])), edited(&[]));
    fs::remove_file(earlier.path("k/passes.cuh")).unwrap();
    let unfused = tables(earlier);
    assert_ne!(fused, unfused);
    assert_eq!(tables(edited(&[("product.cu", "// Kernel", "// Mine")])), fused);
    assert_eq!(tables(edited(&[("update.cu", "rates.decay", "1.0f")])), unfused);
    assert_eq!(tables(edited(&[("tree_sum.cuh", "sum = 0.0", "sum = 1.0")])), unfused);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_names_a_kernel_that_hangs() {
    // The consumers wait for a C that the loader never brings.
    let folder = edited(&[("product.cu", "if (product.c == NONE) {", "if (false) {")]);
    let finished = folder.run("kernels check --kernel-dir k 2x256x256 --time-limit 8");
    assert_says(&finished.stderr, &["product", "counts as hung"]);
    assert_eq!(finished.status, Some(1));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_marks_what_inexact_kernels_touch() {
    let folder = edited(&[("product.cuh", "fmaf(alpha, sum, beta * c)", "alpha * sum + beta * c")]);
    let check = "kernels check --json --kernel-dir k 9x100x200";
    assert_eq!(folder.run(check).status, Some(1));
    let judged = folder.run(&format!("{check} --inexact"));
    assert_eq!((judged.status, &findings(&judged)[0]["inexact"]), (Some(0), &json!(true)));
    assert!(findings(&judged)[0]["finding"]["accuracy"]["error"][1].as_f64() < Some(0.01));

    let step = "step --json --model tiny-moe";
    assert_fails(folder.run(&format!("{step} --kernel-dir k")), &["--inexact", "iteration"]);
    for (flags, mark) in [
        ("--kernel-dir k --inexact --save a", json!(true)),
        ("--resume a --backend cpu --save b", json!(true)),
        ("--resume b", json!(true)),
        ("", Value::Null),
    ] {
        assert_eq!(folder.run(&format!("{step} {flags}")).records()[0]["inexact"], mark, "{flags}");
    }
}

#[rstest]
#[case("passes.cuh", "fmaf(-rate,", "fmaf(rate,", true)]
#[case("adamw.cu", "sqrtf(v[i])", "v[i]", true)]
#[case("adamw.cu", "// AdamW", "// My AdamW", false)]
#[ignore = "needs a GPU"]
fn cuda_marks_edits_that_the_library_finds_inexact(
    #[case] file: &str,
    #[case] old: &str,
    #[case] new: &str,
    #[case] is_inexact: bool,
) {
    use orthostep::*;
    let (folder, device) = (edited(&[(file, old, new)]), gpu());
    let weight = Tensor::zeros(&device, DType::F32, &[4, 4]).unwrap();
    let group = Group::new(Options::default(), vec![Parameter::new("w", &weight)]);
    let settings = with(|it: &mut Settings| it.kernel_dir = Some(folder.path("k")));
    let optimizer = Optimizer::builder(&device).settings(settings).group(group).build().unwrap();
    optimizer.save(folder.path("saved")).unwrap();
    let manifest: Value = serde_json::from_slice(&folder.read("saved/manifest.json")).unwrap();
    assert_eq!(manifest["contents"]["inexact"] == true, is_inexact);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_tuning_drops_wrong_candidates_and_saves_a_table_that_loads() {
    let fault = "if (CONSUMERS == 1) d[0] = 0;\n    const bool diagonal";
    let folder = edited(&[("outbox.cuh", "const bool diagonal", fault)]);
    let records = folder.run("tune --json 2x200x300 --kernel-dir k --out table").records();
    let is_right = |tile: &str| {
        let of_tile = records.iter().filter(|record| {
            record["candidate"].as_str().is_some_and(|name| name.starts_with(tile))
        });
        of_tile.map(|record| record["equal"] == true).reduce(|a, b| a && b).unwrap()
    };
    assert_eq!(["64x64", "128x128"].map(is_right), [false, true]);
    fs::write(folder.path("model.json"), r#"{"experts.w": [2, 200, 300]}"#).unwrap();
    let [tuned, usual] = ["--tuning table", ""].map(|flags| {
        folder.run(&format!("step --json --model model.json {flags}")).records().remove(0)
    });
    assert_eq!(tuned["digest"], usual["digest"]);
    assert_says(&tuned["kernels"], &["wgmma 128x"]);
}

/// A folder that release 0.1 exported has no `masters.cu`, and its `Weights` follows nothing.
#[test]
#[ignore = "needs a GPU"]
fn cuda_follows_weights_with_kernels_from_before_that_setting() {
    let folder = edited(&[("elementwise.cuh", "if (!has_master ||", "if (true ||")]);
    fs::remove_file(folder.path("k/masters.cu")).unwrap();
    let settings = with(|it: &mut orthostep::Settings| {
        (it.kernel_dir, it.follow_weights) = (Some(folder.path("k")), true);
    });
    crate::phases::assert_followed(crate::phases::overwritten(&gpu(), settings, false));
}

fn with_no_gpu(folder: &Folder, arguments: &str) -> Finished {
    Finished::of(orthostep(arguments).current_dir(folder.path("")).env("CUDA_VISIBLE_DEVICES", ""))
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_no_unused_file_without_saying_so() {
    let folder = edited(&[("wgmma.cuh", "#pragma once", "#error oops")]);
    folder.write("k/mine.cu", "nonsense");
    folder.write("k/mine.cuh", "nonsense");
    let finished = with_no_gpu(&folder, "kernels check 4x16x64 --kernel-dir k");
    let notes =
        ["wgmma.cuh is edited, but", "mine.cuh is edited, but", "mine.cu is never compiled"];
    assert_says(&finished.stderr, &notes);
    assert!(!finished.stderr.contains("will not use passes.cuh"));

    let folder = edited(&[("options.cuh", "#pragma once", "#pragma once\n// Older")]);
    let finished = with_no_gpu(&folder, "kernels check 4x16x64 --kernel-dir k");
    assert_says(finished.stderr, &["will not use passes.cuh"]);
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_a_dump_that_points_to_the_edited_lines() {
    let folder = edited(&[]);
    let dump =
        |more| with_no_gpu(&folder, &format!("kernels dump 4x64x64 --kernel-dir k --json {more}"));
    let records = dump("--out d").records();
    let stems = records.iter().map(|record| record["kernel"].as_str().unwrap());
    let stem = stems.into_iter().find(|stem| stem.starts_with("resident")).unwrap();
    let ptx = String::from_utf8(folder.read(&format!("d/{stem}.ptx"))).unwrap();
    assert_says(ptx, &[".target sm_90a", "wgmma.mma_async", "k/resident.cu", ".loc"]);
    assert!(folder.read(&format!("d/{stem}.cubin")).starts_with(b"\x7fELF"));
    assert_fails(dump("--out other --nvdisasm ./absent"), &["absent", "no such program"]);
    assert!(!folder.path("other").exists());
}
