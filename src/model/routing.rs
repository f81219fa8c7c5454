//! The route that a tensor's name and shape give it.

use super::Route;

/// Parts that PyTorch's compiler and activation checkpointing add to names.
const WRAPPERS: [&str; 2] = ["_orig_mod", "_checkpoint_wrapped_module"];
const EMBEDDINGS: [&str; 6] =
    ["embed_tokens", "tok_embeddings", "embeddings", "wte", "wpe", "lm_head"];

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
        if let Some((_, route)) = self.overrides.iter().find(|(pattern, _)| matches(pattern, name))
        {
            return (route.clone(), "override");
        }
        let parts = parts(name);
        let is_head = matches!(parts[..], [.., "output", "weight"] | ["output"]);
        if is_head || parts.iter().any(|part| EMBEDDINGS.contains(part)) {
            return (Route::AdamW, "embedding or output head");
        }
        let after_key = self.expert_keys.iter().find_map(|key| after(key, &parts));
        let is_index = |part: &&str| part.parse::<u64>().is_ok();
        match (shape.len(), after_key) {
            (0 | 1, _) => (Route::AdamW, "vector or scalar"),
            (2, Some(rest)) if !rest.first().is_some_and(is_index) => {
                (Route::AdamW, "stack of expert biases")
            }
            (2, _) => (Route::Matrix, "two axes"),
            (_, Some(_)) => (Route::Stack, "stack of experts"),
            (_, None) => (Route::Matrix, "convolution"),
        }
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
