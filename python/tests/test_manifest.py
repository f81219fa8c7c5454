"""From a model to the command, through a manifest."""

import json
import subprocess

import pytest
import torch
import transformers
from torch import nn

from orthostep import write_manifest


def records(*arguments):
    output = subprocess.check_output(["orthostep", *arguments, "--json"])
    return [json.loads(line) for line in output.splitlines()]


def test_a_mixture_of_experts_goes_from_its_config_to_a_picture(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_local_experts=4, **sizes, **heads)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    write_manifest(model, manifest := tmp_path / "moe.json")

    flags = "--model", manifest, "--backend", "cpu", "--layouts", "fsdp4_ep2", "--cases", "all"
    cases = records("parity", *flags, "--out", tmp_path)
    assert len(cases) > 10 and all(it["equal"] for it in cases)
    assert (tmp_path / "parity.png").exists()

    plan = records("plan", "--model", manifest, "--layout", "fsdp4_ep4")
    stacks = [it for it in plan if "experts" in it.get("tensor", "")]
    assert len(stacks) == 4
    assert all((it["route"], it["type"]) == ("stack", "bf16") for it in stacks)
    experts = [[block["ranges"][0] for block in it["blocks"]] for it in stacks]
    assert experts == [[[0, 1], [1, 2], [2, 3], [3, 4]]] * 4


def test_it_has_the_routes_that_only_the_modules_show(tmp_path):
    layers = {
        "table": nn.Embedding(10, 8),
        "mix": transformers.Conv1D(24, 8),
        "qkv": nn.Linear(8, 12, bias=False, dtype=torch.float16),
        "frozen": nn.Linear(8, 8).requires_grad_(False),
    }
    write_manifest(nn.ModuleDict(layers), path := tmp_path / "m.json", routes={"qkv": "matrix:8,4"})
    assert json.loads(path.read_text()) == {
        "table.weight": {"shape": [10, 8], "dtype": "f32", "route": "adamw"},
        "mix.weight": {"shape": [8, 24], "dtype": "f32", "route": "matrix:transposed"},
        "mix.bias": {"shape": [24], "dtype": "f32", "route": "adamw"},
        "qkv.weight": {"shape": [12, 8], "dtype": "bf16", "route": "matrix:8,4"},
    }


def test_what_the_command_could_not_read_is_not_written(tmp_path):
    layer, path = nn.Linear(4, 4), tmp_path / "m.json"
    for model, file, options, words in [
        (layer, tmp_path / "m.txt", {}, "by its .json"),
        (nn.ReLU(), path, {}, "no trainable parameter"),
        (layer, path, {"routes": {"weight": "matrix:3,3"}}, "weight"),
        (layer.state_dict(), path, {}, "not a OrderedDict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            write_manifest(model, file, **options)
    assert not list(tmp_path.iterdir())
