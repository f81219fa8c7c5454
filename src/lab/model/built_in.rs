//! The built-in models. The full-size ones have the shapes of their makers' published checkpoints,
//! with each layer's experts stacked.

use super::description::{Entry, Model};
use super::workloads::Workloads;

const ATTENTION: [&str; 4] =
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"];
const MLP: [&str; 3] = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];
const EXPERTS: [&str; 3] =
    ["mlp.experts.gate_proj", "mlp.experts.up_proj", "mlp.experts.down_proj"];
const SHARED: [&str; 3] =
    ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj"];
const GPT2: [&str; 4] = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"];
const LLAMA4_ATTENTION: [&str; 4] =
    ["attention.wq.weight", "attention.wk.weight", "attention.wv.weight", "attention.wo.weight"];
const LLAMA4_MLP: [&str; 3] =
    ["feed_forward.w1.weight", "feed_forward.w3.weight", "feed_forward.w2.weight"];
const LLAMA4_EXPERTS: [&str; 3] = ["moe.experts.w1", "moe.experts.w3", "moe.experts.w2"];
const LLAMA4_SHARED: [&str; 3] = [
    "moe.shared_experts.w1.weight",
    "moe.shared_experts.w3.weight",
    "moe.shared_experts.w2.weight",
];

type Layer = Vec<(&'static str, Vec<usize>)>;

impl Model {
    pub const BUILT_IN: [&str; 11] = [
        "tiny-moe",
        "tiny-moe-2-experts",
        "llama4-debug",
        "llama4-debug-2-experts",
        "gpt2-small",
        "llama-1b",
        "llama-8b-4-layers",
        "qwen3-30b-a3b-2-layers",
        "llama-3-8b",
        "qwen3-30b-a3b",
        "deepseek-v3",
    ];

    pub fn built_in(name: &str) -> Option<Self> {
        Some(match name {
            "tiny-moe" => llama4(64, 8),
            "tiny-moe-2-experts" => llama4(64, 2),
            "llama4-debug" => llama4(256, 8),
            "llama4-debug-2-experts" => llama4(256, 2),
            "llama-3-8b" => decoder(128_256, 4096, 32, |_| {
                [attention(4096, 4096, 1024), gated(MLP, &[], 14_336, 4096)].concat()
            }),
            "qwen3-30b-a3b" => decoder(151_936, 2048, 48, |_| qwen3_layer()),
            "deepseek-v3" => decoder(129_280, 7168, 61, deepseek_layer),
            _ => return step_workload(name),
        })
    }
}

fn llama4(width: usize, experts: usize) -> Model {
    let mut tensors = vec![Entry::new("tok_embeddings.weight", &[8 * width, width])];
    for index in 0..4 {
        let mut layer: Layer = LLAMA4_ATTENTION.map(|name| (name, vec![width, width])).into();
        if index % 2 == 0 {
            layer.extend(gated(LLAMA4_MLP, &[], 3 * width, width));
        } else {
            layer.extend(gated(LLAMA4_EXPERTS, &[experts], 2 * width, width));
            layer.push(("moe.router.gate.weight", vec![experts, width]));
            layer.extend(gated(LLAMA4_SHARED, &[], 2 * width, width));
        }
        layer.extend([("attention_norm.weight", vec![width]), ("ffn_norm.weight", vec![width])]);
        let entry =
            |(name, shape): &(_, Vec<_>)| Entry::new(format!("layers.{index}.{name}"), shape);
        tensors.extend(layer.iter().map(entry));
    }
    tensors.push(Entry::new("norm.weight", &[width]));
    tensors.push(Entry::new("output.weight", &[8 * width, width]));
    Model { tensors }
}

fn qwen3_layer() -> Layer {
    let others = vec![
        ("self_attn.q_norm", vec![128]),
        ("self_attn.k_norm", vec![128]),
        ("mlp.gate", vec![128, 2048]),
    ];
    [attention(2048, 4096, 512), others, gated(EXPERTS, &[128], 768, 2048)].concat()
}

fn deepseek_layer(index: usize) -> Layer {
    let attention = vec![
        ("self_attn.q_a_proj", vec![1536, 7168]),
        ("self_attn.q_a_layernorm", vec![1536]),
        ("self_attn.q_b_proj", vec![128 * (128 + 64), 1536]),
        ("self_attn.kv_a_proj_with_mqa", vec![512 + 64, 7168]),
        ("self_attn.kv_a_layernorm", vec![512]),
        ("self_attn.kv_b_proj", vec![128 * (128 + 128), 512]),
        ("self_attn.o_proj", vec![7168, 128 * 128]),
    ];
    if index < 3 {
        return [attention, gated(MLP, &[], 18_432, 7168)].concat();
    }
    let router = vec![("mlp.gate", vec![256, 7168])];
    [attention, router, gated(EXPERTS, &[256], 2048, 7168), gated(SHARED, &[], 2048, 7168)].concat()
}

fn attention(width: usize, query: usize, key: usize) -> Layer {
    let shapes = [[query, width], [key, width], [key, width], [width, query]];
    ATTENTION.into_iter().zip(shapes.map(Vec::from)).collect()
}

/// The gate, up and down projections.
fn gated(names: [&'static str; 3], batch: &[usize], hidden: usize, width: usize) -> Layer {
    let matrices = [[hidden, width], [hidden, width], [width, hidden]];
    names.into_iter().zip(matrices.map(|matrix| [batch, &matrix].concat())).collect()
}

fn layers(count: usize, layer: impl Fn(usize) -> Layer) -> impl Iterator<Item = Entry> {
    let entry = |index, (name, shape): (&str, Vec<usize>)| {
        Entry::new(format!("model.layers.{index}.{name}.weight"), &shape)
    };
    (0..count).flat_map(move |index| layer(index).into_iter().map(move |it| entry(index, it)))
}

fn decoder(vocabulary: usize, width: usize, count: usize, layer: impl Fn(usize) -> Layer) -> Model {
    let norms = ["input_layernorm", "post_attention_layernorm"].map(|name| (name, vec![width]));
    let mut tensors = vec![Entry::new("model.embed_tokens.weight", &[vocabulary, width])];
    tensors.extend(layers(count, |index| [layer(index), norms.to_vec()].concat()));
    tensors.push(Entry::new("model.norm.weight", &[width]));
    tensors.push(Entry::new("lm_head.weight", &[vocabulary, width]));
    Model { tensors }
}

/// A workload has Muon's tensors only, and gives their shapes without names.
fn step_workload(name: &str) -> Option<Model> {
    let (count, shapes) = Workloads::get().step_shapes(name)?;
    let names = match shapes.last()?.len() {
        _ if shapes.len() == GPT2.len() => GPT2.to_vec(),
        2 => [&ATTENTION[..], &MLP].concat(),
        _ => [&ATTENTION[..], &EXPERTS].concat(),
    };
    let layer = |_| names.iter().copied().zip(shapes.clone()).collect();
    Some(Model { tensors: layers(count, layer).collect() })
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case("gpt2-small", 85)]
    #[case("llama-1b", 973)]
    #[case("llama-8b-4-layers", 872)]
    #[case("qwen3-30b-a3b-2-layers", 1246)]
    #[case("llama-3-8b", 8030)]
    #[case("qwen3-30b-a3b", 30_532)]
    #[case("deepseek-v3", 671_026)]
    fn models_have_their_published_sizes(#[case] name: &str, #[case] millions: usize) {
        assert_eq!((Model::built_in(name).unwrap().parameters() + 500_000) / 1_000_000, millions);
    }
}
