"""Lightning trains, saves and resumes bit for bit."""

import pytest
from recipes import HALFWAY, STEPS, batch, final_bits, fresh_model
from torch.utils.data import DataLoader

import orthostep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def train(device, folder, steps, checkpoint=None):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fresh_model(resumes=checkpoint is not None)

        def training_step(self, tokens):
            assert tokens.device.type == device
            return self.model(tokens)

        def configure_optimizers(self):
            return orthostep.Muon(self, lr=1e-3, offload="state")

    module = Module()
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=steps // HALFWAY,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        # Looking for a cluster would start MPI where mpi4py is installed.
        plugins=LightningEnvironment(),
    )
    batches = DataLoader([batch(it) for it in range(HALFWAY)], batch_size=None)
    trainer.fit(module, batches, ckpt_path=checkpoint)
    trainer.save_checkpoint(folder / f"{steps}.ckpt")
    return final_bits(module, trainer.optimizers[0], steps)


def test_a_resumed_run_equals_an_unbroken_one(device, tmp_path):
    train(device, tmp_path, HALFWAY)
    resumed = train(device, tmp_path, STEPS, tmp_path / f"{HALFWAY}.ckpt")
    assert resumed == train(device, tmp_path, STEPS)
