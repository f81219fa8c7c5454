//! What the tests share.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use orthostep::lab::{Array, Model, Problem, RankRunner, RunResult, reference};
use orthostep::transport::{Local, Transport};
use orthostep::*;

pub const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Makes a test of each `fn(&Device)` for the CPU, and an ignored one for the GPU.
macro_rules! on_each_backend {
    ($($name:ident),+ $(,)?) => {
        mod cpu {
            $(#[test] fn $name() { super::$name(&orthostep::Device::cpu()) })+
        }
        mod cuda {
            $(#[test] #[ignore = "needs a GPU"] fn $name() { super::$name(&crate::support::gpu()) })+
        }
    };
}

/// Hands out memory full of NaNs, so that reading what was never written shows.
struct Poisoning;

impl Allocator for Poisoning {
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        let halves = bytes.div_ceil(2);
        Ok(Tensor::from_bytes(device, DType::F16, &[halves], &vec![0xff; 2 * halves])?
            .memory()
            .clone())
    }
}

pub fn gpu() -> Device {
    Device::cuda(0).unwrap().with_allocator(Arc::new(Poisoning))
}

pub fn tensor_core(device: &Device) -> TensorCore {
    device.tensor_core().unwrap().expect("the oracle has a model of this card")
}

/// Options and settings are not exhaustive, so they are made by changing the defaults.
pub fn with<T: Default>(change: impl FnOnce(&mut T)) -> T {
    let mut value = T::default();
    change(&mut value);
    value
}

/// Two steps with the default options.
pub fn problem(shapes: &[(&str, &[usize])]) -> Problem {
    Problem::random(Model::of(shapes), &Options::default(), 2, 0)
}

/// Runs the problem, requires every rank to equal the oracle, and returns the whole tensors.
#[track_caller]
pub fn run_with(
    device: &Device,
    problem: &Problem,
    layout: &str,
    settings: &Settings,
) -> RunResult {
    let layout: Layout = layout.parse().unwrap();
    let ranks =
        RankRunner::local(device, TIME_LIMIT).shuffled(0).run(problem, &layout, settings).unwrap();
    let expected = reference::run_on(tensor_core(device), problem, settings.guard).unwrap();
    if let Some(mismatch) = expected.first_mismatch(&ranks, &problem.model, &layout).unwrap() {
        panic!("{layout}, {settings:?}: {mismatch}");
    }
    assert!(ranks.iter().all(|rank| rank.skipped == expected.skipped));
    RunResult::assemble(&ranks, &problem.model, &layout).unwrap()
}

#[track_caller]
pub fn run(device: &Device, problem: &Problem, layout: &str) -> RunResult {
    run_with(device, problem, layout, &Settings::default())
}

/// Another stream of the same place.
pub fn another(device: &Device) -> Device {
    if backend_name(device) == "cuda" { gpu() } else { Device::cpu() }
}

/// Runs `work` on ranks that are threads, each with a stream of its own.
pub fn on_ranks<T: Send>(
    count: usize,
    device: &Device,
    time_limit: Duration,
    work: impl Fn(usize, &Device, Arc<dyn Transport>) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let start =
            |local: Local| scope.spawn(|| work(local.rank(), &another(device), Arc::new(local)));
        let threads: Vec<_> = Local::group(count, time_limit).into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// bf16 weights with f32 masters: matrices of every route, and a vector for AdamW.
pub fn with_masters(steps: usize) -> Problem {
    let model = Model::of(&[
        ("layers.0.wide", &[40, 300]),
        ("layers.0.experts.w", &[5, 90, 33]),
        ("layers.1.tall", &[700, 24]),
        ("layers.1.norm", &[30_000]),
    ]);
    let options = with(|options: &mut Options| options.master_weights = true);
    Problem::random(model.with_type(DType::Bf16), &options, steps, 0)
}

/// One step on one tensor of zeros, with no oracle. Returns the new weight.
pub fn step_alone(device: &Device, name: &str, gradient: &Array) -> Vec<u8> {
    let weight = Tensor::zeros(device, DType::F32, &gradient.shape).unwrap();
    let mut optimizer = optimizer(device, vec![Parameter::new(name, &weight)]).unwrap();
    assert_eq!(optimizer.step(&[Some(&gradient.upload(device).unwrap())]), Ok(Outcome::Stepped));
    weight.to_bytes().unwrap()
}

pub fn optimizer(device: &Device, parameters: Vec<Parameter>) -> Result<Optimizer> {
    Optimizer::builder(device).group(Group::new(Options::default(), parameters)).build()
}

pub fn noise(shape: &[usize], seed: u64) -> Array {
    Array::noise(DType::F32, shape, seed, 1.0)
}

pub fn mapped(array: &Array, change: impl Fn(usize, f32) -> f32) -> Array {
    let values: Vec<f32> =
        array.values().into_iter().enumerate().map(|(index, value)| change(index, value)).collect();
    Array::from_values(array.dtype, &array.shape, &values)
}

#[track_caller]
pub fn assert_says(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    assert_says(result.err().expect("an error"), words);
}

/// The command: beside this program on a GPU host, and else where cargo built it.
pub fn orthostep(arguments: &str) -> Command {
    let packed = std::env::current_exe().unwrap().with_file_name("orthostep");
    let mut command = Command::new(if packed.is_file() {
        packed
    } else {
        PathBuf::from(env!("CARGO_BIN_EXE_orthostep"))
    });
    command.args(arguments.split_whitespace());
    command
}

pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Finished {
    fn from(output: std::process::Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }
}

impl Finished {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// The JSON lines of a run that succeeded.
    #[track_caller]
    pub fn records(&self) -> Vec<serde_json::Value> {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn backend_name(device: &Device) -> &'static str {
    if device.raw_stream().is_some() { "cuda" } else { "cpu" }
}
