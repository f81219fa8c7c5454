//! `orthostep parity`

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use itertools::Itertools;
use orthostep_reports::Report;
use serde_json::json;

use super::flags::{StepFlags, parse};
use super::input_files::InputFiles;
use super::limits::require_whole_tensors;
use super::output::{FAILED_CHECK, Output, SUCCESS, count, note};
use super::pictures::RecordFolder;
use super::progress::{Progress, roughly};
use super::ranks::{RankFlags, run_on_ranks};
use super::table::{Row, mib};
use crate::lab::launch::{Backend, RankConfig, RankRunner};
use crate::lab::model::forecast;
use crate::lab::parity::{Case, ParityCheck, ParityTarget, Sweep, shrink};
use crate::{DType, Error, Layout, Result};

#[derive(Args)]
pub(super) struct Parity {
    /// A built-in model, a JSON manifest, a safetensors file or a model's folder. Values are random
    #[arg(long, default_value = "tiny-moe")]
    model: String,
    /// f32 or bf16, for every weight [default: each one's own type, or f32]
    #[arg(long, value_name = "TYPE", value_parser = parse::<DType>)]
    weight_type: Option<DType>,
    /// Check these layouts in place of the built-in ones. With --cases, in every row that it names
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse::<Layout>)]
    layouts: Vec<Layout>,
    /// Run only these cases, or rows of cases, as in uneven,experts/fsdp8; or all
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
    /// Also write the records and a picture here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    step: StepFlags,
    #[command(flatten)]
    ranks: RankFlags,
}

/// A sweep whose cases are chosen and checked.
struct Prepared<'a> {
    sweep: Sweep,
    cases: Vec<Case>,
    /// What the records call the model.
    label: String,
    folder: Option<RecordFolder<'a>>,
}

impl Parity {
    pub fn run(&self, output: Output) -> Result<u8> {
        self.ranks.backend.require_engine()?;
        let (options, settings) = (self.step.options.options()?, self.step.settings()?);
        let output = output.marked(&settings)?;
        let model = self.step.options.model(&self.model, self.weight_type)?;
        let mut sweep =
            Sweep { model, options, settings, steps: self.steps as usize, seed: self.seed.into() };
        let ranks = self.ranks.resolve()?;

        let inputs = InputFiles::new(Some(&self.model), &sweep.settings)?;
        let out = self.out.as_ref().filter(|_| ranks.is_leader());
        let folder = out.map(|out| RecordFolder::open(out, "parity", inputs)).transpose()?;

        let (mut cases, mut notes) = self.cases(&mut sweep, ranks.backend)?;
        let progress = if ranks.is_leader() {
            Progress::doing("planning the cases")
        } else {
            Progress::hidden()
        };
        // Shrinking comes before selection, so that replaying one case sees the same model.
        let whole = sweep.model.parameters();
        if self.shrink {
            notes.extend(shrink(&mut sweep, &cases)?);
        }
        let label = self.label(sweep.model.parameters(), whole);
        Case::select(&mut cases, &self.cases)?;
        // A case that cannot run is left out of the built-in table, and is an error if it was named.
        let obstacle = |case: &Case| case.obstacle(&ranks, self.scratch.is_some());
        let wants_every_case = self.cases.iter().all(|name| name == "all");
        for (case, reason) in cases.iter().filter_map(|case| Some((case, obstacle(case)?))) {
            if !wants_every_case
                || self.layouts.iter().any(|layout| layout.to_string() == case.name)
            {
                return Err(Error::Layout(reason));
            }
            notes.push(format!("left out: {reason}"));
        }
        cases.retain(|case| obstacle(case).is_none());
        let world_size = cases.iter().map(Case::world_size).max().unwrap_or(1);
        ranks.check_size(world_size)?;
        if ranks.is_leader() {
            let advice = if self.shrink { "" } else { "; --shrink cuts the model down" };
            for (variation, cases) in &cases.iter().chunk_by(|case| case.variation) {
                let model = sweep.problem(variation)?.model;
                require_whole_tensors(&model, advice)?;
                cases.into_iter().try_for_each(|case| model.check_layout(&case.layout))?;
            }
            let cost = sweep.cost(&cases, ranks.backend == Backend::Cpu)?;
            forecast::require_host_bytes(cost.host_bytes, advice)?;
            let seconds = cost.seconds_here();
            notes.push(format!(
                "{} of {}, {} parameters; forecast: about {} and {} MiB of host memory{}",
                count(cases.len(), "case"),
                self.model,
                sweep.model.parameters(),
                roughly(seconds),
                mib(cost.host_bytes),
                if seconds > 600.0 { advice } else { "" },
            ));
        }
        drop(progress);

        let prepared = Prepared { sweep, cases, label, folder };
        let work = |runner: &RankRunner| {
            notes.iter().filter(|_| runner.is_leader()).for_each(note);
            self.sweep(&prepared, runner, &ranks, output)
        };
        run_on_ranks(&ranks, world_size, work, Some(self.seed.into()))
    }

    /// The model's name, with any change of type or size. It had `whole` parameters, and has `kept`.
    fn label(&self, kept: usize, whole: usize) -> String {
        let typed = self.weight_type.map(|dtype| format!("in {dtype}"));
        let shrunk = (kept < whole).then(|| format!("shrunk to {kept} of its {whole} parameters"));
        [self.model.clone()].into_iter().chain(typed).chain(shrunk).join(", ")
    }

    /// Those that `--cases` may choose from, and notes on them.
    fn cases(&self, sweep: &mut Sweep, backend: Backend) -> Result<(Vec<Case>, Vec<String>)> {
        let spreading = self.layouts.iter().find(|layout| layout.without_experts().is_some());
        let mut notes = Vec::new();
        if self.layouts.is_empty() || spreading.is_some() {
            let stacked =
                sweep.model.with_stacked_experts(&self.step.options.routing().expert_keys);
            if stacked.tensors.len() < sweep.model.tensors.len() {
                notes.push(
                    "the numbered experts are put in stacks, so that _ep can spread them".into(),
                );
                sweep.model = stacked;
            }
        }
        if let Some(layout) = spreading.filter(|_| !sweep.model.has_stacks()) {
            let advice =
                "leave out its _ep, or give a stack its route, as with --route moe.w1=stack";
            return Err(Error::Layout(format!("{layout} has no experts to spread; {advice}")));
        }

        let mut cases = Vec::from_iter(self.layouts.iter().map(|layout| sweep.case(layout)));
        // The replay of a bare layout must see the same cases, or it would be shrunk otherwise.
        let names_rows = !self.cases.iter().all(|name| cases.iter().any(|case| case.name == *name));
        let (rows, left_out) = match &self.layouts[..] {
            [] => sweep.table()?,
            layouts if names_rows => sweep.table_under(layouts)?,
            _ => (Vec::new(), vec!["--cases all adds offload, resuming and the rest".into()]),
        };
        cases.extend(rows);
        // A CPU has no kernels to choose from, so there these run only if they are named.
        let is_named = self.cases.iter().any(|name| name.starts_with("kernels"));
        if self.layouts.is_empty() && (backend == Backend::Cuda || is_named) {
            cases.extend(sweep.kernel_cases()?);
        }
        Ok((cases, [notes, left_out].concat()))
    }

    fn sweep(
        &self,
        Prepared { sweep, cases, label, folder }: &Prepared,
        runner: &RankRunner,
        ranks: &RankConfig,
        output: Output,
    ) -> Result<u8> {
        let target = ParityTarget::for_device(&runner.device)?;
        let against = match target {
            ParityTarget::Oracle => "the oracle",
            ParityTarget::SingleRank => "one rank on this card, itself within 5% of f64",
        };
        let progress = if runner.is_leader() {
            Progress::counting("cases", cases.len())
        } else {
            Progress::hidden()
        };

        let mut check = ParityCheck::new(sweep, runner, target);
        check.scratch = self.scratch.clone().unwrap_or(check.scratch);
        let (mut registration, mut lines) = (None, String::new());
        let (mut rows, mut failures, mut kernels) = (Vec::new(), Vec::new(), BTreeSet::new());
        for case in cases {
            progress.bar.set_message(case.name.clone());
            let started = Instant::now();
            let Some(outcome) = check.run(case)? else {
                continue;
            };
            let (seconds, size) = (started.elapsed().as_secs_f64(), case.layout.world_size());
            let arguments = std::env::args_os().map(|word| word.to_string_lossy().into());
            let replay = outcome.mismatch.as_ref().map(|_| replay_line(arguments, &case.name));
            let record = json!({
                "case": case.name,
                "model": label,
                "layout": case.layout.to_string(),
                "resumed_from": case.resumed_from.as_ref().map(Layout::to_string),
                "ranks": size,
                "registration": outcome.registration,
                "backend": ranks.backend.to_string(),
                "transport": ranks.transport.to_string(),
                "simulated": runner.is_simulated(size),
                "against": if target == ParityTarget::Oracle { "oracle" } else { "single" },
                "steps": self.steps,
                "seed": self.seed,
                "equal": outcome.mismatch.is_none(),
                "digest": outcome.digest,
                "kernels": outcome.product_kernels,
                "mismatch": outcome.mismatch,
                "replay": replay,
            });
            lines += &output.measured("parity", &runner.device, &record);
            let result = if outcome.mismatch.is_none() { "equal" } else { "DIFFERENT" };
            let row = Row::default()
                .text("case", &case.name)
                .number("ranks", size)
                .text("result", result)
                .text("digest", &outcome.digest[..12])
                .fixed("seconds", seconds, 1);
            rows.push(row);
            let failure =
                |(mismatch, replay)| format!("{}: {mismatch}\n  replay: {replay}", case.name);
            failures.extend(outcome.mismatch.zip(replay).map(failure));
            kernels.extend(outcome.product_kernels);
            registration = registration.max(outcome.registration);
            progress.bar.inc(1);
        }
        drop(progress);
        if !runner.is_leader() {
            return Ok(SUCCESS);
        }

        note(format!("products: {}", Vec::from_iter(kernels).join(", ")));
        registration.inspect(|kind| note(format!("registration of exchange buffers: {kind}")));
        output.table(rows);
        failures.iter().for_each(|failure| output.text(failure));
        let equal = cases.len() - failures.len();
        let equal = format!("{equal} of {}", count(cases.len(), "case"));
        output.text(format!(
            "{equal}: weights and state on every rank equal, bit for bit, {against}"
        ));
        folder.as_ref().map(|folder| folder.publish(Report::Parity, &lines)).transpose()?;
        Ok(if failures.is_empty() { SUCCESS } else { FAILED_CHECK })
    }
}

/// The same command for one case alone, quoted for a shell.
fn replay_line(arguments: impl IntoIterator<Item = String>, case: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_=./,:".contains(c);
    let (mut words, mut arguments) = (Vec::new(), arguments.into_iter());
    while let Some(word) = arguments.next() {
        match word.as_str() {
            "--cases" => _ = arguments.next(),
            _ if word.starts_with("--cases=") => {}
            _ if !word.is_empty() && word.chars().all(is_plain) => words.push(word),
            _ => words.push(format!("'{}'", word.replace('\'', r"'\''"))),
        }
    }
    format!("{} --cases {case}", words.join(" "))
}

#[test]
fn a_replay_keeps_the_flags_and_names_one_case() {
    let given = "orthostep parity --cases more --route *.w2=adamw --cases=bf16 --seed=3";
    let line = replay_line(given.split(' ').map(String::from), "more/zero3");
    assert_eq!(line, "orthostep parity --route '*.w2=adamw' --seed=3 --cases more/zero3");
}
