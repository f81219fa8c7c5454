"""What any torch.optim.Optimizer is expected to do."""

import copy
import gc
import pickle

import pytest
import torch
from spies import state_allocations
from support import SHAPES, bits, distance, ending, feed, named, noise, run, train
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from orthostep import Muon, orthogonalize

MATRICES = {"wide": (32, 96), "tall": (96, 32), "wte.weight": (48, 48)}


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (0.02, 0.3, 0.8, False),
        (torch.tensor(0.01), 0, 0.9, True, (2.0, -1.5, 0.5), 1e-7, 7, "match_rms_adamw"),
        (0.02, 0, 0.95, True, (3.4445, -4.775, 2.0315), 100.0, 3, "original"),
    ],
)
def test_the_torch_preset_means_what_torch_does(device, arguments):
    start, ours, theirs = (named(device, MATRICES) for _ in range(3))
    train(Muon([it for _, it in ours], *arguments, preset="torch"), ours, range(4))
    train(torch.optim.Muon([it for _, it in theirs], *arguments), theirs, range(4))
    # PyTorch iterates in bf16, so the two can only be close.
    for (_, found), (_, expected), (_, first) in zip(ours, theirs, start, strict=True):
        assert distance(found.detach(), expected.detach(), first.detach()) < 0.04


def test_vectors_follow_adamw(device):
    ours, theirs = (named(device, {"bias": (300,)}) for _ in range(2))
    options = {"adamw_betas": (0.8, 0.9), "adamw_eps": 1e-3}
    train(Muon(ours, adamw_lr=0.05, adamw_weight_decay=0.3, **options), ours, range(5))
    train(torch.optim.AdamW(theirs, 0.05, (0.8, 0.9), 1e-3, 0.3), theirs, range(5))
    torch.testing.assert_close(ours[0][1], theirs[0][1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_gives_the_bits_of_a_cpu(gpu, dtype):
    options = {"dtype": dtype, "master_weights": True}
    assert run(gpu, **options) == run("cpu", **options)


def test_a_step_applies_what_orthogonalize_gives(device):
    weight, gradient = nn.Parameter(torch.zeros(3, 24, 64, device=device)), noise((3, 24, 64))
    weight.grad = gradient.to(device)
    Muon([("experts.w", weight)], lr=1, momentum=0, adjust_lr_fn="original").step()
    result = orthogonalize(weight.grad)
    assert torch.equal(weight, -result)
    assert (torch.linalg.svdvals(result.cpu()) - 1).abs().max() < 0.2
    assert bits(weight.grad) == bits(gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_orthogonalize_takes_any_type_and_strides(device, dtype):
    tensor = noise((2, 40, 17)).to(device, dtype).mT[:, 1:]
    result = orthogonalize(tensor, ns_steps=3, preset="keller")
    expected = orthogonalize(tensor.cpu().contiguous(), ns_steps=3, preset="keller")
    assert (bits(result), result.device) == (bits(expected), tensor.device)
    assert bits(result) != bits(orthogonalize(tensor))
    assert orthogonalize(tensor, dtype=torch.float16).dtype == torch.float16
    assert orthogonalize(tensor[:0]).shape == (0, 16, 40)


def test_schedulers_reach_both_groups_at_every_step(device):
    scheduled, by_hand = named(device), named(device)
    optimizer = Muon(scheduled, lr=0.5, adamw_lr=0.25)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = None
    for step in range(3):
        train(optimizer, scheduled, [step])
        scheduler.step()
        fresh = Muon(by_hand, lr=0.5 / 2**step, adamw_lr=0.25 / 2**step)
        fresh.state.update(state or {})
        train(fresh, by_hand, [step])
        state = fresh.state
    assert ending(optimizer, scheduled) == ending(fresh, by_hand)


def test_a_rate_that_is_a_tensor_is_scheduled_for_each_group():
    optimizer = Muon(named("cpu"), lr=torch.tensor(1.0))
    torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0.5, lambda _: 0.25])
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 0.25]


def test_one_cycle_moves_the_momentum_too(device):
    parameters = named(device, {"w": (4, 4)})
    optimizer = Muon(parameters)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, max_momentum=0.5, base_momentum=0.4)
    train(optimizer, parameters, [0, 0])
    weight = parameters[0][1]
    assert torch.equal(optimizer.state[weight]["momentum_buffer"], 1.5 * weight.grad)


@pytest.mark.parametrize(
    ("option", "first", "edit", "second"),
    [
        ("adamw_betas", [0.9, 0.95], lambda it: it.reverse(), (0.95, 0.9)),
        ("ns_coefficients", ([2.0, -1.5, 0.5],), lambda it: it[0].reverse(), (0.5, -1.5, 2.0)),
        ("momentum", torch.tensor(0.5), lambda it: it.mul_(0.5), 0.25),
        ("lr", torch.tensor(0.5), lambda it: it.mul_(0.5), 0.25),
    ],
)
def test_an_option_may_be_edited_in_place(option, first, edit, second):
    def after(change):
        parameters = named("cpu")
        optimizer = Muon(parameters)
        for group in optimizer.param_groups:
            group[option] = copy.deepcopy(first)
        train(optimizer, parameters, range(2))
        for group in optimizer.param_groups:
            change(group)
        train(optimizer, parameters, [2])
        return ending(optimizer, parameters)

    edited = after(lambda group: edit(group[option]))
    assert edited == after(lambda group: group.update({option: second})) != after(lambda _: None)


def test_parameters_in_a_tuple_need_no_new_engine():
    parameters = named("cpu")
    optimizer = Muon(parameters)
    train(optimizer, parameters, [0])
    for group in optimizer.param_groups:
        group["params"] = tuple(group["params"])
    with state_allocations() as sizes:
        train(optimizer, parameters, [1, 2])
    assert sizes == [] and ending(optimizer, parameters) == run("cpu")


def model_and_loss(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(device)
    inputs = noise((32, 8)).to(device)
    return model, lambda: (model(inputs) - inputs).square().mean()


def test_closures_hooks_and_clipping(device):
    (model, loss), calls = model_and_loss(device), []
    optimizer = Muon(model, lr=0.02)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))

    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return value.item()

    with torch.no_grad():
        losses = [optimizer.step(closure) for _ in range(40)]
    assert losses[-1] < losses[0] / 3
    assert len(calls) == 40


@pytest.mark.parametrize(
    "register",
    [
        Muon.register_step_pre_hook,
        Muon.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_hook_runs_for_as_long_as_it_is_registered(register):
    parameters, calls = named("cpu"), []
    optimizer = Muon(parameters)
    train(optimizer, parameters, [0])
    with register(optimizer, lambda own, *_: calls.append(own)):
        train(optimizer, parameters, [1])
    train(optimizer, parameters, [2])
    assert calls == [optimizer]


def test_a_profile_shows_the_step():
    parameters = named("cpu")
    optimizer = Muon(parameters)
    with torch.profiler.profile(acc_events=True) as profile:
        train(optimizer, parameters, range(2))
    assert [it.name for it in profile.events()].count("Optimizer.step#Muon.step") == 2


def test_a_scaler_changes_no_bit_and_skips_overflows(device):
    endings = []
    for enabled in (False, True):
        model, loss = model_and_loss(device)
        optimizer, scaler = Muon(model), torch.amp.GradScaler(device, enabled=enabled)
        for factor in [1, float("inf"), 1] if enabled else [1, 1]:
            optimizer.zero_grad()
            scaler.scale(factor * loss()).backward()
            scaler.step(optimizer)
            scaler.update()
        endings.append(ending(optimizer, list(model.named_parameters())))
    assert endings[0] == endings[1]


def test_autograd_sees_that_weights_have_changed(device):
    model, loss = model_and_loss(device)
    optimizer, value = Muon(model), loss()
    value.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_a_compiled_function_may_step():
    parameters = named("cpu")
    optimizer = Muon(parameters)
    feed(parameters, 0)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert ending(optimizer, parameters) == run("cpu", 1)


def test_a_bad_gradient_skips_the_step_and_says_so(device):
    parameters = named(device)
    optimizer = Muon(parameters, none_grad=True)
    train(optimizer, parameters, [0])
    feed(parameters, 9)
    parameters[2][1].grad[3, 3] = float("nan")
    with pytest.warns(RuntimeWarning, match="layers.0.wk.weight"):
        optimizer.step()
    assert optimizer.skipped == "layers.0.wk.weight"
    assert all(it.grad is None for _, it in parameters)
    train(optimizer, parameters, [1, 2])
    assert (optimizer.skipped, ending(optimizer, parameters)) == (None, run(device))


def test_groups_that_come_late_and_parameters_that_thaw(device):
    endings = []
    for way in ("from the start", "added", "thawed"):
        parameters = named(device)
        early, late = parameters[::2], parameters[1::2]
        for _, parameter in late:
            parameter.requires_grad_(way != "thawed")
        second = {"params": late, "lr": 0.1}
        optimizer = Muon([{"params": early}] + ([] if way == "added" else [second]))
        assert (late[0][1] in optimizer.state) == (way == "from the start")
        train(optimizer, early, [0, 1])
        if way == "added":
            optimizer.add_param_group(second)
        train(optimizer, parameters, [2])
        endings.append(ending(optimizer, parameters))
    assert endings[0] == endings[1] == endings[2]


def test_strided_weights_and_gradients_equal_contiguous_ones(device):
    def scattered(tensor):
        room = tensor.new_zeros(*reversed(tensor.shape), 3)
        return room[..., 1].permute(*reversed(range(tensor.ndim))).copy_(tensor)

    parameters = [(name, nn.Parameter(scattered(it.detach()))) for name, it in named(device)]
    optimizer = Muon(parameters)
    for step in range(3):
        feed(parameters, step)
        for _, parameter in parameters[step % 2 :: 2]:
            parameter.grad = scattered(parameter.grad)
        optimizer.step()
    assert ending(optimizer, parameters) == run(device)


def test_broadcast_negated_and_narrow_gradients(device):
    row = noise((1, 6)).to(device).bfloat16().float()
    endings = []
    for gradient in (row.repeat(4, 1), row.expand(4, 6), (-row)._neg_view().expand(4, 6), None):
        parameters = named(device, {"w": (4, 6)})
        parameters[0][1].grad_dtype = None
        parameters[0][1].grad = row.repeat(4, 1).bfloat16() if gradient is None else gradient
        optimizer = Muon(parameters)
        optimizer.step()
        endings.append(ending(optimizer, parameters))
    assert all(it == endings[0] for it in endings)


def test_weights_may_move_after_the_optimizer_is_built(device):
    parameters = named("cpu")
    optimizer = Muon(parameters)
    for step in range(3):
        train(optimizer, parameters, [step])
        optimizer.zero_grad()
        for _, parameter in parameters:
            parameter.data = parameter.data.to(device, copy=True)
    assert ending(optimizer, parameters) == run("cpu")


def test_devices_may_be_mixed_and_skip_together(gpu):
    parameters = named("cpu")[:2] + named(gpu)[2:]
    optimizer = Muon(parameters)
    feed(parameters, 9)
    parameters[0][1].grad[0, 0] = float("inf")
    with pytest.warns(RuntimeWarning, match="wte"):
        optimizer.step()
    train(optimizer, parameters, range(3))
    assert ending(optimizer, parameters) == run("cpu")


@pytest.mark.parametrize("options", [{"guard": False}, {"capturable": True}])
def test_a_step_is_in_order_with_whichever_stream_is_current(gpu, options):
    parameters = named(gpu)
    optimizer, copies = Muon(parameters, **options), []
    gradients = [[noise(it.shape, name, s).to(gpu) for name, it in parameters] for s in range(3)]
    for own in gradients:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _, parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            torch.cuda._sleep(50_000_000)
            torch._foreach_copy_([it.grad for _, it in parameters], own)
            optimizer.step()
            copies = [it.detach().clone() for _, it in parameters]
    torch.cuda.synchronize()
    expected = run("cpu")
    assert [bits(it) for it in copies] == [expected[name, "weight"] for name in SHAPES]


def test_memory_comes_from_pytorch_and_goes_back(gpu):
    parameters = named(gpu, {"w": (1024, 1024), "bias": (1 << 20,)})
    feed(parameters, 0)
    gc.collect()
    before = torch.cuda.memory_allocated()
    optimizer = Muon(parameters)
    optimizer.step()
    resident = torch.cuda.memory_allocated()
    assert resident - before > 12 << 20
    optimizer.turn_on_cpu_offload()
    assert resident - torch.cuda.memory_allocated() > 10 << 20
    assert optimizer.state[parameters[0][1]]["momentum_buffer"].is_pinned()
    del optimizer
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_goes_on_by_itself(device, clone):
    parameters = named(device)
    optimizer = Muon(parameters, offload="state")
    train(optimizer, parameters, [0])
    other, its_parameters = clone((optimizer, parameters))
    train(other, its_parameters, [1, 2])
    assert ending(other, its_parameters) == run(device)
    assert ending(optimizer, parameters) == run(device, 1)
