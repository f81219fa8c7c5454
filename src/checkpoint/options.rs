//! Options as a manifest has them. Their fields are listed again here, so that a change to
//! [`Options`] cannot change the format unnoticed: it does not compile until these lists follow.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{AdamW, Coefficients, DType, Iteration, Method, MomentumForm, Options, Scale};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedOptions(#[serde(with = "OptionsFields")] pub Options);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Options")]
struct OptionsFields {
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    momentum_form: MomentumForm,
    nesterov: bool,
    scale: Scale,
    #[serde(flatten, with = "IterationFields")]
    iteration: Iteration,
    #[serde(flatten, with = "AdamWFields")]
    adamw: AdamW,
    momentum_type: DType,
    master_weights: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Iteration")]
struct IterationFields {
    #[serde(serialize_with = "write_table", deserialize_with = "read_table")]
    coefficients: Coefficients,
    #[serde(rename = "ns_steps")]
    steps: usize,
    restarts: Option<Vec<usize>>,
    method: Method,
    operand: DType,
    eps: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "AdamW")]
struct AdamWFields {
    #[serde(rename = "adamw_lr")]
    lr: Option<f64>,
    #[serde(rename = "adamw_weight_decay")]
    weight_decay: Option<f64>,
    #[serde(rename = "adamw_betas")]
    betas: (f64, f64),
    #[serde(rename = "adamw_eps")]
    eps: f64,
}

fn write_table<S: Serializer>(table: &Coefficients, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(table)
}

fn read_table<'de, D: Deserializer<'de>>(from: D) -> Result<Coefficients, D::Error> {
    String::deserialize(from)?.parse().map_err(de::Error::custom)
}
