//! `orthostep doctor`

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use orthostep_reports::Report;
use serde_json::json;

use super::input_files::InputFiles;
use super::machine_check::check_machine;
use super::output::{FAILED_CHECK, Output, SUCCESS};
use super::pictures::RecordFolder;
use super::ranks::{RankFlags, run_on_ranks};
use super::table::Row;
use crate::Result;
use crate::inspect::{driver, require};
use crate::lab::bench::environment;
use crate::lab::launch::{Backend, RankConfig, RankRunner};

/// The flags that mean nothing without `--ranks`.
const NEED_RANKS: [&str; 5] = ["out", "backend", "tensor_core", "transport", "time_limit"];
const TRANSPORT_HELP: &str = "local (threads), nccl (a process a rank) or tcp (the same, with no GPU) [default: nccl on GPUs; on CPUs local, or tcp under torchrun or srun]";

#[derive(Args)]
#[command(
    group = ArgGroup::new("check").args(NEED_RANKS).multiple(true).requires("ranks"),
    mut_arg("transport", |transport| transport.help(TRANSPORT_HELP))
)]
pub(super) struct Doctor {
    /// Check parity, bandwidth and a step's time on N ranks. With no N: those of torchrun or srun, or one for each GPU
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks: Option<Option<u32>>,
    /// Write the check's record and a picture here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    launch: RankFlags,
}

impl Doctor {
    pub fn run(&self, output: Output) -> Result<u8> {
        let Some(asked) = self.ranks else { return Ok(list_components(output)) };
        self.launch.backend.require_engine()?;
        let config = self.launch.resolve()?;
        let ranks = rank_count(asked.map(|ranks| ranks as usize), &config)?;
        // Threads would all take the first GPU, and check nothing of the machine's links.
        let on_gpus = config.backend == Backend::Cuda && ranks > 1;
        let config = if on_gpus { self.launch.resolve_for_nccl()? } else { config };
        let work = |runner: &RankRunner| {
            let out = self.out.as_ref().filter(|_| runner.is_leader());
            let folder = out.map(|out| RecordFolder::open(out, "doctor", InputFiles::default()));
            let folder = folder.transpose()?;
            let Some((line, equal)) = check_machine(&config, runner, ranks, output)? else {
                return Ok(SUCCESS);
            };
            folder.map(|folder| folder.publish(Report::Timing, &line)).transpose()?;
            Ok(if equal { SUCCESS } else { FAILED_CHECK })
        };
        run_on_ranks(&config, ranks, work, None)
    }
}

fn rank_count(asked: Option<usize>, config: &RankConfig) -> Result<usize> {
    match (asked, config.env.as_ref().map(|env| env.world_size)) {
        (Some(asked), Some(started)) => {
            let wanted =
                format!("the {started} that the launcher started, or given with no number");
            require("--ranks", asked, asked == started, &wanted).map(|()| started)
        }
        (Some(ranks), None) | (None, Some(ranks)) => Ok(ranks),
        (None, None) if config.backend == Backend::Cuda => driver::gpu_count(),
        (None, None) => Ok(1),
    }
}

/// Succeeds whatever it finds, even on a machine with no GPU.
fn list_components(output: Output) -> u8 {
    output.table(environment::components().into_iter().map(|(component, finding)| {
        let found = finding.is_ok();
        let detail = finding.unwrap_or_else(|error| error.to_string());
        output.record(&json!({"component": component, "found": found, "detail": detail}));
        let usable = if found { "ok" } else { "no" };
        Row::default().text("component", component).text("usable", usable).text("detail", detail)
    }));
    SUCCESS
}
