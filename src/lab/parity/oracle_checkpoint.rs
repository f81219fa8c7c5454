//! Checkpoints for runs on the oracle. Reading follows `docs/checkpoints.md` and shares no code with
//! the engine's reader, so that a fault in that reader cannot reach the reference.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use ::orthostep_oracle as oracle;
use ndarray::{ArrayD, Slice};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::inspect::{LocalTensor, ProcessGroup, Ranks, Store, TensorSpec, read_json};
use crate::lab::model::{Entry, Problem, RunResult};
use crate::{DType, Device, Error, Offload, Result, Sharding, TensorCore};

/// Overwrites each state with the saved one. It does not check the files' digests.
pub(super) fn load(folder: &Path, entries: &[Entry], states: &mut [oracle::State]) -> Result<()> {
    let manifest: Value = read_json(&folder.join("manifest.json"))?;
    let list = |key: &str| manifest["contents"][key].as_array().into_iter().flatten();
    let mut blocks: HashMap<String, Vec<(String, Vec<f32>)>> = HashMap::new();
    for file in list("files") {
        let path = folder.join(file["name"].as_str().unwrap_or_default());
        let bytes = std::fs::read(&path).map_err(|error| Error::file(&path, error))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|error| Error::file(&path, error))?;
        // A key is `buffer/tensor[ranges]`.
        for (key, view) in file.iter() {
            let (name, ranges) = key.rsplit_once('[').unwrap_or_default();
            let dtype = if view.dtype() == Dtype::F32 { DType::F32 } else { DType::Bf16 };
            let block = (ranges.trim_end_matches(']').into(), dtype.to_values(view.data()));
            blocks.entry(name.into()).or_default().push(block);
        }
    }

    let steps: HashMap<_, _> =
        list("tensors").map(|saved| (saved["name"].as_str(), &saved["steps"])).collect();
    for (Entry { name, .. }, state) in entries.iter().zip(states) {
        let missing = |what: &str| Error::file(folder, format!("it lacks the {what} of {name}"));
        let mut fill = |buffer: &str, whole: &mut ArrayD<f32>| {
            let own = blocks.remove(&format!("{buffer}/{name}")).unwrap_or_default();
            let filled = own.iter().map(|(ranges, values)| set_block(whole, ranges, values));
            let is_whole = filled.sum::<Option<usize>>() == Some(whole.len());
            if is_whole { Ok(()) } else { Err(missing(buffer)) }
        };
        fill("weight", &mut state.weight.values)?;
        state.buffers().into_iter().try_for_each(|(buffer, _, whole)| fill(buffer, whole))?;
        let count = steps.get(&Some(name)).and_then(|steps| steps.as_u64());
        state.steps = count.ok_or_else(|| missing("step count"))?;
    }
    Ok(())
}

/// Copies values to ranges such as `0:4,8:16` or `flat 12:20`. Returns their number if they fit.
fn set_block(whole: &mut ArrayD<f32>, ranges: &str, values: &[f32]) -> Option<usize> {
    let whole_len = whole.len();
    let (mut block, ranges) = match ranges.strip_prefix("flat ") {
        Some(range) => (whole.view_mut().into_shape_with_order(vec![whole_len]).ok()?, range),
        None => (whole.view_mut(), ranges),
    };
    for (axis, range) in ranges.split_terminator(',').enumerate() {
        let (start, end) = range.split_once(':')?;
        let range: Range<usize> = start.parse().ok()?..end.parse().ok()?;
        (range.start <= range.end && range.end <= *block.shape().get(axis)?).then_some(())?;
        block.slice_axis_inplace(ndarray::Axis(axis), Slice::from(range));
    }
    block.iter_mut().zip(values).for_each(|(element, &value)| *element = value);
    (block.len() == values.len()).then_some(values.len())
}

/// Saves the whole tensors that a problem ended with, if it asks for that.
pub(super) fn save(problem: &Problem, result: &RunResult, tensor_core: TensorCore) -> Result<()> {
    let Some((folder, extra)) = &problem.save else { return Ok(()) };
    let (device, entries) = (Device::cpu().with_tensor_core(tensor_core)?, &problem.model.tensors);
    let options = problem.steps.last().map_or(problem.options(), |step| &step.options);
    let (mut specs, mut weights) = (Vec::new(), Vec::new());
    for Entry { name, shape, dtype, route, group, .. } in entries {
        let whole = Sharding::replicated(1)?;
        specs.push(TensorSpec::new(name, shape, *dtype, route.clone(), whole, &options[*group]));
        weights.push(result.get(name)?.weight.upload(&device)?);
    }
    let (mut store, mut held) =
        (Store::new(&device, (&specs, &weights), 0, Offload::None, None)?, Vec::new());
    for (index, (entry, state)) in entries.iter().zip(&mut store.states).enumerate() {
        let arrays = result.get(&entry.name)?;
        state.steps = arrays.steps;
        for (name, buffer) in state.buffers().filter(|(_, buffer)| buffer.len() > 0) {
            let missing = || Error::tensor(&entry.name, format!("the oracle has no {name}"));
            buffer.write_run(0, &arrays.buffers.get(name).ok_or_else(missing)?.bytes)?;
        }
        let (spec, weight) = (&specs[index], &weights[index]);
        held.push(LocalTensor { spec, options: &options[entry.group], weight, state });
    }
    let world = ProcessGroup::new(&device, None)?;
    let ranks = Ranks { own: &world, all: &world };
    crate::inspect::save(folder, &held, extra.as_deref(), problem.resumes_inexact, &device, ranks)
}
