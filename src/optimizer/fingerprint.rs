//! What ranks must agree on: once when the optimizer is built, and again at each step.

use serde_json::json;

use super::parameters::ParameterTable;
use super::rank::Rank;
use crate::Settings;
use crate::transport::Fingerprint;

pub(super) fn at_start(rank: &Rank, arithmetic: String) -> Vec<String> {
    let Rank { table, settings, clip, programs, .. } = rank;
    let tensors = table.specs.iter().enumerate().map(|(tensor, spec)| {
        let (dtype, group) = (table.weights[tensor].dtype(), table.groups[tensor]);
        let (name, shape, route, sharding) = (&spec.name, &spec.shape, &spec.route, &spec.sharding);
        format!("tensor {name} ({dtype} {shape:?}, {route}, group {group}, {sharding})")
    });
    let mut lines: Vec<String> = tensors.collect();
    lines.push("no more tensors".into());
    lines.push(format!("kernels whose digest is {}", programs.engine.kernels.sources.digest));
    lines.extend(options(table));
    // Paths may differ between hosts, and neither tuning nor fusing changes a bit or an exchange.
    macro_rules! settings {
        ($($field:ident),+) => {{
            let Settings { tuning: _, kernel_dir: _, fused: _, $($field),+ } = settings;
            [$(format!("'{}: {:?}' in settings", stringify!($field), $field)),+]
        }};
    }
    lines.extend(settings! {
        workspace_bytes, guard, product, mode, chunk_size, warmup_step,
        offload, staging_bytes, inexact, follow_weights, calls_function, capturable
    });
    lines.extend(clip.iter().map(|clip| format!("QK-clip at {}", clip.threshold)));
    let layers = clip.iter().flat_map(|clip| &clip.layers);
    lines.extend(layers.map(|layer| format!("QK-clip of {layer:?}")));
    lines.push(arithmetic);
    lines
}

pub(super) struct AtStep<'a> {
    pub table: &'a ParameterTable,
    pub present: Vec<bool>,
    pub logits: Option<&'a [&'a [f32]]>,
}

impl Fingerprint for AtStep<'_> {
    fn summary(&self) -> Vec<u8> {
        let mut bytes = format!("{:?} {}", self.table.options, self.logits.is_some()).into_bytes();
        bytes.extend(self.present.iter().map(|&present| u8::from(present)));
        // NaNs that differ in their bits alone are the same in words.
        let logits = self.logits.unwrap_or_default().iter().copied().flatten();
        bytes.extend(logits.flat_map(|&it| if it.is_nan() { f32::NAN } else { it }.to_le_bytes()));
        bytes
    }

    fn lines(&self) -> Vec<String> {
        let gradients = self.table.specs.iter().zip(&self.present).map(|(spec, &present)| {
            format!("{} gradient for {}", if present { "a" } else { "no" }, spec.name)
        });
        let layers = self.logits.unwrap_or_default().iter().enumerate();
        let logits = layers.map(|(layer, logits)| format!("logits {logits:?} for layer {layer}"));
        let logits = logits.chain(["no more logits".into()]);
        gradients.chain(options(self.table)).chain(logits).collect()
    }
}

/// A line for each option, under its name in a checkpoint, so that a difference names it.
fn options(table: &ParameterTable) -> impl Iterator<Item = String> {
    table.options.iter().enumerate().flat_map(|(group, options)| {
        let fields = json!(options).as_object().cloned().unwrap_or_default();
        let line =
            move |(name, value)| format!("'{name}: {value}' in the options of group {group}");
        fields.into_iter().map(line)
    })
}
