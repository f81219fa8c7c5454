"""Hugging Face's `Trainer` trains, saves and resumes bit for bit."""

from types import SimpleNamespace

import pytest
import torch
from recipes import HALFWAY, STEPS, batch, final_bits
from sharded_model import TOKENS
from support import ending, feed, named

import orthostep

OPTIONS = {"lr": 1e-3, "offload": "state"}
WAYS = {
    "instance": lambda model: {"optimizers": (orthostep.Muon(model, **OPTIONS), None)},
    "class": lambda model: {
        "optimizer_cls_and_kwargs": (orthostep.Muon, {"params": model, **OPTIONS})
    },
    "class_with_unnamed_groups": lambda _: {
        "optimizer_cls_and_kwargs": (orthostep.Muon, {"adamw_lr": 1e-4, **OPTIONS})
    },
}


def train(device, way, folder, checkpoint=None):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(checkpoint is not None)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    # The backward pass of fused attention does not always give the same bits on a GPU.
    config = LlamaConfig(
        **sizes, num_attention_heads=2, vocab_size=TOKENS, attn_implementation="eager"
    )
    model = LlamaForCausalLM(config)
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=HALFWAY,
        per_device_train_batch_size=2,
        weight_decay=0.1,
        use_cpu=device == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": batch(it), "labels": batch(it)} for it in range(2 * STEPS)]
    trainer = Trainer(model, arguments, train_dataset=data, **WAYS[way](model))
    trainer.train(resume_from_checkpoint=checkpoint)
    assert model.device.type == device
    return final_bits(model, trainer.optimizer)


@pytest.mark.filterwarnings("ignore:parameters without names")
@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_equals_an_unbroken_one(device, way, tmp_path):
    unbroken = train(device, way, tmp_path / "first")
    checkpoint = str(tmp_path / f"first/checkpoint-{HALFWAY}")
    assert train(device, way, tmp_path / "second", checkpoint) == unbroken


@pytest.mark.parametrize("offload", ["none", "state", "all"])
def test_one_of_several_ranks_reads_only_offloaded_state_to_the_host(offload, tmp_path):
    """`Trainer`'s own method, told that its device is one on which nothing can be put."""
    from transformers import Trainer

    parameters = named("cpu")
    optimizer, resumed = (orthostep.Muon(parameters, offload=offload) for _ in range(2))
    schedule = torch.optim.lr_scheduler.LambdaLR(resumed, lambda _: 1)
    feed(parameters, 0)
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    torch.save(schedule.state_dict(), tmp_path / "scheduler.pt")
    trainer = SimpleNamespace(
        args=SimpleNamespace(device=torch.device("cuda:99"), world_size=2),
        optimizer=SimpleNamespace(optimizer=resumed, load_state_dict=resumed.load_state_dict),
        lr_scheduler=schedule,
        is_deepspeed_enabled=False,
        is_fsdp_enabled=False,
        is_fsdp_xla_v1_enabled=False,
    )
    if offload == "none":
        with pytest.raises(RuntimeError, match="deserialize object on"):
            Trainer._load_optimizer_and_scheduler(trainer, tmp_path)
    else:
        Trainer._load_optimizer_and_scheduler(trainer, tmp_path)
        assert ending(resumed, parameters) == ending(optimizer, parameters)
    # No other load is affected.
    with pytest.raises(RuntimeError, match="deserialize object on"):
        torch.load(tmp_path / "optimizer.pt", map_location="cuda:99")
