//! The command line. Results go to standard output, and progress and messages to standard error.

mod bench;
mod doctor;
mod dump;
mod flags;
mod input_files;
mod inputs;
mod kernels;
mod limits;
mod machine_check;
mod orthogonalize;
mod output;
mod parity;
mod pictures;
mod plan;
mod progress;
mod quality;
mod ranks;
mod report;
mod staged_save;
mod staging;
mod step;
mod table;
mod timeline;
mod tune;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use output::{BAD_INPUT, Output, note};

use crate::Error;

/// A Muon optimizer that gives the same bits on Hopper, on a CPU and under every layout.
#[derive(Parser)]
#[command(
    name = "orthostep",
    version,
    after_help = "Exit status: 0 for success, 1 for a failed check or a skipped step, 2 for bad input or a missing component."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Take one step for each gradient file, and write the new weights
    Step(step::Step),
    /// Run Newton-Schulz on each tensor of a file
    Orthogonalize(orthogonalize::Orthogonalize),
    /// Check that every layout ends with the oracle's bits
    Parity(parity::Parity),
    /// Show where each tensor goes, and each rank's load, traffic and memory
    Plan(plan::Plan),
    /// Measure the kernels, offload, registration or the oracle
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Export the kernels to edit them, and check the edits
    #[command(subcommand)]
    Kernels(kernels::Kernels),
    /// Search tiles, stages, clusters and orders for given shapes, and save the best
    Tune(tune::Tune),
    /// Show singular values and the error against f64 after each iteration
    Quality(quality::Quality),
    /// Measure one step on each rank and stream, for Perfetto
    Timeline(timeline::Timeline),
    /// Draw records as PNG pictures
    #[command(subcommand)]
    Report(report::ReportCommand),
    /// Show what was found, what is missing and how to get it. With --ranks, check parity and speed
    Doctor(doctor::Doctor),
}

/// Runs the command that this process was given.
pub fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    let output = Output::new(json);
    let status = match command {
        Command::Step(step) => step.run(output),
        Command::Orthogonalize(orthogonalize) => orthogonalize.run(output),
        Command::Parity(parity) => parity.run(output),
        Command::Plan(plan) => plan.run(output),
        Command::Bench(bench) => bench.run(output),
        Command::Kernels(kernels) => kernels.run(output),
        Command::Tune(tune) => tune.run(output),
        Command::Quality(quality) => quality.run(output),
        Command::Timeline(timeline) => timeline.run(output),
        Command::Report(report) => report.run(output),
        Command::Doctor(doctor) => doctor.run(output),
    };
    let status = status.and_then(|status| output::check_printed().map(|()| status));
    ExitCode::from(status.unwrap_or_else(|error| {
        note(format!("error: {}", with_flag(error)));
        BAD_INPUT
    }))
}

/// Names the flag of an option that the library calls something else.
fn with_flag(error: Error) -> Error {
    let Error::Option { name, reason } = &error else { return error };
    let flag = match name.as_str() {
        "steps" => "--ns-steps",
        "warm-up" => "--warmup-step",
        "beta1" | "beta2" => "--adamw-betas",
        _ => return error,
    };
    Error::option(flag, reason)
}

#[test]
fn every_flag_that_another_names_exists() {
    <Arguments as clap::CommandFactory>::command().debug_assert();
}
