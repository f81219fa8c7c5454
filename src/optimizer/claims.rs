//! What ranks must agree on: once when the optimizer is built, and again at each step.

use std::fmt::Debug;

use super::roster::Roster;
use crate::backend::Arithmetic;
use crate::kernel::Sources;
use crate::transport::Claim;
use crate::{QkClip, Settings};

pub(super) fn at_start(
    roster: &Roster,
    settings: &Settings,
    clip: Option<&QkClip>,
    arithmetic: &Arithmetic,
    sources: &Sources,
) -> Vec<String> {
    let tensors = roster.specs.iter().enumerate().map(|(tensor, spec)| {
        let (dtype, group) = (roster.weights[tensor].dtype(), roster.groups[tensor]);
        let (name, shape, route, sharding) = (&spec.name, &spec.shape, &spec.route, &spec.sharding);
        format!("tensor {name} ({dtype} {shape:?}, {route}, group {group}, {sharding})")
    });
    let mut lines: Vec<String> = tensors.collect();
    lines.push("no more tensors".into());
    // Paths may differ between hosts, and no tuning changes a bit.
    let settings = &Settings { tuning: None, kernel_dir: None, ..settings.clone() };
    lines.push(format!("kernels whose digest is {}", sources.digest));
    lines.extend(
        options(roster).chain(fields("settings", settings)).chain(fields("QK-clip", &clip)),
    );
    lines.push(format!("tensor cores whose probe gives {}", arithmetic.0));
    lines
}

pub(super) struct AtStep<'a> {
    pub roster: &'a Roster,
    pub present: &'a [bool],
    pub logits: Option<&'a [&'a [f32]]>,
}

impl Claim for AtStep<'_> {
    fn summary(&self) -> Vec<u8> {
        let mut bytes = format!("{:?} {}", self.roster.options, self.logits.is_some()).into_bytes();
        bytes.extend(self.present.iter().map(|&present| u8::from(present)));
        // NaNs that differ in their bits alone are the same in words.
        let logits = self.logits.unwrap_or_default().iter().copied().flatten();
        bytes.extend(
            logits.flat_map(|&logit| if logit.is_nan() { f32::NAN } else { logit }.to_le_bytes()),
        );
        bytes
    }

    fn lines(&self) -> Vec<String> {
        let gradients = self.roster.specs.iter().zip(self.present).map(|(spec, &present)| {
            format!("{} gradient for {}", if present { "a" } else { "no" }, spec.name)
        });
        let layers = self.logits.unwrap_or_default().iter().enumerate();
        let logits = layers.map(|(layer, logits)| format!("logits {logits:?} for layer {layer}"));
        gradients
            .chain(options(self.roster))
            .chain(logits)
            .chain(["no more logits".into()])
            .collect()
    }
}

fn options(roster: &Roster) -> impl Iterator<Item = String> {
    roster
        .options
        .iter()
        .enumerate()
        .flat_map(|(group, options)| fields(&format!("the options of group {group}"), options))
}

/// A line for each field, so that a difference names it.
fn fields(owner: &str, value: &impl Debug) -> Vec<String> {
    let text = format!("{value:#?}");
    let mut path: Vec<&str> = Vec::new();
    let line = |line| {
        let field = str::trim_start(line);
        path.truncate((line.len() - field.len()) / 4);
        path.push(field.trim_end_matches([',', ' ', '{', '(', '[']));
        format!("'{}' in {owner}", path[1.min(path.len() - 1)..].join(" > "))
    };
    text.lines().map(line).collect()
}
