//! `orthostep parity`

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::backend::Backend;
use super::flags::{OptionFlags, PipelineFlags, parse};
use super::output::{Output, count, mib, note};
use super::ranks::{RankFlags, Ranks};
use super::{FAILED_CHECK, SUCCESS};
use crate::lab::parity::{Case, Judge, Standard, Sweep, shrink};
use crate::lab::{Model, World, forecast};
use crate::options::require;
use crate::{Error, Layout, Result};

#[derive(Args)]
pub(super) struct Parity {
    /// A built-in model, a JSON manifest, a safetensors file or a model's folder. Values are random
    #[arg(long, default_value = "tiny-moe")]
    model: String,
    /// Check these layouts in place of the built-in table
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse::<Layout>)]
    layouts: Vec<Layout>,
    /// Run only these cases, or rows of cases, as in uneven,experts/fsdp8
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cases: Vec<String>,
    /// Cut a large model down, keeping each mesh and each distinct placement
    #[arg(long)]
    shrink: bool,
    /// Steps in each case, each with fresh gradients
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=1_000_000))]
    steps: u32,
    /// The seed of the values, and on the CPU of the order of execution
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// A folder that every rank sees, for the checkpoints of the resume cases [default: the temporary one]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
    #[command(flatten)]
    ranks: RankFlags,
}

impl Parity {
    pub fn run(&self, output: Output) -> Result<u8> {
        require(
            "backend",
            Backend::Oracle,
            self.ranks.backend != Backend::Oracle,
            "auto, cuda or cpu",
        )?;
        let (options, settings) = (self.options.options()?, self.pipeline.settings()?);
        let output = output.marked(&settings)?;
        let model = Model::load(&self.model)?.routed(&self.options.routing())?;
        let mut sweep =
            Sweep { model, options, settings, steps: self.steps as usize, seed: self.seed.into() };
        let ranks = self.ranks.resolve()?;

        let (mut cases, mut notes) = match self.layouts[..] {
            [] => sweep.table()?,
            _ => (self.layouts.iter().map(|layout| sweep.case(layout)).collect(), Vec::new()),
        };
        // Before cases are chosen, so that replaying one of them sees the same model.
        if self.shrink {
            notes.extend(shrink(&mut sweep, &cases)?);
        }
        self.choose(&mut cases, &mut notes, &ranks)?;
        if ranks.seat.as_ref().is_none_or(|seat| seat.rank == 0) {
            let cost = sweep.cost(&cases, ranks.backend == Backend::Cpu)?;
            let advice = if self.shrink { "" } else { "; --shrink cuts the model down" };
            forecast::require_host_bytes(cost.host_bytes, advice)?;
            let seconds = cost.seconds_here();
            notes.push(format!(
                "{} of {}, {} parameters; forecast: about {} and {} MiB of host memory{}",
                count(cases.len(), "case"),
                self.model,
                sweep.model.parameters(),
                indicatif::HumanDuration(Duration::from_secs_f64(seconds.max(1.0))),
                mib(cost.host_bytes),
                if seconds > 600.0 { advice } else { "" },
            ));
        }

        let world_size = cases.iter().map(Case::world_size).max().unwrap_or(1);
        let work = |world: &World| {
            notes.iter().filter(|_| world.leads()).for_each(note);
            self.sweep(&sweep, &cases, world, &ranks, output)
        };
        ranks.run(world_size, work, Some(self.seed.into()))
    }

    /// Keeps the cases that were asked for. Those of the table that need more ranks than a launcher
    /// gave are left out, unless they were asked for.
    fn choose(&self, cases: &mut Vec<Case>, notes: &mut Vec<String>, ranks: &Ranks) -> Result<()> {
        let picks = |wanted: &String, case: &Case| {
            case.name == *wanted || case.name.starts_with(&format!("{wanted}/"))
        };
        if let Some(unknown) =
            self.cases.iter().find(|wanted| !cases.iter().any(|case| picks(wanted, case)))
        {
            let names: Vec<&str> = cases.iter().map(|case| case.name.as_str()).collect();
            return Err(Error::option(
                "cases",
                format!("'{unknown}' is not among {}", names.join(", ")),
            ));
        }
        cases.retain(|case| {
            self.cases.is_empty() || self.cases.iter().any(|wanted| picks(wanted, case))
        });

        let started = ranks.seat.as_ref().map_or(usize::MAX, |seat| seat.world_size);
        let unshared = self.scratch.is_none()
            && ranks.seat.as_ref().is_some_and(|seat| !seat.is_on_one_machine());
        let impossible = |case: &mut Case| {
            case.world_size() > started || (unshared && case.resumed_from.is_some())
        };
        for case in cases.extract_if(.., impossible) {
            let reason = match case.world_size() {
                size if size > started => {
                    format!("{} needs {size} ranks, but {started} were started", case.name)
                }
                _ => format!("{} needs --scratch, a folder that all the machines share", case.name),
            };
            if !self.cases.is_empty() || !self.layouts.is_empty() {
                return Err(Error::Layout(reason));
            }
            notes.push(format!("left out: {reason}"));
        }
        Ok(())
    }

    fn sweep(
        &self,
        sweep: &Sweep,
        cases: &[Case],
        world: &World,
        ranks: &Ranks,
        output: Output,
    ) -> Result<u8> {
        let standard = Standard::for_device(&world.device)?;
        let against = match standard {
            Standard::Oracle => "the oracle",
            Standard::SingleRank => "one rank on this card, itself within 5% of f64",
        };
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let progress = if world.leads() {
            ProgressBar::new(cases.len() as u64).with_style(style)
        } else {
            ProgressBar::hidden()
        };
        progress.enable_steady_tick(Duration::from_millis(200));

        let mut judge = Judge::new(sweep, world, standard);
        judge.scratch = self.scratch.clone().unwrap_or(judge.scratch);
        let mut registration = None;
        let (mut rows, mut failures, mut kernels) = (Vec::new(), Vec::new(), BTreeSet::new());
        for case in cases {
            progress.set_message(case.name.clone());
            let started = Instant::now();
            let Some(verdict) = judge.run(case).inspect_err(|_| progress.finish_and_clear())?
            else {
                continue;
            };
            let (seconds, size) = (started.elapsed().as_secs_f64(), case.layout.world_size());
            let replay = verdict.mismatch.as_ref().map(|_| {
                replay_line(
                    std::env::args_os().map(|word| word.to_string_lossy().into()),
                    &case.name,
                )
            });
            progress.suspend(|| {
                output.measured("parity", &world.device, &json!({
                    "case": case.name,
                    "model": self.model,
                    "layout": case.layout.to_string(),
                    "resumed_from": case.resumed_from.as_ref().map(Layout::to_string),
                    "ranks": size,
                    "registration": verdict.registration,
                    "backend": ranks.backend.name(),
                    "transport": ranks.transport.name(),
                    "simulated": size > 1 && world.process().is_none_or(|process| process.gpus < process.world_size),
                    "against": if standard == Standard::Oracle { "oracle" } else { "single" },
                    "steps": self.steps,
                    "seed": self.seed,
                    "equal": verdict.mismatch.is_none(),
                    "digest": verdict.digest,
                    "mismatch": verdict.mismatch,
                    "replay": replay,
                }))
            });
            let result = if verdict.mismatch.is_none() { "equal" } else { "DIFFERENT" };
            rows.push([
                case.name.clone(),
                size.to_string(),
                result.into(),
                verdict.digest[..12].into(),
                format!("{seconds:.1}"),
            ]);
            failures.extend(verdict.mismatch.zip(replay).map(|(mismatch, replay)| {
                format!("{}: {mismatch}\n  replay: {replay}", case.name)
            }));
            kernels.extend(verdict.product_kernels);
            registration = registration.max(verdict.registration);
            progress.inc(1);
        }
        progress.finish_and_clear();
        if !world.leads() {
            return Ok(SUCCESS);
        }

        note(format!("products: {}", Vec::from_iter(kernels).join(", ")));
        registration.inspect(|kind| note(format!("registration of exchange buffers: {kind}")));
        output.table(["case", ">ranks", "result", "digest", ">seconds"], &rows);
        failures.iter().for_each(|failure| output.text(failure));
        let equal = cases.len() - failures.len();
        output.text(format!(
            "{equal} of {}: weights and state on every rank equal, bit for bit, {against}",
            count(cases.len(), "case")
        ));
        Ok(if failures.is_empty() { SUCCESS } else { FAILED_CHECK })
    }
}

/// The same command for one case alone, quoted for a shell.
fn replay_line(arguments: impl IntoIterator<Item = String>, case: &str) -> String {
    let (mut words, mut arguments) = (Vec::new(), arguments.into_iter());
    while let Some(word) = arguments.next() {
        match word.as_str() {
            "--cases" => _ = arguments.next(),
            _ if word.starts_with("--cases=") => {}
            _ if !word.is_empty()
                && word.chars().all(|c| c.is_alphanumeric() || "-_=./,:".contains(c)) =>
            {
                words.push(word)
            }
            _ => words.push(format!("'{}'", word.replace('\'', r"'\''"))),
        }
    }
    format!("{} --cases {case}", words.join(" "))
}

#[test]
fn a_replay_keeps_the_flags_and_names_one_case() {
    let given = [
        "orthostep",
        "parity",
        "--cases",
        "more",
        "--route",
        "*.w2=adamw",
        "--cases=bf16",
        "--seed=3",
    ];
    let line = replay_line(given.map(String::from), "more/zero3");
    assert_eq!(line, "orthostep parity --route '*.w2=adamw' --seed=3 --cases more/zero3");
}
