//! Tries edited kernels on a few small tensors, to see whether they give the shipped kernels' bits.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::bind::bindings;
use super::{Group, Rank};
use crate::backend::{KernelConfig, Sources};
use crate::op::SquareSum;
use crate::random::mix;
use crate::transport::ProcessGroup;
use crate::util::lock;
use crate::{DType, Device, Options, Parameter, Result, Route, Settings, Tensor};

/// The first two are batches that hide each other's passes. Then come ragged tiles, the shapes of the
/// resident and the thin kernel, and a vector for AdamW.
const TENSORS: [(&[usize], DType); 6] = [
    (&[70, 256, 256], DType::F32),
    (&[70, 256, 320], DType::Bf16),
    (&[3, 300, 456], DType::F32),
    (&[5, 72, 200], DType::Bf16),
    (&[3, 24, 600], DType::F32),
    (&[5001], DType::Bf16),
];

/// What to tell a caller whose `kernel_dir` changes the bits under these options, and who has not said
/// that it is `inexact`. It is for the Python package, and not part of the API.
#[doc(hidden)]
pub fn try_kernels(
    device: &Device,
    options: &Options,
    settings: &Settings,
) -> Result<Option<String>> {
    static FOUND: Mutex<BTreeMap<String, Option<String>>> = Mutex::new(BTreeMap::new());
    let applies = !settings.inexact && device.gpu().is_some();
    let Some(folder) = settings.kernel_dir.as_ref().filter(|_| applies) else { return Ok(None) };
    let kernels = KernelConfig::load(settings)?;
    options.validate().and_then(|()| kernels.sources.require_options(options))?;
    if kernels.sources.digest == Sources::shipped().digest {
        return Ok(None);
    }
    // A schedule may start at a rate of zero, which would hide any difference.
    let mut options = Options { lr: 0.1, weight_decay: 0.1, ..options.clone() };
    (options.adamw.lr, options.adamw.weight_decay) = (None, None);
    let Settings { product, fused, follow_weights, .. } = *settings;
    let shipped = Settings { product, fused, follow_weights, ..Settings::default() };
    let edited = Settings { kernel_dir: Some(folder.clone()), ..shipped.clone() };

    let key =
        format!("{} {:?} {options:?} {edited:?}", kernels.sources.digest, kernels.launch_file);
    if let Some(found) = lock(&FOUND).get(&key) {
        return Ok(found.clone());
    }
    let expected = two_steps(device, &options, shipped)?;
    // The caller's own shapes may never need a kernel that fails here.
    let found = match two_steps(device, &options, edited) {
        Ok(found) => expected
            .into_iter()
            .zip(found)
            .find(|(own, other)| own != other)
            .map(|(own, _)| format!("change the bits, first in {}", own.0)),
        Err(error) => Some(format!("could not be tried for exactness ({error})")),
    };
    let found = found.map(|it| format!("the kernels in {} {it}", folder.display()));
    lock(&FOUND).insert(key, found.clone());
    Ok(found)
}

/// Each buffer's description and bytes.
fn two_steps(
    device: &Device,
    options: &Options,
    settings: Settings,
) -> Result<Vec<(String, Vec<u8>)>> {
    let noise = |seed: u64, (shape, dtype): (&[usize], DType)| {
        let value = |index| mix(mix(seed) ^ index) as i32 as f32 / 2f32.powi(31);
        let values = Vec::from_iter((0..shape.iter().product::<usize>() as u64).map(value));
        Tensor::from_f32(device, dtype, shape, &values)
    };
    let all = |seed| TENSORS.into_iter().map(|it| noise(seed, it)).collect::<Result<Vec<_>>>();
    let parameter = |weight: &Tensor| {
        let route = if weight.shape().len() == 1 { Route::AdamW } else { Route::Stack };
        Parameter::new(format!("a tensor of {:?}", weight.shape()), weight).route(route)
    };
    let group = Group::new(options.clone(), all(0)?.iter().map(parameter).collect());
    let world = ProcessGroup::new(device, None)?;
    let mut rank = Rank::new(device, vec![group], settings, None, &world)?;

    let (mut found, verdict) = (Vec::new(), device.allocate(size_of::<u32>())?);
    for seed in [1, 2] {
        let gradients = all(seed)?;
        let gradients = rank.check(&Vec::from_iter(gradients.iter().map(Some)), None, &world)?;
        let Rank { table, settings, store, fetched, programs, .. } = &mut rank;
        let run = programs.bind(bindings((table, settings), (store, fetched), &gradients))?;
        device.fill(&verdict, 0xff).and_then(|()| run.guard(&verdict))?;
        let norm = SquareSum::default().add(&SquareSum::unpack(run.square_sum()?)).root();
        let guarded = [device.read(&verdict, 0..size_of::<u32>())?, norm.to_le_bytes().into()];
        found.push(("the guard or the gradients' norm".into(), guarded.concat()));
        run.execute(None)?;
    }
    for held in rank.held() {
        for (name, buffer) in held.state.buffers().chain([("weight", held.weight)]) {
            found.push((format!("the {name} of {}", held.spec.name), buffer.to_bytes()?));
        }
    }
    Ok(found)
}
