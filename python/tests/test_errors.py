"""What is refused, and in which words."""

import subprocess
import sys

import pytest
import torch
from support import ending, feed, named, noise, run, train
from torch import nn

import orthostep
from orthostep import Muon


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return args[0]


def flattened():
    tensor = torch.ones(4)
    tensor._fsdp_flattened = True
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: torch.ones(2, 2).half(), TypeError, "float16"),
        (lambda: torch.ones(2, 2).double(), TypeError, "float64"),
        (lambda: torch.ones(2, 2, dtype=torch.complex64), TypeError, "complex64"),
        (lambda: torch.ones(2, 2).to_sparse(), TypeError, "sparse"),
        (lambda: torch.ones(2, 2, device="meta"), ValueError, "meta"),
        (lambda: torch.ones(1, 2).expand(2, 2), ValueError, "overlap"),
        (lambda: torch.ones([1] * 9), ValueError, "8 axes"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2)), TypeError, "Wrapper"),
        (flattened, TypeError, "fully_shard"),
    ],
)
def test_a_bad_parameter_is_named_at_construction(make, error, words):
    with pytest.raises(error, match=f"odd.weight.*{words}"):
        Muon([*named("cpu"), ("odd.weight", make().requires_grad_())])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lr": -1}, "option lr"),
        ({"lr": torch.ones(2)}, "option lr"),
        ({"momentum": 1}, "option momentum"),
        ({"ns_steps": 0}, "ns_steps: must be from 1 to 100"),
        ({"ns_coefficients": "cubic"}, "'cubic' is not one of"),
        ({"ns_coefficients": (1, 2)}, "ns_coefficients"),
        ({"adamw_betas": (0.9,)}, "adamw_betas"),
        ({"ns_steps": 2.5}, "ns_steps"),
        ({"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ({"preset": "best"}, "'best' is not one of"),
        ({"preset": "torch"}, r"layers.0.experts.w1 has shape \(2, 24, 16\)"),
        ({"momentum_dtype": torch.float16}, "f32 or bf16"),
        ({"offload": "disk"}, "none, state, all"),
        ({"offload": True}, "none, state, all"),
        ({"chunk_size": 0}, "chunk size"),
        ({"warmup_step": -2}, "warmup_step"),
        ({"time_limit": 0}, "time_limit"),
        ({"routes": {"wq": "matrix:3,3"}}, "wq.weight.*do not add up"),
        ({"routes": {"wq": "muon"}}, "'muon' is not one of"),
        ({"clip_config": {"head_dim": 5}}, "wq.weight are not heads of 5"),
        ({"clip_config": {"heads": 5}}, "'heads' is not one of"),
        ({"clip_config": {"head_dim": 4, "k_indices": [2]}}, "wk.weight.*rows"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        Muon(named("cpu"), **options)


def test_parameters_that_cannot_be_routed():
    parameters = named("cpu")
    bare = [it for _, it in parameters]
    for params, options, words in [
        (bare, {}, "named_parameters"),
        ([], {}, "empty parameter list"),
        ([{"params": bare, "use_muon": True}], {}, r"group0\[5\].*two or more axes"),
        ([{"params": bare, "names": ["a"]}], {}, "6 params, but 1 names"),
        ([{"params": parameters}], {"adamw_lr": 1}, "wte.weight goes to AdamW"),
        ([("a", bare[1]), ("a", bare[2])], {}, "two parameters are named a"),
        ([{"params": bare, "use_muon": False, "betas": (0, 0)}], {}, "called adamw_betas"),
        ([{"params": bare, "use_muon": False, "eps": 1}], {}, "called adamw_eps"),
        ([{"params": parameters[1:3], "use_muon": True}], {"routes": {"wk": "adamw"}}, "wk.* to"),
    ]:
        with pytest.raises(ValueError, match=words):
            Muon(params, **options)


def test_a_sparse_gradient_is_named_as_early_as_can_be(device):
    model = nn.ModuleDict({"wte": nn.Embedding(4, 4, sparse=True)}).to(device)
    with pytest.raises(TypeError, match="wte.weight gets sparse"):
        Muon(model)
    optimizer = Muon(model.named_parameters())
    model["wte"](torch.tensor([1], device=device)).sum().backward()
    for call in (optimizer.step, lambda: Muon(model.named_parameters())):
        with pytest.raises(TypeError, match="gradient of wte.weight is sparse"):
            call()


def test_a_refused_call_changes_nothing(device):
    parameters = named(device)
    optimizer, last = Muon(parameters, clip_config={"head_dim": 4}), parameters[-1][1]
    train(optimizer, parameters, [0])
    with pytest.raises(TypeError, match="late is torch.float16"):
        optimizer.add_param_group({"params": named(device, {"late": (2, 2)}, torch.float16)})
    with pytest.raises(ValueError, match=r"qk_logits\[0\] has shape \(3,\)"):
        optimizer.step(qk_logits={0: torch.ones(3)})
    last.grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="norm.weight.*reaches past"):
        optimizer.step()
    feed(parameters, 9)
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ValueError, match="option lr"):
        optimizer.step()
    optimizer.param_groups[1]["lr"] = 1e-3
    train(optimizer, parameters, [1, 2])
    assert (len(optimizer.param_groups), ending(optimizer, parameters)) == (2, run(device))

    last.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="norm.weight.*reaches past"):
        optimizer.step()


def test_logits_and_edited_kernels_are_never_passed_over(tmp_path):
    with pytest.raises(ValueError, match="need a clip_config"):
        Muon(named("cpu")).step(qk_logits={0: torch.ones(4)})
    with pytest.raises(OSError, match="missing"):
        Muon(named("cpu"), kernel_dir=tmp_path / "missing")
    with pytest.raises(OSError, match="missing"):
        orthostep.orthogonalize(torch.ones(2, 2), kernel_dir=tmp_path / "missing")


def test_edited_kernels_train(gpu, tmp_path):
    subprocess.run(["orthostep", "kernels", "export", tmp_path], check=True)
    usual, file = run(gpu), tmp_path / "update.cu"
    file.write_text(file.read_text().replace("w[i] * rates.decay", "w[i]"))
    options = {"weight_decay": 0, "adamw_weight_decay": 0.1}
    assert run(gpu, kernel_dir=tmp_path, inexact=True) == run(gpu, **options) != usual
    file.write_text(file.read_text() + "nonsense")
    with pytest.raises(RuntimeError, match=r"update.cu\(\d+\)"):
        run(gpu, kernel_dir=tmp_path)


def test_edited_kernels_are_tried_for_exactness(gpu, tmp_path, recwarn):
    subprocess.run(["orthostep", "kernels", "export", tmp_path], check=True)
    matrix, file = noise((3, 24, 200)).to(gpu), tmp_path / "normalise.cu"
    usual = orthostep.orthogonalize(matrix)
    file.write_text(file.read_text() + "// A comment changes no bit.\n")
    assert torch.equal(orthostep.orthogonalize(matrix, kernel_dir=tmp_path), usual)
    assert not Muon(named(gpu), kernel_dir=tmp_path).param_groups[0]["inexact"]
    assert not [it for it in recwarn if "inexact" in str(it.message)]

    file = tmp_path / "norm.cuh"
    file.write_text(file.read_text().replace("sqrt(", "2 * sqrt("))
    with pytest.warns(UserWarning, match=f"{tmp_path} change the bits, first in the weight of"):
        assert not torch.equal(orthostep.orthogonalize(matrix, kernel_dir=tmp_path), usual)
    with pytest.warns(UserWarning, match="results are inexact"):
        optimizer = Muon(named(gpu), kernel_dir=tmp_path)
    assert all(it["inexact"] for it in optimizer.state_dict()["param_groups"])


def test_too_little_memory_and_graph_capture_are_exceptions(gpu):
    parameters = named(gpu, {"w": (1 << 28,)})
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match="2048 MiB"):
            Muon(parameters)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    optimizer = Muon(named(gpu))
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device=gpu)
        optimizer.step()


def test_an_argument_of_the_whole_optimizer_is_not_ignored_in_a_group():
    with pytest.warns(UserWarning, match="group 0: offload is for the whole optimizer"):
        Muon([{"params": named("cpu"), "offload": "state"}])


def test_a_forked_process_is_refused_and_does_not_hang():
    rows = torch.ones(1, 256, 256)
    orthostep.orthogonalize(rows)
    loader = torch.utils.data.DataLoader(
        rows,
        num_workers=1,
        collate_fn=lambda batch: orthostep.orthogonalize(batch[0]),
        multiprocessing_context="fork",
        timeout=60,
    )
    with pytest.raises(RuntimeError, match="use spawn"):
        next(iter(loader))


def test_a_gradient_with_no_storage_stops_the_whole_step():
    weights = {name: nn.Parameter(torch.ones(4, 4)) for name in ("first", "second")}
    optimizer = Muon(weights.items())
    weights["first"].grad = torch.ones(4, 4)
    weights["second"].grad = torch._efficientzerotensor(4, 4)
    with pytest.raises(RuntimeError, match="storage"):
        optimizer.step()
    assert all(it.eq(1).all() for it in weights.values())
    weights["second"].grad = torch.ones(4, 4)
    optimizer.step()
    assert all(it.lt(1).all() for it in weights.values())


def test_a_tensor_with_no_storage_is_refused_in_one_line():
    with pytest.raises(RuntimeError, match=r"\A[^\n]*storage[^\n]*\Z"):
        torch.vmap(orthostep.orthogonalize)(torch.ones(2, 8, 8))


def test_an_empty_gradient_may_have_any_shape():
    empty, other = (torch.nn.Parameter(torch.ones(rows, 4)) for rows in (0, 4))
    empty.grad, other.grad = torch.ones(0, 4), torch.ones(4, 4)
    empty.grad.data = torch.empty(0)
    Muon([("empty", empty), ("other", other)]).step()
    assert other.lt(1).all()


def test_what_cannot_be_orthogonalized():
    for tensor, error, words in [
        (torch.ones(4), ValueError, "two or more axes"),
        (torch.ones(4, 4).double(), TypeError, "float64"),
        (torch.ones(4, 4).to_sparse(), TypeError, "sparse"),
        ([[1.0]], TypeError, "list"),
    ]:
        with pytest.raises(error, match=words):
            orthostep.orthogonalize(tensor)


def test_the_interpreter_ends_cleanly_with_work_queued(device):
    program = f"""
import torch, orthostep
model = torch.nn.Linear(64, 64, device="{device}")
optimizer = orthostep.Muon(model, offload="state")
model(model.weight).sum().backward()
optimizer.step()
kept = optimizer.state[model.weight], orthostep.orthogonalize(model.weight)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
