//! `--save` and `--resume`, and saves that do not finish.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use orthostep::lab::files;
use orthostep::*;
use serde_json::Value;

use crate::command::Folder;
use crate::support::*;

on_each_backend!(a_resumed_command_writes_what_an_unbroken_one_does);

fn a_resumed_command_writes_what_an_unbroken_one_does(device: &Device) {
    let (folder, backend) = (Folder::new(), format!("--backend {}", backend_name(device)));
    let run = |arguments: &str| folder.run(&format!("step --json {arguments}")).records();
    run("--backend oracle --weights w --grads g g-bias g --preset nemo --out expected");
    for (first, second) in [
        (format!("{backend} --layout fsdp2"), format!("{backend} --layout zero3 --offload state")),
        ("--backend oracle".into(), format!("{backend} --layout dp2")),
        (format!("{backend} --offload all"), "--backend oracle".into()),
    ] {
        run(&format!("{first} --weights w --grads g --preset nemo --save saved"));
        run(&format!("{second} --resume saved --grads g-bias --save saved"));
        run(&format!("{first} --resume saved --grads g --out found"));
        assert_eq!(folder.read("found"), folder.read("expected"), "{first}, then {second}");
    }
}

#[test]
fn bad_folders_are_refused_and_nothing_is_lost() {
    let folder = Folder::new();
    folder.run("step --json --weights w --grads g --save saved").records();
    fs::create_dir(folder.path("mine")).unwrap();
    fs::write(folder.path("mine/manifest.json"), "my own").unwrap();
    for (arguments, words) in [
        ("--resume nowhere --grads g --out o", &["nowhere", "no such folder"][..]),
        ("--resume saved --grads g-shape --out o", &["g-shape", "[10, 6]"]),
        ("--resume saved --model tiny-moe", &["different model"]),
        ("--resume saved --grads g --momentum-type bf16 --save saved", &["bf16 momentum"]),
        ("--weights w --grads g --save w", &["not a folder"]),
        ("--weights w --grads g --save mine", &["would be lost"]),
    ] {
        let finished = folder.run(&format!("step {arguments}"));
        assert_says(finished.stderr, words);
        assert_eq!(finished.status, Some(2), "{arguments}");
    }
    assert_eq!(folder.read("mine/manifest.json"), b"my own");
    folder.run("step --json --resume saved --grads g --out o").records();
}

/// Weights of 3 MiB with their state, a checkpoint of them in `saved`, and the next one's digest.
struct Saving {
    folder: Folder,
    digests: [Value; 2],
}

const SAVE: &str =
    "step --backend cpu --json --layout fsdp2 --weights big --grads big --save saved";

impl Saving {
    fn new() -> Self {
        let folder = Folder::new();
        files::write(&folder.path("big"), &[("norm", &noise(&[1 << 18], 0))], None).unwrap();
        let digest = |arguments: &str| folder.run(arguments).records()[0]["digest"].clone();
        let next = digest(SAVE);
        Self { digests: [digest(&format!("{SAVE} --lr 0.5")), next], folder }
    }

    /// Which of the two the folder holds.
    fn found(&self) -> usize {
        let records = self.folder.run("step --backend cpu --json --resume saved").records();
        self.digests.iter().position(|digest| *digest == records[0]["digest"]).unwrap()
    }

    /// With files limited to this many blocks. Passing the limit kills the process, unless it `survives`.
    fn limited(&self, blocks: usize, survives: bool) -> Finished {
        let trap = if survives { "trap '' XFSZ;" } else { "" };
        let script = format!("{trap} ulimit -c 0; ulimit -f {blocks}; exec \"$0\" {SAVE}");
        let mut command = Command::new("sh");
        Finished::of(
            command
                .args(["-c", &script])
                .arg(orthostep("").get_program())
                .current_dir(self.folder.path("")),
        )
    }

    fn files(&self) -> usize {
        fs::read_dir(self.folder.path("saved")).unwrap().count()
    }
}

#[test]
#[cfg(unix)]
fn a_full_disk_is_an_error_that_keeps_the_last_checkpoint() {
    let saving = Saving::new();
    for blocks in [0, 1, 1000] {
        let finished = saving.limited(blocks, true);
        assert_says(finished.stderr, &["saved", "cannot be written", "too large"]);
        assert_eq!((finished.status, saving.found(), saving.files()), (Some(2), 0, 3));
    }
}

#[test]
#[cfg(unix)]
fn a_save_that_is_killed_leaves_one_whole_checkpoint() {
    let saving = Saving::new();
    for blocks in [0, 1, 500, 1500] {
        assert_eq!((saving.limited(blocks, false).status, saving.found()), (None, 0));
    }
    // Later and later, until the save gets through.
    let mut delay = Duration::ZERO;
    while saving.found() == 0 {
        let mut command = orthostep(SAVE);
        command.current_dir(saving.folder.path("")).stdout(Stdio::null()).stderr(Stdio::null());
        let mut process = command.spawn().unwrap();
        std::thread::sleep(delay);
        process.kill().and_then(|()| process.wait()).unwrap();
        delay += delay / 16 + Duration::from_millis(1);
        assert!(delay < TIME_LIMIT);
    }
    saving.folder.run(SAVE).records();
    assert_eq!((saving.found(), saving.files()), (1, 3));
}

#[test]
fn the_oracle_refuses_the_checkpoints_that_the_optimizer_does() {
    let folder = Folder::new();
    folder.run("step --json --weights w --grads g --save saved").records();
    let finished = folder.run("step --backend oracle --resume saved --momentum-type bf16");
    assert_says(finished.stderr, &["bf16 momentum"]);
    assert_eq!(finished.status, Some(2));
}
