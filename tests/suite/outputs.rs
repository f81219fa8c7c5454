//! No output replaces an input, and a command that fails has changed nothing.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use orthostep::Error;
use orthostep::lab::files::{self, StagedFile};
use rstest::rstest;

use crate::command::Folder;
use crate::support::*;

/// Every file and folder under this one, hidden ones too.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut all = BTreeMap::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            all.extend(contents(&path));
        }
        all.insert(path.clone(), fs::read(path).ok());
    }
    all
}

#[track_caller]
fn assert_fails_cleanly(folder: &Folder, setup: &str, arguments: &str, words: &[&str]) {
    let before = contents(&folder.path(""));
    let finished = folder.run_after(setup, arguments);
    assert_says(&finished.stderr, words);
    assert_eq!(finished.status, Some(2), "{arguments}");
    let after = contents(&folder.path(""));
    assert!(before == after, "{arguments}: {:?} became {:?}", before.keys(), after.keys());
}

#[test]
fn no_output_replaces_an_input_by_any_path_or_link() {
    let folder = Folder::new();
    folder.run("step --json --weights w --grads g --save ck").records();
    folder.write("model/a.safetensors", folder.read("g"));
    folder.write("model/config.json", "{}");
    folder.write("sizes.json", r#"{"up": [6, 10]}"#);
    folder.write("pictures/trace.json", r#"{"up": [6, 10]}"#);
    folder.write("pictures/quality.jsonl", folder.read("g"));
    folder.write("index/model.safetensors.index.json", r#"{"weight_map": {"up": "../g"}}"#);
    fs::hard_link(folder.path("g"), folder.path("hard")).unwrap();
    for (target, link) in [("g", "soft"), ("ck", "ck-link"), ("ck/manifest.json", "manifest-link")]
    {
        symlink(target, folder.path(link)).unwrap();
    }

    for arguments in [
        "step --model g --out g",
        "step --model g --out model/../g --layout fsdp2 --transport tcp",
        "step --model soft --out g --backend oracle",
        "step --model g --out soft",
        "step --model g --out hard",
        "step --model sizes.json --out sizes.json",
        "step --model model --out model/a.safetensors",
        "step --model model --out model/config.json",
        "step --model index --out g",
        "step --model index/model.safetensors.index.json --out hard",
        "step --weights w --grads g-bias g --out g",
        "step --weights g --grads g --out g",
        "step --resume ck --out ck/manifest.json",
        "step --resume ck --out ck-link/save-1.rank-00000.safetensors",
        "step --resume ck-link --out ck/save-1.extra.safetensors",
        "step --resume ck --out manifest-link",
        "step --weights w --save ck --out ck/save-2.rank-00000.safetensors",
        "step --weights w --save new --out ./new",
        "step --model ck/save-1.rank-00000.safetensors --save ck-link",
        "step --weights ck/save-1.rank-00000.safetensors --save ck",
        "orthogonalize g --out g",
        "orthogonalize soft --out hard",
        "tune --model sizes.json --out sizes.json",
        "quality pictures/quality.jsonl --out pictures",
        "timeline --model pictures/trace.json --out pictures",
    ] {
        assert_fails_cleanly(&folder, ":", arguments, &["would replace"]);
    }
    // A file of the user's own may lie beside a checkpoint, and be written again.
    for _ in 0..2 {
        folder.run("step --json --resume ck --grads g --save ck --out ck/weights").records();
    }
}

#[rstest]
fn a_step_that_cannot_write_one_output_changes_none(
    #[values("--layout fsdp8", "--layout fsdp8 --transport tcp")] ranks: &str,
) {
    // Each rank's file is smaller than the weights, so there is room for the checkpoint alone.
    let (folder, limit) = (Folder::new(), "trap '' XFSZ; ulimit -f 200");
    files::write(&folder.path("big"), &[("norm", &noise(&[1 << 16], 0))], None).unwrap();
    let step = format!("step --json --backend cpu --grads big {ranks}");
    folder.run_after(limit, &format!("{step} --weights big --save ck")).records();
    folder.write("out", "the last result");
    for save in ["ck", "runs/1/ck"] {
        let arguments = format!("{step} --resume ck --save {save} --out out");
        assert_fails_cleanly(&folder, limit, &arguments, &["out: cannot be written"]);
    }
}

#[test]
fn a_command_that_cannot_print_changes_nothing() {
    let folder = Folder::new();
    folder.run("step --json --weights w --grads g --save ck").records();
    for arguments in [
        "step --weights w --grads g --out w --save ck",
        "step --resume ck --grads g --save ck --backend oracle",
        "orthogonalize g --out out",
        "quality g --out new/pictures",
        "timeline --model g --out new/pictures",
        "report memory --json --model g --layouts single --out new/pictures",
    ] {
        assert_fails_cleanly(&folder, "exec >/dev/full", arguments, &["standard output"]);
    }
}

#[test]
fn records_are_not_written_without_their_pictures() {
    let (folder, report) = (Folder::new(), "report memory --model g --layouts single --out r");
    assert_fails_cleanly(&folder, "trap '' XFSZ; ulimit -f 16", report, &["png", "too large"]);
    fs::create_dir_all(folder.path("r/ranks-g.png")).unwrap();
    assert_fails_cleanly(&folder, ":", report, &["ranks-g.png"]);
    folder.write("r/memory.jsonl", "my own notes");
    assert_fails_cleanly(&folder, ":", report, &["memory.jsonl", "line 1"]);
}

#[test]
fn old_files_are_put_back_if_the_last_change_fails() {
    let folder = Folder::new();
    let before = contents(&folder.path(""));
    let staged = ["w", "new"].map(|name| StagedFile::new(&folder.path(name), b"new").unwrap());
    let result = files::commit(staged.into(), || {
        assert_eq!([folder.read("w"), folder.read("new")], [b"new"; 2]);
        Err(Error::Plan("planted".into()))
    });
    assert_refused(result, &["planted"]);
    assert!(contents(&folder.path("")) == before);
}

#[test]
fn a_second_model_adds_to_the_records_of_the_first() {
    let folder = Folder::new();
    for (command, name) in [("report memory --layouts single", "memory"), ("timeline", "timeline")]
    {
        let run = |model| folder.run(&format!("{command} --json --model {model} --out r")).stdout;
        let printed = run("g") + &run("g-shape");
        assert_eq!(String::from_utf8(folder.read(&format!("r/{name}.jsonl"))).unwrap(), printed);
    }
    assert_says(String::from_utf8(folder.read("r/trace.json")).unwrap(), &["(g, ", "(g-shape, "]);
}
