"""Options that follow from others, and warnings about ones that would do nothing."""

import warnings

import pytest
import torch
from support import bits, named, noise, run, train

from orthostep import Muon, orthogonalize

TABLE = [(3.4445, -4.775, 2.0315)] * 5 + [(1.875, -1.25, 0.375)] * 2


def test_a_long_table_is_used_to_its_end():
    assert run("cpu", ns_coefficients=TABLE) == run("cpu", ns_coefficients=TABLE, ns_steps=7)
    matrix = noise((8, 16))
    found, expected = (orthogonalize(matrix, ns_coefficients=TABLE, ns_steps=n) for n in (None, 7))
    assert bits(found) == bits(expected)
    for own, options, steps in [
        ({"ns_coefficients": TABLE}, {}, 7),
        ({"ns_coefficients": TABLE}, {"ns_steps": 6}, 6),
        ({"ns_coefficients": "classic"}, {"ns_coefficients": TABLE}, 5),
        ({}, {"ns_coefficients": TABLE[:3]}, 5),
    ]:
        optimizer = Muon([{"params": named("cpu"), **own}], **options)
        assert optimizer.param_groups[0]["ns_steps"] == steps


def test_a_state_keeps_its_number_of_steps():
    optimizer = Muon(named("cpu"), ns_coefficients=TABLE)
    optimizer.load_state_dict(Muon(named("cpu"), ns_coefficients=TABLE, ns_steps=5).state_dict())
    assert optimizer.param_groups[0]["ns_steps"] == 5


def test_spectral_unclamped_is_ratio():
    assert run("cpu", adjust_lr_fn="spectral_unclamped") == run("cpu", adjust_lr_fn="ratio")
    Muon(named("cpu")).load_state_dict(
        Muon(named("cpu"), adjust_lr_fn="spectral_unclamped").state_dict()
    )


def test_bf16_weights_without_masters_get_one_warning():
    with pytest.warns(UserWarning, match="master_weights=True.*float32") as caught:
        run("cpu", dtype=torch.bfloat16)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run("cpu", dtype=torch.bfloat16, master_weights=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda it: torch.optim.lr_scheduler.OneCycleLR(it, 0.1, 10),
        lambda it: torch.optim.lr_scheduler.CyclicLR(it, 0.01, 0.1),
        lambda it: it.param_groups[1].update(betas=(0.5, 0.9)),
    ],
)
def test_betas_that_do_not_reach_adamw_get_one_warning(change):
    parameters = named("cpu")
    optimizer = Muon(parameters)
    change(optimizer)
    with pytest.warns(UserWarning, match="adamw_betas") as caught:
        train(optimizer, parameters, range(3))
    assert len(caught) == 1
