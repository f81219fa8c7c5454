"""Cases for state-1-routes.pt, which this writes when it is run with the first release."""

import copy
import io
import sys
import tempfile
import zipfile
from pathlib import Path

import models
import torch
import torch.distributed.checkpoint as dcp
from support import train
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from orthostep import Muon, get_default_muon_param_groups

OWN_RATE = {"preset": "keller", "adamw_lr": 0.003}
CASES = {
    "model": (models.rerouted, lambda it: Muon(it, **OWN_RATE)),
    "names": (models.rerouted, lambda it: Muon(it.named_parameters(), **OWN_RATE)),
    "one group": (models.rerouted, lambda it: Muon([{"params": it.named_parameters()}])),
    "default groups": (models.rerouted, lambda it: Muon(get_default_muon_param_groups(it))),
    "empty group": (models.matrices, lambda it: Muon(get_default_muon_param_groups(it))),
    "recut": (models.recut, lambda it: Muon(it, **OWN_RATE)),
}


def record(make_model, make_optimizer):
    """After two steps, and the weights after two more."""
    model = make_model()
    optimizer, parameters = make_optimizer(model), list(model.named_parameters())
    train(optimizer, parameters, [0, 1])
    saved = {"weights": model.state_dict(), "optimizer": optimizer.state_dict()}
    saved = copy.deepcopy(saved)
    if make_optimizer in (CASES["model"][1], CASES["recut"][1]):
        archive, pickled = io.BytesIO(), io.BytesIO()
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w", 8) as files:
            dcp.save({"optim": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
            for file in Path(folder).iterdir():
                files.write(file, file.name)
        torch.save((model, optimizer), pickled)
        saved |= {"distributed": archive.getvalue(), "pickled": pickled.getvalue()}
    train(optimizer, parameters, [2, 3])
    return saved | {"ending": model.state_dict()}


if __name__ == "__main__":
    torch.save({name: record(*case) for name, case in CASES.items()}, sys.argv[1])
