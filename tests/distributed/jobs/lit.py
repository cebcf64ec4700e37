"""The small model under Lightning, with rank 1 slow in one layer."""

import lightning.pytorch as lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from tests.distributed.jobs import models
from tests.distributed.launch import Recorder
from trainer_callbacks.lightning import LayerProfilerCallback


class Lit(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.net = name, models.Net()

    def configure_model(self):
        if self.device_mesh is not None:
            models.fsdp2(self.net, self.device_mesh["data_parallel"])

    def on_train_start(self):
        torch.manual_seed(0)
        self.recorder = Recorder(self.global_rank)
        self.net.blocks["1"].act.slow_in = "forward" if self.global_rank else None

    def on_fit_end(self):
        self.recorder.save(self.name, weights=models.weights(self))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=False)


def fit(name, strategy, profiled=True):
    """The capture's last step is the run's last."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_steps=6,
        logger=TensorBoardLogger(name),
        callbacks=[LayerProfilerCallback(steps=[2], strict=True, keep_ranks=True)] if profiled else [],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Lit(name), DataLoader(models.samples(), batch_size=models.BATCH))
