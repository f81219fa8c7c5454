import json
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/train.py"


def test_both_optimizers_learn_alike_on_a_cpu():
    command = [sys.executable, EXAMPLE, "--device", "cpu", "--steps", "30", "--seeds", "1"]
    records = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    assert [it["model"] for it in records] == ["gpt", "gpt", "moe", "moe"]
    for theirs, ours in (records[:2], records[2:]):
        ends = [statistics.fmean(it["loss"][-5:]) for it in (theirs, ours)]
        assert ours["loss"][0] == theirs["loss"][0] > ends[1] + 2
        assert abs(ends[0] - ends[1]) < 0.02


def test_every_rule_learns_on_a_cpu():
    command = [sys.executable, EXAMPLE, "--rules", "--device", "cpu", "--steps", "15"]
    output = subprocess.check_output([*command, "--seeds", "1"])
    losses = [json.loads(line)["loss"] for line in output.splitlines()]
    assert len({tuple(it) for it in losses}) == 6
    assert all(it[0] > it[-1] + 1 for it in losses)


def test_a_new_preconditioner_is_equal_under_sharded_layouts():
    example = EXAMPLE.with_name("preconditioner.py")
    lines = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert [line.split()[:2] for line in lines[-2:]] == [["fsdp4", "equal"], ["hsdp2x2", "equal"]]
