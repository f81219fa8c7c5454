//! The flags that several commands share.

use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;

use super::output::open_device;
use crate::inspect::require;
use crate::lab::launch::Backend;
use crate::lab::model::Model;
use crate::{
    Coefficients, DType, Device, Error, Method, Mode, MomentumForm, NorMuonAxis, Offload, Options,
    Preset, ProductKernel, Result, Route, Routing, Scale, Settings, TensorCore,
};

/// Parses a value for clap, whose message already names the flag.
pub(super) fn parse<T: FromStr<Err = Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| match error {
        Error::Option { reason, .. } | Error::Layout(reason) => reason,
        other => other.to_string(),
    })
}

#[derive(Args)]
#[command(next_help_heading = "Iteration")]
pub(super) struct IterationFlags {
    /// The rule and its defaults: default, torch, keller, moonlight or nemo [default: default]
    #[arg(long, value_parser = parse::<Preset>)]
    preset: Option<Preset>,
    /// classic, quintic, polar-express, or rows as 'a,b,c;a,b,c'
    #[arg(long, value_name = "TABLE", value_parser = parse::<Coefficients>, allow_hyphen_values = true)]
    coefficients: Option<Coefficients>,
    /// Newton-Schulz steps [default: 5, or the rows of a longer or shorter table of two or more]
    #[arg(long, value_name = "N")]
    ns_steps: Option<usize>,
    /// The steps after which the gram method restarts; give no value for none
    #[arg(long, value_name = "N,N", value_delimiter = ',', num_args = 0..=1)]
    restarts: Option<Vec<usize>>,
    /// auto, standard or gram [default: auto]
    #[arg(long, value_parser = parse::<Method>)]
    method: Option<Method>,
    /// f16, or for the standard method bf16 [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = parse::<DType>)]
    operand: Option<DType>,
    /// The least divisor of the normalisation
    #[arg(long, allow_hyphen_values = true)]
    eps: Option<f64>,
}

impl IterationFlags {
    pub fn options(&self) -> Result<Options> {
        self.applied_to(Options::default())
    }

    fn applied_to(&self, base: Options) -> Result<Options> {
        let mut options = self.preset.into_iter().fold(base, Options::with_preset);
        let iteration = &mut options.iteration;
        if let Some(Coefficients::Custom(rows)) = &self.coefficients
            && rows.len() > 1
        {
            iteration.steps = rows.len();
        }
        set(&mut iteration.coefficients, self.coefficients.clone());
        set(&mut iteration.steps, self.ns_steps);
        set(&mut iteration.eps, self.eps);
        set(&mut iteration.restarts, self.restarts.clone().map(Some));
        set(&mut iteration.method, self.method);
        set(&mut iteration.operand, self.operand);
        iteration.validate().map(|()| options)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Optimizer (defaults come from the preset)")]
pub(super) struct OptionFlags {
    /// The learning rate
    #[arg(long, allow_hyphen_values = true)]
    lr: Option<f64>,
    /// Decoupled weight decay
    #[arg(long, value_name = "WD", allow_hyphen_values = true)]
    weight_decay: Option<f64>,
    /// The momentum factor
    #[arg(long, value_name = "MU", allow_hyphen_values = true)]
    momentum: Option<f64>,
    /// sum or average
    #[arg(long, value_name = "FORM", value_parser = parse::<MomentumForm>)]
    momentum_form: Option<MomentumForm>,
    /// Whether the direction looks one step ahead
    #[arg(long, value_name = "BOOL")]
    nesterov: Option<bool>,
    /// The size of an update: match-adamw, original, spectral or ratio
    #[arg(long, value_parser = parse::<Scale>)]
    scale: Option<Scale>,
    /// f32 or bf16 [default: f32]
    #[arg(long, value_name = "TYPE", value_parser = parse::<DType>)]
    momentum_type: Option<DType>,
    /// Keep an f32 copy of each bf16 weight
    #[arg(long)]
    master_weights: bool,
    /// AdamW's own learning rate
    #[arg(long, value_name = "LR", allow_hyphen_values = true)]
    adamw_lr: Option<f64>,
    /// AdamW's own weight decay
    #[arg(long, value_name = "WD", allow_hyphen_values = true)]
    adamw_weight_decay: Option<f64>,
    /// AdamW's betas [default: 0.9,0.95]
    #[arg(long, value_name = "B1,B2", value_parser = betas)]
    adamw_betas: Option<(f64, f64)>,
    /// AdamW's eps [default: 1e-8]
    #[arg(long, value_name = "EPS", allow_hyphen_values = true)]
    adamw_eps: Option<f64>,
    /// Route the tensors that match, as in 'qkv=matrix:64,16,16', 'wq=matrix:blocks=64' or 'router=adamw'; may be repeated
    #[arg(long, value_name = "PATTERN=ROUTE", value_parser = route)]
    route: Vec<(String, Route)>,
    /// The part of a name under which tensors are stacks of experts; may be repeated
    #[arg(long, value_name = "KEY", default_value = "experts")]
    expert_key: Vec<String>,
    #[command(flatten)]
    rules: RuleFlags,
    #[command(flatten)]
    iteration: IterationFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Other rules, and clipping")]
struct RuleFlags {
    /// Divide each row of an update by its running size
    #[arg(long)]
    normuon: bool,
    /// The factor of that running size [default: 0.95]
    #[arg(long, value_name = "B2", allow_hyphen_values = true)]
    normuon_beta2: Option<f64>,
    /// rows, or long for the lines along a matrix's longer side [default: rows]
    #[arg(long, value_name = "AXIS", value_parser = parse::<NorMuonAxis>)]
    normuon_axis: Option<NorMuonAxis>,
    /// Leave decay out where the update moves a weight away from zero
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    cautious_weight_decay: Option<bool>,
    /// Keep each matrix at its norm, in place of scale and decay
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    hyperball: Option<bool>,
    /// Round bf16 momentum, and bf16 weights with no master copy, up or down at random
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    stochastic_rounding: Option<bool>,
    /// The seed of those roundings [default: 0]
    #[arg(long, value_name = "N")]
    rounding_seed: Option<u64>,
    /// Scale the gradients down if their global norm is above this
    #[arg(long, value_name = "NORM", allow_hyphen_values = true)]
    max_grad_norm: Option<f64>,
}

impl RuleFlags {
    fn apply(&self, options: &mut Options) -> Result<()> {
        options.normuon |= self.normuon;
        set(&mut options.cautious_weight_decay, self.cautious_weight_decay);
        set(&mut options.hyperball, self.hyperball);
        set(&mut options.stochastic_rounding, self.stochastic_rounding);
        set(&mut options.normuon_beta2, self.normuon_beta2);
        set(&mut options.normuon_axis, self.normuon_axis);
        set(&mut options.rounding_seed, self.rounding_seed);
        set(&mut options.max_grad_norm, self.max_grad_norm.map(Some));
        let needs = [
            ("--normuon-beta2", self.normuon_beta2.is_some(), "--normuon", options.normuon),
            ("--normuon-axis", self.normuon_axis.is_some(), "--normuon", options.normuon),
            (
                "--rounding-seed",
                self.rounding_seed.is_some(),
                "--stochastic-rounding",
                options.stochastic_rounding,
            ),
        ];
        match needs.into_iter().find(|&(_, is_given, _, is_on)| is_given && !is_on) {
            Some((flag, _, other, _)) => Err(Error::option(flag, format!("it needs {other}"))),
            None => Ok(()),
        }
    }
}

impl OptionFlags {
    pub fn options(&self) -> Result<Options> {
        self.applied_to(Options::default())
    }

    /// Changes only what a flag was given for.
    pub fn applied_to(&self, base: Options) -> Result<Options> {
        let mut options = self.iteration.applied_to(base)?;
        set(&mut options.lr, self.lr);
        set(&mut options.weight_decay, self.weight_decay);
        set(&mut options.momentum, self.momentum);
        set(&mut options.momentum_form, self.momentum_form);
        set(&mut options.nesterov, self.nesterov);
        set(&mut options.scale, self.scale);
        set(&mut options.adamw.betas, self.adamw_betas);
        set(&mut options.adamw.eps, self.adamw_eps);
        set(&mut options.adamw.lr, self.adamw_lr.map(Some));
        set(&mut options.adamw.weight_decay, self.adamw_weight_decay.map(Some));
        set(&mut options.momentum_type, self.momentum_type);
        options.master_weights |= self.master_weights;
        self.rules.apply(&mut options)?;
        options.validate().map(|()| options)
    }

    /// Loads and routes a model. `weight_type` replaces its own types.
    pub fn model(&self, name: &str, weight_type: Option<DType>) -> Result<Model> {
        let model = Model::load(name)?.routed(&self.routing())?;
        let Some(dtype) = weight_type else { return Ok(model) };
        require("weight type", dtype, dtype != DType::F16, "f32 or bf16")?;
        Ok(model.with_type(dtype))
    }

    pub fn routing(&self) -> Routing {
        Routing { expert_keys: self.expert_key.clone(), overrides: self.route.clone() }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Execution (no effect on the bits)")]
pub(super) struct KernelFlags {
    /// Scratch memory on each rank
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    workspace_mib: u32,
    /// The GPU's product kernel: auto, simple, mma, thin, resident, 64x64, 64x128, 128x128, 128x192 or 128x256
    #[arg(long, value_name = "KERNEL", default_value = "auto", value_parser = parse::<ProductKernel>)]
    product: ProductKernel,
    /// Give every pass over memory a launch of its own
    #[arg(long)]
    unfused: bool,
    /// A table from `orthostep tune`
    #[arg(long, value_name = "FILE")]
    tuning: Option<PathBuf>,
    /// Compile the kernels of this folder, from `orthostep kernels export`
    #[arg(long, value_name = "DIR", help_heading = "Edited kernels")]
    kernel_dir: Option<PathBuf>,
    /// They round otherwise on purpose: judge them against f64, and mark every record and checkpoint
    #[arg(long, requires = "kernel_dir", help_heading = "Edited kernels")]
    inexact: bool,
}

impl KernelFlags {
    pub fn settings(&self) -> Settings {
        Settings {
            workspace_bytes: (self.workspace_mib as usize) << 20,
            product: self.product,
            fused: !self.unfused,
            tuning: self.tuning.clone(),
            kernel_dir: self.kernel_dir.clone(),
            inexact: self.inexact,
            ..Settings::default()
        }
    }
}

#[derive(Args)]
pub(super) struct StepFlags {
    #[command(flatten)]
    pub options: OptionFlags,
    #[command(flatten)]
    kernel: KernelFlags,
    /// Who iterates a matrix: pipeline (one rank), per-replica, or all-gather (every rank)
    #[arg(long, default_value = "pipeline", value_parser = parse::<Mode>)]
    mode: Mode,
    /// Matrices in one exchange; -1 takes as many as the workspace holds
    #[arg(long, value_name = "N", default_value_t = -1, allow_hyphen_values = true)]
    chunk_size: i64,
    /// Chunks gathered ahead of the one being iterated; -1 is 1, or 0 if the workspace is too small
    #[arg(long, value_name = "N", default_value_t = -1, allow_hyphen_values = true)]
    warmup_step: i64,
    /// What to keep in pinned host memory: none, state, or all (master weights too)
    #[arg(long, default_value = "none", value_parser = parse::<Offload>)]
    offload: Offload,
    #[command(flatten)]
    staging: StagingFlag,
}

impl StepFlags {
    pub fn settings(&self) -> Result<Settings> {
        let Self { mode, chunk_size, warmup_step, offload, .. } = *self;
        require("chunk size", chunk_size, chunk_size == -1 || chunk_size > 0, "at least 1, or -1")?;
        require("warm-up", warmup_step, warmup_step >= -1, "at least 0, or -1")?;
        let [chunk_size, warmup_step] = [chunk_size, warmup_step].map(|n| usize::try_from(n).ok());
        let (staging_bytes, others) = (self.staging.bytes(), self.kernel.settings());
        Ok(Settings { mode, chunk_size, warmup_step, offload, staging_bytes, ..others })
    }
}

#[derive(Args)]
pub(super) struct StagingFlag {
    /// The device memory that offloaded state passes through [default: a sixteenth of it, at most 256]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    staging_mib: Option<u32>,
}

impl StagingFlag {
    pub fn bytes(&self) -> Option<usize> {
        self.staging_mib.map(|mib| (mib as usize) << 20)
    }
}

#[derive(Args)]
pub(super) struct TensorCoreFlag {
    /// Whose rounding the CPU and the oracle follow: hopper (Blackwell too) or ampere (Ada too). A GPU must have it [default: hopper, or a GPU's own]
    #[arg(long = "tensor-core", id = "tensor_core", value_name = "NAME", value_parser = parse::<TensorCore>)]
    pub given: Option<TensorCore>,
}

#[derive(Args)]
pub(super) struct GpuFlag {
    /// auto or cuda: both need a GPU
    #[arg(long, default_value = "auto", hide_possible_values = true)]
    backend: Backend,
}

impl GpuFlag {
    pub fn open(&self) -> Result<Device> {
        let usable = [Backend::Auto, Backend::Cuda].contains(&self.backend);
        require("backend", self.backend, usable, "cuda for this benchmark")?;
        open_device(Backend::Cuda, None).map(|(_, device)| device)
    }
}

fn set<T>(option: &mut T, given: Option<T>) {
    if let Some(given) = given {
        *option = given;
    }
}

fn betas(text: &str) -> Result<(f64, f64), &'static str> {
    let number = |text: &str| text.trim().parse().ok();
    let pair = text.split_once(',').and_then(|(first, second)| number(first).zip(number(second)));
    pair.ok_or("give two numbers, as in 0.9,0.95")
}

fn route(text: &str) -> Result<(String, Route), String> {
    // Both a pattern and a route may have an equals sign of their own.
    let is_before_route =
        |at: &usize| ["=matrix:", "=stack:"].iter().any(|it| text[*at..].starts_with(it));
    let at = text.match_indices('=').map(|(at, _)| at).find(is_before_route).or(text.rfind('='));
    let at = at.ok_or("give a pattern and a route, as in router=adamw")?;
    Ok((text[..at].into(), parse(&text[at + 1..])?))
}
