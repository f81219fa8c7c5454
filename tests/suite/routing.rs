//! Which route a name, a shape and a kind give.

use orthostep::*;
use rstest::rstest;

use crate::support::*;

#[rstest]
#[case("mlp.experts.expert_0.wi.weight", &[32, 16], "matrix")]
#[case("mlp.experts.local_experts.0.linear_fc1.weight", &[32, 16], "matrix")]
#[case("mlp.experts.linear_fc1.weight0", &[32, 16], "matrix")]
#[case("mlp.experts.expert_0.kernel", &[32, 16], "matrix")]
#[case("mlp.experts.0.conv.weight", &[32, 16, 3, 3], "matrix")]
#[case("mlp.experts.gate_up_proj_bias", &[4, 32], "adamw")]
#[case("mlp.experts.b1", &[4, 32], "adamw")]
#[case("mlp.experts.b1", &[4, 1, 32], "adamw")]
#[case("mlp.experts.post_norm.weight", &[4, 32], "adamw")]
#[case("mlp.experts.w1", &[1, 32, 16], "stack")]
#[case("layers.0.mlp.input_linear.weight", &[4, 24, 16], "stack")]
#[case("layers.0.mlp.conv1.weight", &[32, 16, 9], "matrix")]
#[case("layers.0.mlp.fc1.weight", &[16, 16, 9], "matrix")]
#[case("layers.0.ffn.w_1.weight", &[32, 16, 9], "matrix")]
#[case("layers.0.moe.w1", &[4, 24, 16], "stack")]
#[case("0.head.weight", &[100, 16], "adamw")]
#[case("layers.0.rel_attn.q", &[32, 4, 8], "matrix")]
#[case("head.weight", &[100, 16], "adamw")]
#[case("cls.predictions.decoder.weight", &[100, 16], "adamw")]
#[case("classifier.1.weight", &[10, 16], "adamw")]
#[case("embed_out.weight", &[100, 16], "adamw")]
#[case("stages.3.output.weight", &[100, 16], "adamw")]
#[case("shared.weight", &[100, 16], "adamw")]
#[case("decoder.embed_positions.weight", &[100, 16], "adamw")]
#[case("decoder.0.weight", &[32, 16], "matrix")]
#[case("blocks.0.attention.output.weight", &[16, 16], "matrix")]
#[case("layers.0.mlp.router.classifier.weight", &[4, 16], "matrix")]
#[case("layers.0.attention.wq_b.weight", &[32, 16], "matrix")]
#[case("blocks.0.attention.time_mix_key", &[1, 1, 16], "adamw")]
#[case("gate.weight", &[1, 32], "adamw")]
#[case("mixer.conv1d.weight", &[64, 1, 4], "adamw")]
#[case("stages.0.layers.0.dwconv.weight", &[64, 1, 7, 7], "adamw")]
#[case("conv1.weight", &[32, 1, 3, 3], "matrix")]
#[case("layers.0.mixer.A_log", &[64, 16], "adamw")]
#[case("layers.0.self_attn.q_norm.weight", &[4, 16], "adamw")]
#[case("vision_encoder.pos_embed", &[1, 8, 8, 16], "adamw")]
#[case("layers.0.attn.rel_pos_h", &[27, 16], "adamw")]
#[case("pointwise.weight", &[32, 16, 1, 1], "matrix")]
fn by_name(#[case] name: &str, #[case] shape: &[usize], #[case] route: &str) {
    assert_eq!(Routing::default().route(name, shape).0.to_string(), route);
}

#[rstest]
#[case("h.0.mlp.c_fc.weight", &[16, 64], Kind::TransposedLinear, "matrix:transposed")]
#[case("experts.weight", &[32, 16, 9], Kind::Convolution, "matrix")]
#[case("stem.weight", &[32, 1, 3, 3], Kind::Convolution, "matrix")]
#[case("filter.weight", &[32, 1, 3, 3], Kind::Depthwise, "adamw")]
#[case("layers.0.pos_embeddings.weight", &[32, 16], Kind::Linear, "matrix")]
#[case("layers.24.lm_head.weight", &[100, 16], Kind::Linear, "adamw")]
#[case("fc.weight", &[10, 16], Kind::Linear, "matrix")]
#[case("fc.weight", &[10, 16], Kind::LastLinear, "adamw")]
#[case("layers.0.fc.weight", &[10, 16], Kind::LastLinear, "matrix")]
#[case("classifier.0.weight", &[32, 16], Kind::InnerLinear, "matrix")]
#[case("linears.0.weight", &[100, 16], Kind::LikelyHead, "adamw")]
#[case("linears.0.weight", &[100, 16], Kind::LikelyInner, "matrix")]
#[case("bank.b1", &[4, 24], Kind::Stack, "adamw")]
#[case("bank.weight", &[768, 3, 16, 16], Kind::Bare, "matrix")]
#[case("bank.weight", &[4, 24, 16], Kind::Bare, "stack")]
#[case("bank.weight", &[32, 16, 3, 3], Kind::Bare, "matrix")]
#[case("bank.up", &[4, 16, 24], Kind::TransposedStack, "stack:transposed")]
#[case("bank.up", &[4, 1, 24], Kind::Stack, "adamw")]
#[case("experts.mlp.w1", &[96, 16], Kind::Blocks(24), "matrix:blocks=24")]
fn by_kind(#[case] name: &str, #[case] shape: &[usize], #[case] kind: Kind, #[case] route: &str) {
    assert_eq!(Routing::default().decide(name, shape, Some(kind)).0, route.parse().unwrap());
}

#[test]
fn a_causal_mask_is_flagged() {
    let (_, reason) = Routing::default().decide("h.0.attn.bias", &[1, 1, 64, 64], None);
    assert_eq!((reason, reason.is_guess()), (Reason::LikelyMask, true));
}

/// Release 0.1 gave `head` to Muon, and one expert's weight to AdamW.
#[test]
fn a_checkpoint_resumes_with_the_routes_that_the_rules_once_gave() {
    let old = [("head.weight", Route::Matrix), ("experts.expert_0.wi.weight", Route::AdamW)];
    let folder = tempfile::tempdir().unwrap();
    let (device, gradient) = (Device::cpu(), noise(&[12, 8], 0).upload(&Device::cpu()).unwrap());
    let build = |route: fn(Parameter, &Route) -> Parameter| {
        let weights = old.each_ref().map(|_| Tensor::zeros(&device, DType::F32, &[12, 8]).unwrap());
        let parameters =
            old.iter().zip(&weights).map(|(it, w)| route(Parameter::new(it.0, w), &it.1));
        (optimizer(&device, parameters.collect()).unwrap(), weights)
    };
    let step = |(optimizer, weights): &mut (Optimizer, [Tensor; 2])| {
        assert_eq!(optimizer.step(&[Some(&gradient); 2]), Ok(Outcome::Stepped));
        weights.each_ref().map(|weight| weight.to_bytes().unwrap())
    };
    let mut unbroken = build(|parameter, route| parameter.route(route.clone()));
    step(&mut unbroken);
    unbroken.0.save(folder.path()).unwrap();

    let mut resumed = build(|parameter, _| parameter);
    assert!(old.iter().all(|(name, route)| resumed.0.route(name) != Some(route)));
    resumed.0.load(folder.path()).unwrap();
    assert!(old.iter().all(|(name, route)| resumed.0.route(name) == Some(route)));
    assert_eq!(step(&mut resumed), step(&mut unbroken));

    let (mut insistent, _) = build(|parameter, _| parameter.route(Route::AdamW));
    assert_refused(insistent.load(folder.path()), &["head.weight", "saved with route matrix"]);
}

#[rstest]
#[case(["shared.weight", "projection.weight"])]
#[case(["projection.weight", "shared.weight"])]
fn a_guess_at_one_name_of_a_tied_weight_is_no_conflict(#[case] names: [&str; 2]) {
    let weight = Tensor::zeros(&Device::cpu(), DType::F32, &[12, 8]).unwrap();
    let tied = optimizer(&Device::cpu(), names.map(|name| Parameter::new(name, &weight)).into());
    let tied = tied.unwrap();
    assert_eq!(names.map(|name| tied.route(name)), [Some(&Route::AdamW); 2]);
}
