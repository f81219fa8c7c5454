"""The README's example runs, and takes steps of the usual size."""

import re
from pathlib import Path

import pytest
import torch
from support import noise

import orthostep

README = Path(__file__).parents[2] / "README.md"
pytestmark = pytest.mark.skipif(not README.exists(), reason="needs the README")


def example():
    return re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]


def as_in_the_readme(model):
    call = re.search(r"orthostep\.Muon\(.*?\)", example())[0]
    return eval(call, {"orthostep": orthostep, "model": model})


def test_it_runs(capsys):
    exec(example(), {})
    assert "Muon: " in capsys.readouterr().out


def test_its_steps_are_no_larger_than_the_usual_ones():
    """Keller Jordan's for a hidden matrix of width 512, and AdamW's for an embedding."""

    def steps(make):
        model = torch.nn.ModuleList(
            [torch.nn.Embedding(4, 4), torch.nn.Linear(512, 64, bias=False)]
        )
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter).grad = noise(parameter.shape)
        make(model).step()
        return [float(it.detach().norm()) for it in model.parameters()]

    embedding, hidden = steps(as_in_the_readme)
    assert 0 < embedding <= 1.001 * steps(lambda it: torch.optim.AdamW(it.parameters()))[0]
    assert 0 < hidden <= steps(lambda it: orthostep.Muon(it, preset="keller"))[1]
