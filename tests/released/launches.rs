//! Tuning tables and `launch.json`. With no GPU, a choice of kernel shows in the size that `plan`
//! forecasts for Hopper's launch tables.

use std::fs;
use std::path::Path;

use rstest::rstest;
use serde_json::json;

use crate::support::{read_json, run, stored};

const TUNED: [usize; 3] = [24, 768, 3072];

/// The forecast for one stack of matrices. `launch` replaces the `launch.json` of a fresh export.
fn table_bytes(
    shape: [usize; 3],
    flags: &str,
    tuning: Option<&Path>,
    launch: Option<&Path>,
) -> Result<u64, String> {
    let folder = tempfile::tempdir().unwrap();
    let (folder, mut files) = (folder.path(), Vec::from_iter(tuning.map(|it| ("--tuning", it))));
    fs::write(folder.join("model.json"), json!({"experts.w": shape}).to_string()).unwrap();
    if let Some(launch) = launch {
        run(folder, "kernels export kernels", &[]).unwrap();
        fs::copy(launch, folder.join("kernels/launch.json")).unwrap();
        files.push(("--kernel-dir", Path::new("kernels")));
    }
    let printed = run(folder, &format!("plan --model model.json {flags}"), &files)?;
    Ok(printed.iter().find_map(|line| line["ledger"]["table_bytes"].as_u64()).unwrap())
}

#[test]
fn each_entry_of_a_tuning_table_decides_its_shape() {
    let table = stored("tuning.json");
    let tuned = |shape| table_bytes(shape, "", Some(&table), None).unwrap();
    let untuned = |shape, flags| table_bytes(shape, flags, None, None).unwrap();
    assert_eq!(tuned([16, 64, 512]), untuned([16, 64, 512], "--product simple"));
    assert_ne!(tuned([16, 64, 512]), untuned([16, 64, 512], ""));
    // This entry says more than which kernel.
    assert_ne!(tuned(TUNED), untuned(TUNED, ""));
    assert_ne!(tuned(TUNED), untuned(TUNED, "--product 64x128"));
}

#[test]
fn launch_json_as_exported_changes_nothing() {
    let exported = table_bytes(TUNED, "", None, Some(&stored("launch.json")));
    assert_eq!(exported.unwrap(), table_bytes(TUNED, "", None, None).unwrap());
}

#[test]
fn an_edited_launch_json_sets_the_choice_and_the_scratch() {
    let edited = table_bytes(TUNED, "", None, Some(&stored("launch-edited.json"))).unwrap();
    let same_choice = table_bytes(TUNED, "", Some(&stored("tuning.json")), None).unwrap();
    assert_eq!(edited, same_choice + (1 << 20));
}

/// Not every key shows in the forecast, but one that was skipped could not be refused.
#[rstest]
#[case("tuning.json", "/entries/0/choice", &["stages", "cluster", "band_rows", "window", "blocks"])]
#[case("launch-edited.json", "/choice", &["stages", "cluster", "band_rows", "window", "blocks"])]
#[case("launch-edited.json", "", &["extra_shared_bytes", "scratch_bytes"])]
fn every_key_is_read(#[case] name: &str, #[case] object: &str, #[case] keys: &[&str]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    for key in keys {
        let mut contents = read_json(&stored(name));
        contents.pointer_mut(object).unwrap()[key] = json!(1_u64 << 40);
        fs::write(&file, contents.to_string()).unwrap();
        let given = |wanted: bool| wanted.then(|| file.path());
        let is_table = name == "tuning.json";
        let message = table_bytes(TUNED, "", given(is_table), given(!is_table)).unwrap_err();
        assert!(message.contains(key), "{key}: {message}");
    }
}
