"""Real architectures. census.py judges all of them."""

import re
from pathlib import Path

import pytest
import torch

from orthostep import Muon

transformers = pytest.importorskip("transformers")
census = pytest.importorskip("census")
build = census.architectures.build

MISROUTED_BEFORE = [
    "BertForMaskedLM",
    "ConvNextForImageClassification",
    "DbrxForCausalLM",
    "JetMoeForCausalLM",
    "MambaForCausalLM",
    "NllbMoeForConditionalGeneration",
    "RwkvForCausalLM",
    "SamModel",
    "SwitchTransformersForConditionalGeneration",
    "ViTForImageClassification",
]


@pytest.mark.parametrize("name", MISROUTED_BEFORE)
def test_the_census_finds_no_fault_but_could(name):
    model = build(name)
    if name == "BertForMaskedLM":
        model.cls.predictions.decoder = torch.nn.Linear(768, model.config.vocab_size, device="meta")

    def faults(rules):
        return [it for it, _, is_right in census.judge(model, rules(model)) if not is_right]

    assert faults(census.todays_routes) == []
    assert faults(census.legacy_routes) != []


@pytest.mark.parametrize("name", census.architectures.NEEDED)
def test_those_that_need_a_configuration_are_built_and_have_no_fault(name):
    assert not census.main([name])


@pytest.mark.parametrize(
    ("name", "ending", "route"),
    [
        ("GPT2LMHeadModel", "c_fc.weight", "matrix:transposed"),
        ("Llama4ForCausalLM", "experts.down_proj", "stack:transposed"),
        ("GptOssForCausalLM", "experts.gate_up_proj", "stack:transposed"),
        ("MixtralForCausalLM", "experts.gate_up_proj", "stack"),
    ],
)
def test_weights_that_are_stored_transposed_are_known(name, ending, route):
    routes = census.todays_routes(build(name))
    assert {it for key, it in routes.items() if key.endswith(ending)} == {route}


@pytest.mark.parametrize("family", ["Qwen2", "Phi3", "GPTNeoX"])
def test_the_manuals_way_to_collect_logits_clips_them(family):
    """Separate projections with biases, fused ones, and fused ones that go head by head."""
    manual = Path(__file__).parents[2] / "docs/pytorch.md"
    if not manual.exists():
        pytest.skip("needs the manual")
    blocks = re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)
    [snippet] = [it for it in blocks if "AttentionInterface" in it]
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, pad_token_id=0)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if re.search("q_proj|k_proj|qkv_proj|query_key_value", name):
                parameter.normal_(std=2)
    optimizer = Muon(model, lr=0, clip_config={"head_dim": 8, "threshold": 100})
    tokens = torch.randint(50, (2, 12))
    scope = {"model": model, "optimizer": optimizer, "batches": [tokens], "torch": torch}
    exec(snippet, scope)
    assert not scope["largest"]
    model(tokens)
    assert float(scope["largest"][0].max()) == pytest.approx(100, rel=1e-4)
