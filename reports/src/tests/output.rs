//! The files that are written, and the trace.

use std::{fs, io::Cursor, path::PathBuf};

use serde_json::{Value, json};

use super::{
    made_up,
    support::{REPORTS, records, with},
};
use crate::{
    Records, Report, chrome_trace, compare, draw,
    drawing::colour::{BACKGROUND, BLUE, Colour, TEXT},
    files,
    records::distinct,
};

fn names(paths: impl IntoIterator<Item = PathBuf>) -> Vec<String> {
    let name = |path: PathBuf| path.file_name().unwrap().to_str().unwrap().to_owned();
    let mut names: Vec<_> = paths.into_iter().map(name).collect();
    names.sort();
    names
}

#[test]
fn each_report_writes_its_pictures_and_nothing_else() {
    let (root, all) = (tempfile::tempdir().unwrap(), records(&made_up::one_of_each()));
    let folder = root.path().join("not/yet/made");
    let drawn = names(REPORTS.into_iter().flat_map(|it| draw(it, &all, &folder).unwrap()));
    let expected = "doctor host layout-dense-1b memory-moe-30b offload orthogonalize parity \
                    pinning quality-decaying ranking-gradients ranks-moe-30b segments step \
                    timeline-dense-1b-fsdp1-state training-step-dense-1b training";
    assert_eq!(drawn, Vec::from_iter(expected.split(' ').map(|name| format!("{name}.png"))));
    assert_eq!(names(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())), drawn);
}

#[test]
fn a_picture_decodes_to_bars_and_letters_and_is_the_same_each_time() {
    let folder = tempfile::tempdir().unwrap();
    let all = records(&[made_up::offload("dense-1b", 90.0)]);
    let faster = records(&[made_up::offload("dense-1b", 60.0)]);
    let [first, second] = [(); 2].map(|()| {
        let paths = compare(&all, &faster, folder.path()).unwrap();
        assert_eq!(paths, [folder.path().join("compare-offload.png")]);
        fs::read(&paths[0]).unwrap()
    });
    assert!(first == second);

    let mut decoder = png::Decoder::new(Cursor::new(first));
    decoder.set_transformations(png::Transformations::EXPAND);
    let mut reader = decoder.read_info().unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    assert_eq!(reader.next_frame(&mut pixels).unwrap().width, 1400);
    for Colour(red, green, blue) in [BACKGROUND, BLUE, TEXT] {
        let count = pixels.as_chunks().0.iter().filter(|&&it| it == [red, green, blue]).count();
        assert!(count > 500, "{count} pixels of {red}, {green}, {blue}");
    }
}

#[test]
fn file_names_are_short_plain_and_distinct() {
    let long = "x".repeat(300);
    let subjects = ["a", "A", "../a", "..\\a", "a b", "a_b", "", "模型", &long, &long[1..]];
    let mut all = Vec::from(subjects.map(|subject| files::name("memory", &[subject])));
    all.extend([["a-b", "c"], ["a", "b-c"]].map(|parts| files::name("memory", &parts)));
    for name in &all {
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c);
        assert!(name.len() < 80 && name.chars().all(plain), "{name}");
    }
    assert_eq!(distinct(all.clone()), all);
}

#[test]
fn with_nothing_to_draw_the_wanted_jobs_are_named() {
    let (root, none) = (tempfile::tempdir().unwrap(), Records::default());
    let folder = root.path().join("pictures");
    let message = draw(Report::Memory, &none, &folder).unwrap_err().to_string();
    assert_eq!(message, "nothing to draw: no record has the job memory or host or pinning");
    assert!(compare(&none, &none, &folder).is_err() && !folder.exists());
    assert!(chrome_trace(&none).unwrap_err().to_string().ends_with("the job timeline"));
}

#[test]
fn a_failed_write_is_named_and_leaves_no_part() {
    let folder = tempfile::tempdir().unwrap();
    let taken = folder.path().join("parity.png");
    fs::create_dir(&taken).unwrap();
    let all = records(&[made_up::parity("dp8", "cpu", "local", true)]);
    let message = draw(Report::Parity, &all, folder.path()).unwrap_err().to_string();
    assert!(message.starts_with(&format!("cannot write {}: ", taken.display())), "{message}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_picture_too_tall_to_read_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let all = Vec::from_iter((0..200).map(|place| made_up::offload(&place.to_string(), 90.0)));
    let message = draw(Report::Timing, &records(&all), folder.path()).unwrap_err().to_string();
    assert!(message.starts_with("cannot draw offload.png: ") && message.ends_with("fewer records"));
}

#[test]
fn a_trace_has_a_process_a_rank_a_thread_a_stream_and_microseconds() {
    let product = with(made_up::span("compute", "product", 1.5, 1.75), &[("/detail", json!("A"))]);
    let spans = json!([product, made_up::span("fetch", "fetch", 0.0, 2.0)]);
    let all = [0, 1].map(|rank| with(made_up::timeline(rank, 2, 1), &[("/spans", spans.clone())]));
    let trace: Value = serde_json::from_str(&chrome_trace(&records(&all)).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let name = |kind: &str, key: &str, span: &Value| {
        let named = events.iter().find(|it| it["name"] == kind && it[key] == span[key]);
        named.unwrap()["args"]["name"].clone()
    };
    let row = |span: &Value| {
        let (process, thread) =
            (name("process_name", "pid", span), name("thread_name", "tid", span));
        json!([process, thread, span["name"], span["ts"], span["dur"], span["args"]])
    };
    let expected = [0, 1].map(|rank| {
        let process = format!("rank {rank} (dense-1b, fsdp2, offload state, simulated)");
        [
            json!([process, "fetch", "fetch", 0.0, 2000.0, {}]),
            json!([process, "compute", "product", 1500.0, 250.0, {"detail": "A"}]),
        ]
    });
    let spans = events.iter().filter(|it| it["ph"] == "X");
    assert_eq!(Vec::from_iter(spans.map(row)), expected.concat());
}
