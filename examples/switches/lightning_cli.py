"""A LightningCLI script that knows nothing of the profiler.

python examples/switches/lightning_cli.py fit --config examples/switches/lightning_cli.yaml
"""

import torch
from lightning import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(LightningModule):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(256, width), nn.GELU())
        self.decoder = nn.Linear(width, 256)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randn(1024, 256), batch_size=16)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    LightningCLI(Autoencoder, trainer_defaults={"max_steps": 20})
