//! What `--model` makes of the files that a downloaded model has.

use std::fs;

use crate::command::Folder;
use crate::support::*;

#[track_caller]
fn assert_plan_says(folder: &Folder, model: &str, words: &[&str]) {
    let finished = folder.run(&format!("plan --model {model}"));
    assert_says(finished.stderr, words);
    assert_eq!(finished.status, Some(2));
}

#[test]
fn a_missing_shard_is_named_without_an_index() {
    let folder = Folder::new();
    let shards = [1, 2, 3].map(|number| format!("m/model-0000{number}-of-00003.safetensors"));
    for missing in &shards {
        for (shard, from) in shards.iter().zip(["g", "g-bias", "g-name"]) {
            folder.write(shard, folder.read(from));
        }
        folder.run("plan --json --model m").records();
        fs::remove_file(folder.path(missing)).unwrap();
        assert_plan_says(&folder, "m", &[missing, "missing"]);
    }
    folder.write("from-0/part-0-of-2.safetensors", folder.read("g"));
    assert_plan_says(&folder, "from-0", &["part-1-of-2.safetensors"]);
    folder.write("from-0/part-1-of-2.safetensors", folder.read("g-bias"));
    folder.run("plan --json --model from-0").records();
}

#[test]
fn an_index_stands_for_its_shards_and_attribute_files_are_passed_over() {
    let folder = Folder::new();
    let plan = |model| folder.run(&format!("plan --json --model {model}")).records();
    folder.write("m/a.safetensors", folder.read("g"));
    folder.write("m/._a.safetensors", b"\0\x05\x16\x07");
    assert_eq!(plan("m"), plan("g"));
    let index = "m/model.safetensors.index.json";
    folder.write(index, r#"{"metadata": {}, "weight_map": {"up": "a.safetensors"}}"#);
    assert_eq!(plan(index), plan("g"));
    folder.write(index, r#"{"weight_map": {"up": "a.safetensors", "down": "a.safetensors"}}"#);
    assert_plan_says(&folder, "m", &["a.safetensors", "lacks tensor down"]);
}

#[test]
fn other_files_are_told_what_to_pass() {
    let folder = Folder::new();
    folder.write("m/config.json", r#"{"architectures": ["Llama"], "model_type": "llama"}"#);
    assert_plan_says(&folder, "m/config.json", &["configuration", "pass the folder"]);
    assert_plan_says(&folder, "m", &["no .safetensors files"]);
    folder.write("m/pytorch_model.bin", b"PK\x03\x04 a zip file of pickles");
    folder.write("m/pytorch_model.bin.index.json", r#"{"weight_map": {"a": "pytorch_model.bin"}}"#);
    for model in ["m", "m/pytorch_model.bin", "m/pytorch_model.bin.index.json"] {
        assert_plan_says(&folder, model, &["pytorch_model.bin", "save_file"]);
    }
    folder.run("step --json --model g --save ck").records();
    assert_plan_says(&folder, "ck", &["checkpoint", "--resume"]);
}

#[test]
fn a_models_folder_takes_no_output_over_its_files_and_no_checkpoint() {
    let folder = Folder::new();
    folder.write("m/a.safetensors", folder.read("g"));
    folder.write("m/config.json", "mine");
    let assert_kept = |arguments: &str| {
        assert_says(folder.run(&format!("step {arguments}")).stderr, &["would replace the input"]);
        assert_eq!(folder.read("m/config.json"), b"mine");
        assert!(!folder.path("m/manifest.json").exists());
    };
    assert_kept("--model m --save m");
    folder.write("m/model.safetensors.index.json", r#"{"weight_map": {"up": "a.safetensors"}}"#);
    assert_kept("--model m/model.safetensors.index.json --out m/config.json");
}
