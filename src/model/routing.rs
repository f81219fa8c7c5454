//! The route that a tensor's name, shape and kind give it.

use super::name::{Name, is_one_expert};
use super::split::Cut;
use super::{Kind, Reason, Route, Split};

/// Parts that PyTorch's compiler and activation checkpointing add to names.
const WRAPPERS: [&str; 2] = ["_orig_mod", "_checkpoint_wrapped_module"];
/// Most kernels of convolutions are narrower than this, and most matrices are not.
const WIDE: usize = 8;
/// Words in the names of feed-forward weights, which have no axis of attention heads.
const FEED_FORWARD: &str = "expert experts moe linear mlp ffn gate";

/// The rules that route tensors by name. Names are split on dots, and whole parts are matched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Routing {
    /// Patterns under which tensors are stacks of experts. The default is `experts`.
    pub expert_keys: Vec<String>,
    /// Patterns with the route they give, tried in order ahead of the built-in rules. A pattern
    /// matches consecutive parts anywhere in a name, and `*` stands for any one part.
    pub overrides: Vec<(String, Route)>,
}

impl Default for Routing {
    fn default() -> Self {
        Self { expert_keys: vec!["experts".into()], overrides: Vec::new() }
    }
}

impl Routing {
    /// A tensor's route, and the reason for it.
    pub fn route(&self, name: &str, shape: &[usize]) -> (Route, &'static str) {
        let (route, reason) = self.decide(name, shape, None);
        (route, reason.text())
    }

    /// As [`Self::route`], for a caller that may know the tensor's module, or needs to act on the
    /// reason.
    pub fn decide(&self, name: &str, shape: &[usize], kind: Option<Kind>) -> (Route, Reason) {
        if let Some((_, route)) = self.overrides.iter().find(|(pattern, _)| matches(pattern, name))
        {
            return (route.clone(), Reason::Override);
        }
        let parts = parts(name);
        let (name, adamw) = (&Name::new(&parts), |reason| (Route::AdamW, reason));
        let split =
            |stack, transposed, cut| Route::Split(Split { stack, transposed, columns: false, cut });
        match kind {
            _ if shape.iter().filter(|&&size| size != 1).count() < 2 => adamw(Reason::Vector),
            None | Some(Kind::Bare) => {
                let after_key = self.expert_keys.iter().find_map(|key| after(key, &parts));
                by_name(name, shape, after_key, kind.is_some())
            }
            Some(Kind::Embedding) => adamw(Reason::Embedding),
            Some(Kind::Norm) => adamw(Reason::Elementwise),
            Some(Kind::Depthwise) => adamw(Reason::Depthwise),
            Some(Kind::Stack | Kind::TransposedStack)
                if name.is_elementwise()
                    || shape.len() == 2
                    || shape.ends_with(&[1])
                    || shape[shape.len() - 2] == 1 =>
            {
                adamw(Reason::ExpertBiases)
            }
            Some(Kind::Stack) => (Route::Stack, Reason::Experts),
            Some(Kind::TransposedStack) => (split(true, true, Cut::Whole), Reason::Experts),
            Some(Kind::Blocks(rows)) => (split(false, false, Cut::Blocks(rows)), Reason::Experts),
            _ if shape[0] == 1 => adamw(Reason::Vector),
            _ if name.is_embedding_or_head() && !name.is_in_hidden_layer() => {
                adamw(Reason::Embedding)
            }
            _ if name.label_is("lm_head") => adamw(Reason::Embedding),
            Some(Kind::InnerLinear) => (Route::Matrix, Reason::Linear),
            _ if name.hints_at_end() => adamw(Reason::LikelyEmbedding),
            Some(Kind::LikelyHead) => adamw(Reason::LikelyEmbedding),
            Some(Kind::LastLinear)
                if name.label_is("fc out fc_out") && !name.is_in_numbered_layer() =>
            {
                adamw(Reason::LikelyEmbedding)
            }
            Some(Kind::LastLinear) => (Route::Matrix, Reason::LikelyHidden),
            Some(Kind::LikelyInner) => (Route::Matrix, Reason::LikelyInner),
            Some(Kind::Linear) => (Route::Matrix, Reason::Linear),
            Some(Kind::TransposedLinear) => (split(false, true, Cut::Whole), Reason::Linear),
            Some(Kind::Convolution) => (Route::Matrix, Reason::Convolution),
        }
    }
}

/// For a tensor with two or more long axes. One that `is_bare` is known to be no layer's weight.
fn by_name(
    name: &Name,
    shape: &[usize],
    after_key: Option<&[&str]>,
    is_bare: bool,
) -> (Route, Reason) {
    let adamw = |reason| (Route::AdamW, reason);
    let is_convolution = !is_bare && name.has("conv convs convolution");
    let is_stacked = after_key.is_some_and(|rest| !(is_convolution && is_one_expert(rest)));
    let is_weight = |part: &&str| part.starts_with(['w', 'v']) || part.ends_with("weight");
    let is_matrix = |rest: &[&str]| is_one_expert(rest) || rest.last().is_some_and(is_weight);
    match *shape {
        _ if name.is_embedding_or_head() => adamw(Reason::Embedding),
        [1, 1, _, _] if !is_stacked => adamw(Reason::LikelyMask),
        _ if name.label_is("mask causal_mask attn_mask tril") => adamw(Reason::LikelyMask),
        _ if name.is_elementwise() => adamw(Reason::Elementwise),
        [_, _] if after_key.is_some_and(|rest| !is_matrix(rest)) => adamw(Reason::ExpertBiases),
        [.., 1, _] | [.., 1] if is_stacked => adamw(Reason::ExpertBiases),
        [_, _, _, ..] if is_stacked => (Route::Stack, Reason::Experts),
        _ if name.hints_at_table() || name.hints_at_end() => adamw(Reason::LikelyEmbedding),
        [1, ..] => adamw(Reason::LikelyEmbedding),
        [_, _] if is_bare => (Route::Matrix, Reason::LikelyMatrix),
        [_, _] => (Route::Matrix, Reason::TwoAxes),
        // A first convolution over grey images has this shape too.
        [_, 1, ..] if shape.len() == 3 || name.hints_at_depthwise() => {
            adamw(Reason::LikelyDepthwise)
        }
        _ if is_convolution => (Route::Matrix, Reason::Convolution),
        // A projection that keeps its heads on an axis of their own.
        [width, heads, size]
            if heads.checked_mul(size) == Some(width) && !name.has(FEED_FORWARD) =>
        {
            (Route::Matrix, Reason::LikelyMatrix)
        }
        [count, .., columns]
            if is_bare
                && columns >= WIDE.min(count)
                && (shape.len() == 3 || name.hints_at_stack()) =>
        {
            (Route::Stack, Reason::LikelyStack)
        }
        [_, rows, columns] if rows.min(columns) >= WIDE && name.hints_at_stack() => {
            (Route::Stack, Reason::LikelyStack)
        }
        _ => (Route::Matrix, Reason::LikelyMatrix),
    }
}

/// A name's parts, without the wrappers.
pub(crate) fn parts(name: &str) -> Vec<&str> {
    name.split('.').filter(|part| !WRAPPERS.contains(part)).collect()
}

pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    after(pattern, &parts(name)).is_some()
}

/// The parts that follow the pattern's first match.
fn after<'a>(pattern: &str, name: &'a [&'a str]) -> Option<&'a [&'a str]> {
    let pattern = parts(pattern);
    let fits = |run: &[&str]| run.iter().zip(&pattern).all(|(part, p)| *p == "*" || p == part);
    let position = name.windows(pattern.len().max(1)).position(fits)?;
    (!pattern.is_empty()).then(|| &name[position + pattern.len()..])
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case("model.embed_tokens.weight", 2, Route::AdamW)]
    #[case("transformer.wpe.weight", 2, Route::AdamW)]
    #[case("_orig_mod.output._checkpoint_wrapped_module.weight", 2, Route::AdamW)]
    #[case("attention.output.dense.weight", 2, Route::Matrix)]
    #[case("my_embeddings_proj.weight", 2, Route::Matrix)]
    #[case("moe.experts.w1", 3, Route::Stack)]
    #[case("moe.experts.w1", 4, Route::Stack)]
    #[case("moe.experts.bias", 2, Route::AdamW)]
    #[case("moe.experts._orig_mod.3.w1.weight", 2, Route::Matrix)]
    #[case("moe.shared_experts.w1.weight", 2, Route::Matrix)]
    #[case("moe.shared_experts.w1.weight", 3, Route::Matrix)]
    #[case("conv.weight", 4, Route::Matrix)]
    #[case("norm.weight", 1, Route::AdamW)]
    #[case("temperature", 0, Route::AdamW)]
    fn built_in_rules(#[case] name: &str, #[case] axes: usize, #[case] route: Route) {
        assert_eq!(Routing::default().route(name, &vec![4; axes]).0, route);
    }

    #[test]
    fn the_first_matching_override_wins() {
        let overrides = vec![
            ("layers.*.qkv".into(), Route::FusedMatrix(vec![2, 2])),
            ("qkv".into(), Route::AdamW),
            ("lm_head".into(), Route::Matrix),
        ];
        let routing = Routing { expert_keys: vec!["mlp.bank".into()], overrides };
        let route = |name| routing.route(name, &[4, 4, 4]).0;
        assert_eq!(route("model.layers.7.qkv.weight"), Route::FusedMatrix(vec![2, 2]));
        assert_eq!(route("qkv.weight"), Route::AdamW);
        assert_eq!(route("lm_head.weight"), Route::Matrix);
        assert_eq!(route("layers.0.mlp.bank.w1"), Route::Stack);
        assert_eq!(route("layers.0.experts.w1"), Route::Matrix);
    }
}
