//! The models that some rows of the sweep bring with them.

use crate::lab::model::{Entry, Model};
use crate::{Result, Sharding};

/// Over 8 ranks, 33 rows are 5, 5, 5, 5, 5, 5, 3, 0, and 19 are 3, 3, 3, 3, 3, 3, 1, 0.
pub(super) fn uneven() -> Result<Model> {
    let mut tensors = Vec::new();
    for rows in [33, 19] {
        let entry = |name| Entry::new(format!("layers.{rows}.{name}.weight"), &[rows, 64]);
        tensors.extend(["wq", "wk"].map(entry));
        let stack = Entry::new(format!("layers.{rows}.experts.w1"), &[4, rows, 64]);
        tensors.push(Entry { sharding: Some(Sharding::replicated(8)?), ..stack });
    }
    Ok(Model { tensors })
}

/// Some pieces have scales of their own, and some shards end inside a piece.
pub(super) fn splits() -> Result<Model> {
    let routed: [(&str, &[usize], &str); 7] = [
        ("c_fc", &[40, 136], "matrix:transposed"),
        ("c_attn", &[24, 100], "matrix:transposed:60,20,20"),
        ("wq", &[64, 72], "matrix:blocks=16"),
        ("wo", &[72, 64], "matrix:columns:blocks=16"),
        ("qkv", &[100, 22], "matrix:interleaved=15,5,5"),
        ("experts.gate_up", &[4, 26, 52], "stack:transposed:interleaved=1,1"),
        ("experts.w2", &[4, 19, 45], "stack:columns:interleaved=2,1"),
    ];
    let entry = |(name, shape, route): (&str, _, &str)| {
        Ok(Entry { route: route.parse()?, ..Entry::new(format!("layers.0.{name}"), shape) })
    };
    Ok(Model { tensors: routed.into_iter().map(entry).collect::<Result<_>>()? })
}

/// On Hopper these take the thin, the resident and the tiled kernel. The third and fourth just fill an
/// H100, and run each other's passes. The last two are small, and share a launch.
pub(super) fn kernels() -> Model {
    Model::of(&[
        ("experts.thin", &[3, 24, 600]),
        ("experts.resident", &[134, 72, 200]),
        ("experts.square", &[67, 192, 192]),
        ("experts.tall", &[67, 256, 192]),
        ("experts.small", &[2, 320, 192]),
        ("experts.smaller", &[3, 140, 200]),
    ])
}
