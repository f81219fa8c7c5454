"""ns_restarts and ns_operand mean what the command's --restarts and --operand do."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import bits, named, noise, run

from orthostep import Muon, orthogonalize

CHOICES = [
    ({"ns_restarts": [3]}, ["--restarts", "3"]),
    ({"ns_restarts": []}, ["--restarts"]),
    ({"ns_operand": torch.bfloat16}, ["--operand", "bf16"]),
]


@pytest.mark.parametrize(("options", "flags"), CHOICES)
def test_they_give_the_oracles_bits(options, flags, tmp_path):
    matrix, source, target = noise((16, 48)), tmp_path / "in", tmp_path / "out"
    save_file({"w": matrix}, source)
    command = ["orthostep", "orthogonalize", source, "--out", target, "--backend", "oracle"]
    subprocess.run([*command, *flags], check=True)
    found = bits(orthogonalize(matrix, **options))
    assert found == bits(load_file(target)["w"]) != bits(orthogonalize(matrix))
    assert run("cpu", **options) != run("cpu")


def test_a_load_replaces_them_and_a_plain_group_lacks_them():
    plain, chosen = Muon(named("cpu")), Muon(named("cpu"), ns_operand=torch.bfloat16)
    usual = plain.state_dict()
    assert not {"ns_restarts", "ns_operand"} & usual["param_groups"][0].keys()
    plain.load_state_dict(chosen.state_dict())
    chosen.load_state_dict(usual)
    assert [it.param_groups[0]["ns_operand"] for it in (plain, chosen)] == ["bf16", None]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ns_restarts": 2}, "ns_restarts"),
        ({"ns_restarts": [-1]}, "ns_restarts"),
        ({"ns_restarts": [3, 2]}, "restarts"),
        ({"ns_operand": torch.int8}, "ns_operand"),
        ({"ns_operand": torch.bfloat16, "ns_method": "gram"}, "f16 for the gram method"),
    ],
)
def test_bad_values_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        Muon(named("cpu"), **options)
